"""A real model through the GPU's own modules."""

import sys

import pytest
from model_files import quantized_smollm2
from toolkit import run_python

pytestmark = pytest.mark.rig


def test_smollm2_in_q4_k_m_writes_the_cpu_devices_text(tmp_path):
    _, path = quantized_smollm2(tmp_path)
    command = "examples/generate.py", path, "--tokens", "4"
    emulated = run_python("tools/emulate.py", "--", sys.executable, *command)
    assert emulated.returncode == 0, emulated.stderr
    assert emulated.stdout.startswith("The capital of France is Paris")
    assert emulated.stdout == run_python(*command).stdout
