"""The manual's code runs, and its tables agree with the product."""

import re
import subprocess

import pytest
from toolkit import ROOT, run_python

import lowp_sycl as lp
from lowp_sycl.dtypes.formats import DTYPES
from lowp_sycl.ops.table import OPS

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def code_in(page, language):
    return "\n".join(re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL))


def test_the_readmes_code_prints_what_it_says():
    code = code_in("README.md", "python")
    done = run_python("-c", code)
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines() == re.findall(r"^print\(.*\)  # (.*)$", code, re.MULTILINE)


def test_the_interface_pages_code_runs():
    done = run_python("-c", code_in("docs/interface.md", "python") + "\nprint(y.dtype)")
    assert done.stdout == "float8_e4m3fn\n", done.stderr


def test_the_cpp_example_compiles():
    command = ["g++", "-std=c++17", "-fsyntax-only", f"-I{lp.get_include()}", "-xc++", "-"]
    done = subprocess.run(command, input=code_in("docs/formats.md", "cpp"), text=True, check=False)
    assert done.returncode == 0


def test_the_table_of_formats_is_the_products():
    page = (ROOT / "docs/formats.md").read_text()
    for dtype in DTYPES.values():
        if dtype.is_float and dtype.itemsize <= 4:
            limits = lp.limits(dtype.name)
            nan = f"0x{limits.bits['quiet_nan']:X}" if limits.has_quiet_nan else "none"
            cells = [f"`{dtype.name}`", f"{dtype.exponent_bits}, {dtype.mantissa_bits}", dtype.bias]
            cells += [f"{limits.max:g}", "yes" if limits.has_infinity else "no", nan]
            assert " | ".join(map(str, cells)) in page


def test_every_op_and_public_name_is_documented():
    accuracy = (ROOT / "docs/accuracy.md").read_text()
    assert [name for name in OPS if f"`{name}`" not in accuracy] == []
    words = set(re.findall(r"\w+", " ".join(page.read_text() for page in PAGES)))
    assert set(lp.__all__) - words == set()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\(([\w./-]+)(?:#[\w-]+)?\)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_activation_example_is_correctly_rounded_on_a_real_model():
    done = run_python("examples/mlp_activation.py", PYTHONPATH=".")
    assert done.returncode == 0, done.stderr
    assert re.search(r"^lp\.silu +max 0\.500 ulp, 0 misrounded", done.stdout, re.MULTILINE)
