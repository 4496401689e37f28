"""Fixtures. PoCL is registered here, before anything looks a device up."""

import os

import pytest
from toolkit import conda_prefix

_pocl_driver = (conda_prefix("pocl") / "etc/OpenCL/vendors/pocl.icd").read_text().strip()
os.environ["OCL_ICD_FILENAMES"] = ":".join(
    filter(None, [os.environ.get("OCL_ICD_FILENAMES"), _pocl_driver])
)

import lowp_sycl as lp  # noqa: E402
from lowp_sycl.runtime.context import overridden  # noqa: E402


@pytest.fixture(scope="session")
def pocl():
    """The filter string of a real device without fp16."""
    caps = lp.capabilities("pocl")
    assert not caps.fp16
    return caps.filter_string


@pytest.fixture(params=["cpu", "gpu"])
def shape(request):
    """Runs the test in each launch shape."""
    with overridden(shape=request.param):
        yield request.param


@pytest.fixture(params=["cpu", "gpu", "pocl"])
def device(request, pocl):
    """A `device=` argument: the default device in each launch shape, then PoCL."""
    if request.param == "pocl":
        yield pocl
    else:
        with overridden(shape=request.param):
            yield None


@pytest.fixture(params=[64, 256, 512])
def gpu_group(request):
    """Runs the test in the GPU shape under each work-group limit."""
    with overridden(shape="gpu", max_work_group=request.param):
        yield request.param
