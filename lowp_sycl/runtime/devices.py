"""Finding devices, and choosing the default one."""

from __future__ import annotations

import functools
from typing import Any

import dpctl

from lowp_sycl import _torch
from lowp_sycl._extras import require
from lowp_sycl.errors import DeviceError, LowpTypeError, LowpValueError, warn
from lowp_sycl.runtime import interop, modules, process, self_check, settings
from lowp_sycl.runtime.interop import dpnp
from lowp_sycl.runtime.probe import Capabilities, probe

DeviceLike = Any
"""A filter string, part of a device's name, a dpctl.SyclDevice or SyclQueue, a torch.device, or
None."""

NO_DEVICE = (
    "no SYCL device was found. For an Intel GPU, install its driver (intel-opencl-icd, and for "
    "Level Zero libze-intel-gpu1 and libze1) and join the group that owns /dev/dri/renderD*. For "
    "the CPU, run `pip install intel-opencl-rt` and import lowp_sycl before the first use of dpnp "
    "or dpctl. Check too that ONEAPI_DEVICE_SELECTOR hides nothing."
)


def preference(device: dpctl.SyclDevice) -> tuple[bool, bool, int]:
    """Larger is better: a GPU, then hardware fp16, then SYCL's own ranking."""
    return device.is_gpu, device.has_aspect_fp16, device.default_selector_score


@functools.cache
def _usable_devices() -> list[dpctl.SyclDevice]:
    usable = [
        device
        for device in dpctl.get_devices()
        if device.backend.name in ("opencl", "level_zero")
        and device.has_aspect_usm_device_allocations
    ]
    return sorted(usable, key=preference, reverse=True)


def _candidates() -> list[dpctl.SyclDevice]:
    with process.first_use:
        usable = _usable_devices()
    if not usable:
        raise DeviceError(NO_DEVICE)
    return usable


def _find(wanted: str) -> dpctl.SyclDevice:
    usable = _candidates()
    parts = wanted.lower().split(":")
    # A longer number is a model's, such as the 770 of "Arc A770".
    is_index = parts[0].isdigit() and len(parts[0]) < 3
    if is_index or parts[0] in ("opencl", "level_zero", "cpu", "gpu", "accelerator"):
        try:
            return dpctl.SyclDevice(wanted.lower())
        except dpctl.SyclDeviceCreationError:
            pass
    else:
        for field in ("name", "platform"):
            for device in usable:
                if wanted.lower() in getattr(probe(device), field).lower():
                    return device
    known = "; ".join(f"{device.filter_string} ({device.name.strip()})" for device in usable)
    raise LowpValueError(f"device: nothing matches {wanted!r}. The devices are: {known}")


@functools.cache
def _queue_on(device: dpctl.SyclDevice) -> dpctl.SyclQueue:
    """dpnp's own queue for the device, so that our arrays mix with those that dpnp makes. Where
    modules cannot be built rightly in dpnp's SYCL context, a queue in a context of its own."""
    queue = interop.dpnps_queue(device)
    if modules.context_refusal(queue):
        # Without the list, dpctl would give the shared context again.
        return dpctl.SyclQueue(dpctl.SyclContext([device]), device)
    return queue


def _best_queue() -> dpctl.SyclQueue:
    """On the first device that passes its self-check. If none does, on the first, whose use will
    raise the error."""
    passed_over: list[str] = []
    for device in _candidates():
        queue = _default_queue(device)
        outcome = self_check.outcome(queue, settings.from_environment(), basics_only=True)
        if outcome.status != self_check.FAILED:
            for failure in passed_over:
                text = f"{device.name.strip()} is the default device, because {failure}"
                warn(text, RuntimeWarning)
            return queue
        passed_over.append(outcome.explained(probe(device)))
    return _default_queue(_candidates()[0])


@functools.cache
def _default_queue(device: dpctl.SyclDevice | str | None) -> dpctl.SyclQueue:
    if device is None:
        return _best_queue()
    with process.first_use:
        return _queue_on(device if isinstance(device, dpctl.SyclDevice) else _find(device))


def names_queue(device: DeviceLike) -> bool:
    """Whether `device` stands for one queue, and not for all of a device's."""
    return isinstance(getattr(device, "sycl_queue", device), dpctl.SyclQueue)


def queue_for(device: DeviceLike) -> dpctl.SyclQueue:
    process.enter()
    if names_queue(device):
        return getattr(device, "sycl_queue", device)
    if _torch.is_device(device):
        if device.type == "xpu":
            # torch numbers devices in its own way, so ask where its memory is.
            return dpnp.from_dlpack(require("torch").empty(1, device=device).char()).sycl_queue
        device = device.type
    if isinstance(device, Capabilities):
        device = device.filter_string
    if not (device is None or isinstance(device, (str, dpctl.SyclDevice))):
        raise LowpTypeError(
            "device must be a filter string, part of a device's name, a dpctl.SyclDevice or "
            f"a dpctl.SyclQueue, not {type(device).__name__}"
        )
    return _default_queue(device)


def probed() -> list[Capabilities]:
    """The devices by their claims alone, the most promising first."""
    process.enter()
    with process.first_use:
        return [probe(device) for device in _usable_devices()]


def devices() -> list[Capabilities]:
    """Every device that takes our modules, the default first. Some may fail their self-check."""
    return sorted(probed(), key=lambda caps: caps != capabilities())


def if_present(filter_string: str) -> str | None:
    """`filter_string` if a device here has it, else None, which stands for the default device."""
    return filter_string if any(caps.filter_string == filter_string for caps in probed()) else None


def capabilities(device: DeviceLike = None) -> Capabilities:
    """What `device`, or the default device, can do."""
    return probe(queue_for(device).sycl_device)


@functools.cache
def host_queue() -> Any:
    """Where weights in host memory are worked on. Any other device would copy them in each call."""
    return queue_for(next((caps for caps in devices() if caps.shares_host_memory), None))
