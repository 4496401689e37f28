"""The SPIR-V modules themselves: valid, and free of double."""

import re
import subprocess

import gpu_code
from toolkit import conda_prefix

from lowp_sycl.runtime.modules import manifest


def test_every_module_is_valid_and_as_its_manifest_says(tmp_path):
    tools, modules = conda_prefix("spirv") / "bin", manifest().values()
    # xargs starts the thousands of processes, which is slow from one as large as this.
    script = '"$0/spirv-val" "$1" && "$0/spirv-dis" --raw-id "$1" -o "${1##*/}.txt"'
    paths = b"\0".join(bytes(module.path) for module in modules)
    command = ["xargs", "-0", "-n1", "-P2", "sh", "-c", script, tools]
    subprocess.run(command, input=paths, cwd=tmp_path, check=True)
    for module in modules:
        listing = tmp_path / f"{module.path.name}.txt"
        text = listing.read_bytes()
        listing.unlink()
        assert b"Float64" not in text, module.name
        required = re.findall(rb"SubgroupSize (\d+)", text)
        assert required == re.findall(rb"_xmx(\d+)_gpu", module.name.encode()), module.name
        assert module.matrix_width == (int(required[0]) if required else None), module.name
        assert module.half == (b"OpTypeFloat 16" in text), module.name
        assert module.exact_division == (b"OpFDiv" in text or b" sqrt " in text), module.name
        assert (module.group == 1) == module.name.endswith("_cpu"), module.name


def test_among_the_elementwise_ops_a_gpu_divides_exactly_only_in_div_and_sqrt():
    families = {"unary", "parametric", "gated", "arithmetic", "table_lookup", "cast"}
    modules = [m for m in gpu_code.gpu_modules() if m.path.parent.name in families]
    assert {m.name.split("_")[0] for m in modules if m.exact_division} == {"div", "sqrt"}
