"""Fixtures. PoCL is registered here, before anything looks a device up."""

import gc
import os

import pytest
from toolkit import conda_prefix

_pocl_driver = (conda_prefix("pocl") / "etc/OpenCL/vendors/pocl.icd").read_text().strip()
os.environ["OCL_ICD_FILENAMES"] = ":".join(
    filter(None, [os.environ.get("OCL_ICD_FILENAMES"), _pocl_driver])
)
# Most of the suite's time would go to Intel's CPU driver vectorizing the GPU shape's modules across
# items, which no user asks of it. The CPU shape's modules never pass through that step.
os.environ.setdefault("CL_CONFIG_USE_VECTORIZER", "False")

import lowp_sycl as lp  # noqa: E402
from lowp_sycl.array import repeats  # noqa: E402
from lowp_sycl.jobs import progress  # noqa: E402
from lowp_sycl.runtime.context import Context, Shared, overridden  # noqa: E402

# What a command prints must not depend on how busy the machine is.
progress.LOG_SECONDS = float("inf")


@pytest.fixture(scope="session")
def pocl():
    """The filter string of a real device without fp16."""
    caps = lp.capabilities("pocl")
    assert not caps.fp16
    return caps.filter_string


@pytest.fixture(params=["cpu", "gpu"])
def shape(request):
    """Runs the test in each launch shape."""
    with overridden(launch_shape=request.param):
        yield request.param


@pytest.fixture(params=["cpu", "gpu", "pocl"])
def device(request, pocl):
    """A `device=` argument: the default device in each launch shape, then PoCL."""
    if request.param == "pocl":
        yield pocl
    else:
        with overridden(launch_shape=request.param):
            yield None


@pytest.fixture
def in_gpu_shape():
    with overridden(launch_shape="gpu"):
        yield


@pytest.fixture(params=[64, 256, 512])
def gpu_group(request):
    """Runs the test in the GPU shape under each work-group limit."""
    with overridden(launch_shape="gpu", max_work_group=request.param):
        yield request.param


@pytest.fixture
def launches(monkeypatch):
    """Each Launch that a plain call submits."""
    seen, submit = [], Context.submit
    monkeypatch.setattr(Context, "submit", lambda *a: seen.extend(a[1]) or submit(*a))
    return seen


@pytest.fixture
def replan(monkeypatch):
    """monkeypatch.setattr for something that plans are made from: no call uses an older plan."""

    def forget_plans():
        for shared in gc.get_referrers(Shared):
            if isinstance(shared, Shared):
                shared.plans.clear()
        repeats.known.clear()

    def patch(*arguments):
        monkeypatch.setattr(*arguments)
        forget_plans()

    yield patch
    forget_plans()
