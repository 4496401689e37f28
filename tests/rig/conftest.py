import sys

import pytest
from toolkit import ROOT, conda_prefix, run_python

# The tests here import launcher.py.
sys.path.append(str(ROOT / "tests/rig"))


def modules_of(name, tmp_path_factory):
    folder, icpx = tmp_path_factory.mktemp(name) / "out", conda_prefix("icpx") / "bin/icpx"
    source = ROOT / f"tests/cpp/{name}.cpp"
    built = run_python("cmake/build_modules.py", icpx, source, folder)
    assert built.returncode == 0, built.stderr
    return folder


@pytest.fixture(scope="session")
def planted(tmp_path_factory):
    """The folder with the modules of planted_faults.cpp."""
    return modules_of("planted_faults", tmp_path_factory)


@pytest.fixture(scope="session")
def sub_group_modules(tmp_path_factory):
    """The folder with the modules of sub_groups.cpp."""
    return modules_of("sub_groups", tmp_path_factory)
