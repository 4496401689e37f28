"""These tests need a GPU with matrix units as the default device: a real one, or the emulator's."""

import warnings

import pytest

import lowp_sycl as lp
from lowp_sycl.runtime.context import Context, overridden


@pytest.fixture(autouse=True)
def unchecked():
    """The self-check, which tests/rig covers, would hide a wrong kernel behind a right one."""
    assert lp.capabilities().matrix_width, "the default device has no matrix units"
    with overridden(self_check=False), warnings.catch_warnings():
        warnings.filterwarnings("error", ".*self-check")
        yield


@pytest.fixture
def launched(monkeypatch):
    """The name of each kernel that is launched."""
    names, submit = [], Context.submit

    def spy(context, launches, *rest):
        names.extend(launch.kernel.name for launch in launches)
        return submit(context, launches, *rest)

    monkeypatch.setattr(Context, "submit", spy)
    return names


@pytest.fixture
def on_xmx(launched):
    """Calls a function, and checks that it used the matrix units."""

    def call(function, *arguments, **keywords):
        launched.clear()
        result = function(*arguments, **keywords)
        assert any("_xmx" in name for name in launched), launched
        return result

    return call
