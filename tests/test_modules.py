"""The SPIR-V modules themselves: valid, free of double, and compilable for GPUs."""

import dataclasses
import itertools
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import gpu_code
import pytest
from toolkit import conda_prefix

import lowp_sycl as lp
from lowp_sycl.runtime.modules import build_options, manifest


def test_every_module_is_valid_and_as_its_manifest_says():
    tools = conda_prefix("spirv") / "bin"

    def disassembled(module):
        subprocess.run([tools / "spirv-val", module.path], check=True)
        return subprocess.check_output([tools / "spirv-dis", "--raw-id", module.path])

    modules = list(manifest().values())
    with ThreadPoolExecutor(2) as pool:
        texts = list(pool.map(disassembled, modules))
    for module, text in zip(modules, texts, strict=True):
        assert b"Float64" not in text, module.name
        assert b"SubgroupSize " not in text, module.name
        assert module.half == (b"OpTypeFloat 16" in text), module.name
        assert module.exact_division == (b"OpFDiv" in text or b" sqrt " in text), module.name
        assert (module.group == 1) == module.name.endswith("_cpu"), module.name


def test_among_the_elementwise_ops_a_gpu_divides_exactly_only_in_div_and_sqrt():
    families = {"unary", "parametric", "gated", "arithmetic", "table_lookup", "cast"}
    modules = [m for m in gpu_code.gpu_modules() if m.path.parent.name in families]
    assert {m.name.split("_")[0] for m in modules if m.exact_division} == {"div", "sqrt"}


@pytest.mark.parametrize(
    ("backend", "division", "addressing"),
    [
        (
            "opencl",
            "-cl-fp32-correctly-rounded-divide-sqrt",
            "-cl-intel-greater-than-4GB-buffer-required",
        ),
        (
            "level_zero",
            "-ze-fp32-correctly-rounded-divide-sqrt",
            "-ze-opt-greater-than-4GB-buffer-required",
        ),
    ],
)
def test_build_options_are_in_each_backends_spelling(backend, division, addressing):
    gpu = {"backend": backend, "device_type": "gpu", "vendor": "Intel(R) Corporation"}
    small = dataclasses.replace(lp.capabilities(), **gpu, max_allocation_bytes=(1 << 32) - 8192)
    large = dataclasses.replace(small, max_allocation_bytes=1 << 35)
    divide, add = manifest()["div_f32_f32_gpu"], manifest()["sum_or_product_f32_f32_gpu"]
    assert build_options(divide, small) == division
    assert build_options(add, small) == ""
    assert build_options(divide, large) == f"{division} {addressing}"


@pytest.mark.skipif(not shutil.which("ocloc"), reason=f"NOT COMPILED FOR GPUS: {gpu_code.NO_OCLOC}")
def test_ocloc_compiles_every_gpu_module_without_spills():
    """Each for one of the three GPUs, in turn. `make gpu-code` does each for all three."""
    jobs = list(zip(gpu_code.gpu_modules(), itertools.cycle(gpu_code.DEVICES)))
    results = list(gpu_code.compile_all(jobs))
    assert len(results) > 200
    assert [f"{result.module} {result}" for result in results if not result.is_sound] == []
    assert all(result.simd >= 8 and result.instructions > 0 for result in results)
