import pytest
from toolkit import ROOT, conda_prefix, run_python


@pytest.fixture(scope="session")
def planted(tmp_path_factory):
    """The folder with the modules of planted_faults.cpp."""
    folder, icpx = tmp_path_factory.mktemp("planted") / "out", conda_prefix("icpx") / "bin/icpx"
    source = ROOT / "tests/cpp/planted_faults.cpp"
    built = run_python("cmake/build_modules.py", icpx, source, folder)
    assert built.returncode == 0, built.stderr
    return folder
