"""Why a GPU is not listed, on made-up /sys and /dev folders."""

import dataclasses
import os

import pytest

import lowp_sycl as lp
from lowp_sycl.cli import absent_gpus
from lowp_sycl.cli.main import main


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """An Intel GPU with no driver of any kind, beside two devices that are no Intel GPU."""
    for name in "PCI_DEVICES", "RENDER_NODES", "OPENCL_VENDORS":
        monkeypatch.setattr(absent_gpus, name, tmp_path / name)
        (tmp_path / name).mkdir()
    for slot, ids in enumerate(["0x8086 0x030000", "0x8086 0x060000", "0x10de 0x030000"]):
        folder = absent_gpus.PCI_DEVICES / f"0000:0{slot}:00.0"
        folder.mkdir()
        for name, text in zip(("vendor", "class", "device"), f"{ids} 0x56a0".split(), strict=True):
            (folder / name).write_text(f"{text}\n")
    libraries = set()
    monkeypatch.setattr(absent_gpus, "_loads", libraries.__contains__)
    return libraries


def listed(*backends):
    gpu = {"device_type": "gpu", "vendor": "Intel(R) Corporation"}
    return [dataclasses.replace(lp.capabilities(), **gpu, backend=name) for name in backends]


def test_each_cause_in_the_order_of_its_remedy(machine, monkeypatch):
    def reason(*backends):
        (text,) = absent_gpus.reasons(listed(*backends))
        return text

    assert "at 0000:00:00.0 [0x56a0] is not listed: no kernel driver" in reason()
    (absent_gpus.PCI_DEVICES / "0000:00:00.0/drm/renderD128").mkdir(parents=True)
    assert "renderD128 is missing" in reason()
    (absent_gpus.RENDER_NODES / "renderD128").touch()
    with monkeypatch.context() as patch:
        # File modes do not hold for root.
        patch.setattr(os, "access", lambda *_: False)
        assert "no permission to open" in reason() and "log in again" in reason()
    assert "no compute driver is installed" in reason()
    machine.add("libze_intel_gpu.so.1")
    assert "not listed: there is no Level Zero loader; install libze1" in reason()
    assert reason("opencl").startswith("only OpenCL lists")
    machine.add("libze_loader.so.1")
    assert "may be older than the GPU" in reason()
    monkeypatch.setenv("ZE_AFFINITY_MASK", "1")
    assert "ZE_AFFINITY_MASK=1 may hide it" in reason()
    assert not list(absent_gpus.reasons(listed("opencl", "level_zero")))


def test_the_command_says_it_beside_its_json(machine, capsys):
    assert main(["devices", "--json"]) == 0
    out, err = capsys.readouterr()
    assert out.startswith("[") and "is not listed: no kernel driver" in err
