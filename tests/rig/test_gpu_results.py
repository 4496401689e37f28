"""What makes `make test-emulator` fail."""

import shutil
import sys

import driver_jobs
import gpu_results
import pytest
from job_processes import Launched
from rig import build, translate
from rig.llvm import Llvm

from lowp_sycl.runtime.modules import manifest

pytestmark = pytest.mark.rig

NEG = "NEG(type=f32,ne_a=[128,2,2,2],v=0)"


@pytest.fixture
def run(monkeypatch, capsys):
    """The tool's status and output, if these were all the jobs."""

    def run(jobs, *arguments):
        monkeypatch.setattr(driver_jobs, "names", lambda exhaustive: jobs)
        monkeypatch.setattr(sys, "argv", ["gpu_results.py", *arguments])
        return gpu_results.main(), capsys.readouterr().out

    return run


def test_a_module_that_no_job_launches_is_named(run):
    status, out = run([NEG])
    assert status == 1 and "no job launched abs_f32_gpu;" in out
    assert "no job launched neg_f32_gpu" not in out and "launched self_check_gpu" not in out


def test_some_jobs_need_not_launch_every_module(run):
    status, out = run([NEG, driver_jobs.SELF_CHECK], "^NEG")
    assert status == 0 and out.count("1 jobs launched 4 modules with 0 errors") == 2


def test_a_wrong_result_fails(run, monkeypatch, tmp_path):
    """The emulator is given abs where it looks for neg."""
    tools = Llvm(build.conda_prefix("rig"))
    wrong, right = (
        translate.translated("host", tools, tmp_path, manifest()[name].path.read_bytes())
        for name in ("abs_f32_gpu", "neg_f32_gpu")
    )
    shutil.copy(wrong, right)
    monkeypatch.setattr(build, "translations", lambda target: tmp_path)
    status, out = run([NEG, driver_jobs.SELF_CHECK], "^NEG")
    assert status == 1 and f"ERROR {NEG}: " in out and "elements differ" in out


def test_other_bits_in_the_other_order_fail():
    forwards, backwards = (Launched(hashes={"same": "0", "racy": bits}) for bits in "12")
    (error,) = gpu_results.differences(forwards, backwards)
    assert error.startswith("racy: the other order gave other bits")


def test_the_jobs_after_a_crash_still_run(run, tmp_path):
    crash_once = f"sh -c 'mkdir {tmp_path}/crashed 2>/dev/null && exit 9; exec \"$@\"' sh"
    second = NEG.replace("v=0", "v=1")
    status, out = run([NEG, second, driver_jobs.SELF_CHECK], "^NEG", "--under", crash_once)
    assert status == 1 and f"the process ended with status 9, in {NEG}" in out
    assert "judged: 1 jobs" in out
