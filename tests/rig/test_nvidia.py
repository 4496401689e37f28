"""What can be known of the NVIDIA backend without a card."""

import re
import subprocess

import pytest
from rig import build, translate
from rig.llvm import Llvm

from lowp_sycl.runtime.modules import manifest

pytestmark = pytest.mark.rig


def ptx(target, module):
    tools, folder = Llvm(build.conda_prefix("rig")), build.translations(target)
    return translate.translated(target, tools, folder, module.read_bytes()).read_text()


def test_the_driver_links_against_cuda():
    listing = subprocess.check_output(["readelf", "-d", build.driver("cuda")], text=True)
    assert "[libcuda.so.1]" in listing


def test_packed_products_become_dp4a(planted):
    code = ptx("ptx", planted / "packed_products_gpu.spv")
    kinds = sorted(sorted(pair) for pair in re.findall(r"dp4a\.(.)32\.(.)32", code))
    assert kinds == [["s", "s"], ["s", "u"]]


def test_arithmetic_stays_exact():
    code = ptx("ptx", manifest()["self_check_gpu"].path)
    assert "div.rn.f32" in code and "sqrt.rn.f32" in code
    assert not re.search(r"fma|approx|ftz|(mul|add)\.f32", code)


def test_barriers_and_local_memory_are_the_cards(planted):
    code = ptx("ptx", planted / "missing_barrier_gpu.spv")
    assert "bar.sync" in code and "st.shared" in code and "%tid.x" in code


def test_only_the_wide_translation_moves_four_words_at_once():
    module = manifest()["neg_f32_gpu"].path
    wide = re.compile(r"(ld|st)\.global[.\w]*\.v4\.")
    assert set(wide.findall(ptx("wide-ptx", module))) == {"ld", "st"}
    assert not wide.search(ptx("ptx", module))
