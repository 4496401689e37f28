"""Packages that do not fit each other are named. tools/check_packages.sh tries pip itself."""

import sys
import types
from pathlib import Path

import dpctl
import pytest
from toolkit import run_python

from lowp_sycl import _extras

COMMAND = "import sys; from lowp_sycl.cli.main import main; sys.exit(main())"
NO_LIBRARY = "libsycl.so.8: cannot open shared object file"
RANGES = ["dpctl<0.23,>=0.21.1", "dpnp<0.21,>=0.19"]
#: Requirements, spelled as in each package's own metadata.
REQUIREMENTS = {
    "lowp_sycl-0.1.0": RANGES,
    "torch-2.11.0+xpu": ["filelock", "intel-sycl-rt==2025.3.2", "mkl==2025.3.1"],
    "torch-2.13.0+xpu": ['intel-sycl-rt==2026.0.0; platform_system == "Linux"'],
    "dpctl-0.21.1": ["intel-sycl-rt >=2025.3,<2026.0a0"],
    "dpctl-0.22.1": ["intel-sycl-rt >=2026.0,<2027.0a0"],
    "dpnp-0.19.1": ["dpcpp-cpp-rt >=2025.3,<2026.0a0"],
    "onemkl_sycl_vm-2026.2.0": ["dpcpp-cpp-rt (==2026.*)", "mkl (==2026.2.0)"],
}


def run_beside(folder, packages, *arguments, broken=None):
    """Runs Python as if these packages were installed, and the broken one lacked its library."""
    for package in ["lowp_sycl-0.1.0", *packages.split()]:
        lines = ["Metadata-Version: 2.1", "Name: " + package.partition("-")[0]]
        lines += [f"Requires-Dist: {line}" for line in REQUIREMENTS.get(package, [])]
        (folder / f"{package}.dist-info").mkdir()
        (folder / f"{package}.dist-info" / "METADATA").write_text("\n".join(lines))
    if broken:
        (folder / broken).mkdir()
        (folder / broken / "__init__.py").write_text(f"raise ImportError({NO_LIBRARY!r})")
    if broken != "dpctl":
        (folder / "dpctl").symlink_to(Path(dpctl.__file__).parent)
    return run_python(*arguments, PYTHONPATH=str(folder))


@pytest.mark.parametrize(
    ("packages", "cause", "kept"),
    [
        (
            "torch-2.11.0+xpu dpctl-0.22.1 intel_sycl_rt-2026.2.1",
            "torch 2.11.0+xpu is for another oneAPI release: "
            "it needs intel-sycl-rt==2025.3.2, and 2026.2.1 is installed",
            " torch==2.11.0+xpu",
        ),
        (
            "torch-2.11.0+xpu dpctl-0.22.1 intel_sycl_rt-2025.3.2",
            "dpctl 0.22.1 is for",
            " torch==2.11.0+xpu",
        ),
        (
            "torch-2.13.0+xpu intel_sycl_rt-2026.0.0 mkl-2026.0.0 onemkl_sycl_vm-2026.2.0",
            "it needs mkl==2026.2.0, and 2026.0.0 is installed",
            " torch==2.13.0+xpu",
        ),
        ("torch-2.13.0+cpu dpnp-0.19.1 dpcpp_cpp_rt-2026.2.1", "dpnp 0.19.1 is for", ""),
    ],
)
def test_a_mismatch_is_named_at_import_with_its_repair(tmp_path, packages, cause, kept):
    done = run_beside(tmp_path, packages, "-c", "import lowp_sycl")
    assert done.returncode == 0
    assert done.stderr.startswith("<string>:1: RuntimeWarning: ") and cause in done.stderr
    assert f"`pip install '{RANGES[0]}' '{RANGES[1]}'{kept}`" in done.stderr


@pytest.mark.parametrize(
    "packages",
    [
        "torch-2.11.0+xpu dpctl-0.21.1 intel_sycl_rt-2025.3.2",
        "torch-2.13.0+xpu dpctl-0.22.1 intel_sycl_rt-2026.1.1",
        "torch-2.10.0+cpu dpctl-0.22.1 intel_sycl_rt-2026.2.1",
        # conda's runtime has no metadata for pip.
        "dpctl-0.22.1",
    ],
)
def test_packages_that_fit_are_checked_in_silence_and_without_slow_imports(tmp_path, packages):
    script = """if True:
        import sys
        before = set(sys.modules)
        import lowp_sycl
        print({"importlib.metadata", "dpctl", "torch"} & (sys.modules.keys() - before))
    """
    done = run_beside(tmp_path, packages, "-c", script)
    assert (done.returncode, done.stdout, done.stderr) == (0, "set()\n", "")


def test_devices_are_listed_beside_a_torch_that_does_not_fit(tmp_path):
    packages = "torch-2.11.0+xpu intel_sycl_rt-2026.2.1"
    done = run_beside(tmp_path, packages, "-c", COMMAND, "devices", broken="torch")
    assert done.returncode == 0 and "(default)" in done.stdout
    assert "torch 2.11.0+xpu is for another oneAPI release" in done.stderr


def test_the_command_names_the_mismatch_when_it_cannot_load_dpctl(tmp_path):
    packages = "dpctl-0.22.1 intel_sycl_rt-2025.3.2"
    done = run_beside(tmp_path, packages, "-Wignore", "-c", COMMAND, "devices", broken="dpctl")
    (line,) = done.stderr.splitlines()
    assert done.returncode == 2
    assert line.startswith("lowp-sycl: dpctl 0.22.1 is for") and NO_LIBRARY in line


@pytest.mark.parametrize(
    ("broken", "use"), [("dpctl", "lp.silu"), ("torch", "import lowp_sycl.nn")]
)
@pytest.mark.parametrize("runtime", ["2025.3.2", "2026.2.1"])
def test_a_failed_import_blames_only_a_real_mismatch(tmp_path, broken, use, runtime):
    packages = f"torch-2.11.0+xpu dpctl-0.21.1 intel_sycl_rt-{runtime}"
    done = run_beside(tmp_path, packages, "-c", f"import lowp_sycl as lp; {use}", broken=broken)
    last = done.stderr.splitlines()[-1]
    assert NO_LIBRARY in last
    assert ("another oneAPI release" in last) == (runtime == "2026.2.1")


def test_a_package_that_is_too_old_is_named(monkeypatch):
    package = types.ModuleType("library")
    package.__path__, package.__version__ = [], "2.9.1+xpu"
    monkeypatch.setitem(sys.modules, "library", package)
    with pytest.raises(ImportError, match=r"library 2\.10 or later, and 2\.9\.1\+xpu is installed"):
        _extras.require("library", oldest=(2, 10))
    with pytest.raises(ImportError, match="pip install --upgrade library"):
        _extras.require("library.new_module")
    package.__version__ = "2.10.0a0+git1234"
    assert _extras.require("library", oldest=(2, 10)) is package
