"""The code of docs/recipes.md, run as a reader would."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import quant_reference as ref
from quant_checks import assert_holds
from safetensors.numpy import save_file
from toolkit import ROOT, assert_same, conda_prefix

import lowp_sycl as lp

BLOCKS = re.findall(r"```\w+\n(.*?)```", (ROOT / "docs/recipes.md").read_text(), re.DOTALL)
KERNEL, COMPILE, LAUNCH, SPREAD, _ = BLOCKS


def run(folder, *command, **variables):
    path = [Path(sys.executable).parent, conda_prefix("icpx") / "bin", os.environ["PATH"]]
    environment = {**os.environ, "PATH": os.pathsep.join(map(str, path)), **variables}
    done = subprocess.run(
        command, cwd=folder, env=environment, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_calling_your_own_kernel(tmp_path):
    (tmp_path / "axpy.cpp").write_text(KERNEL)
    run(tmp_path, "sh", "-c", COMPILE)
    assert run(tmp_path, "python", "-c", LAUNCH) == "[4.5 8.5 12.5]\n"
    assert LAUNCH.endswith("# [4.5 8.5 12.5]\n")


def test_the_manuals_example_of_a_seed_on_the_device(capsys):
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/formats.md").read_text(), re.DOTALL)
    exec(code, {})
    assert code.endswith(f"# {capsys.readouterr().out}")


@pytest.mark.slow
def test_spreading_a_model_with_dask(tmp_path):
    tensors = {f"layer{k}": ref.weights((8, 64), seed=k) for k in range(4)}
    save_file({**tensors, "norm": np.ones(64, "f4")}, tmp_path / "model.safetensors")
    (tmp_path / "spread.py").write_text(SPREAD)
    run(tmp_path, "python", "spread.py", "model.safetensors", "small.safetensors")
    saved = lp.load_safetensors(tmp_path / "small.safetensors")
    assert_same(lp.asnumpy(saved["norm"]), np.ones(64, "f4"))
    for name, x in tensors.items():
        assert_holds(saved[name], *ref.scaled(x, "int4", 1, 32, True))
