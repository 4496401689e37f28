"""A kernel with its arguments, as dpctl's C interface takes them.

dpctl's Python method converts every argument each time, which takes four times as long as the
launch itself. Here they are converted once, and each run changes only what differs.
"""

from __future__ import annotations

import ctypes
from collections.abc import Mapping, Sequence
from ctypes import c_float, c_int, c_int16, c_int32, c_int64, c_size_t, c_uint8, c_void_p
from typing import Any, NamedTuple

import dpctl

from lowp_sycl.errors import DeviceError
from lowp_sycl.runtime import interop
from lowp_sycl.runtime.modules import Kernel

#: The numbers of DPCTLKernelArgType.
_KINDS = {c_uint8: 1, c_int16: 2, c_int32: 4, c_int64: 6, c_float: 8, c_void_p: 10}
_NO_EVENTS = None, c_size_t(0)
_ONE = c_size_t(1)

#: Where an operand is: the pointer that a kernel gets, and an offset from that in bytes.
Place = tuple[int, int]


class Number(NamedTuple):
    """Stands for one of a call's numbers, such as a slope or a seed, which may change freely."""

    place: int


class Buffer(NamedTuple):
    """Stands for the operand `name`, from `skip` bytes on. With None, the kernel takes a plain
    pointer. Otherwise its next argument is the offset."""

    name: str
    skip: int | None


#: A ctypes type, with a value, a Number or a Buffer.
Argument = tuple[Any, Any]


class Launch:
    """Only one run at a time may fill it in. The driver copies the arguments as it takes them."""

    def __init__(self, kernel: Kernel, items: int, group: int, arguments: Sequence[Argument]):
        self.kernel, self.items, self.group, self._arguments = kernel, items, group, arguments
        count = len(arguments)
        # The first half is what dpctl reads: each pointer, or the address of a scalar. The second
        # half holds the scalars.
        self._words = words = (c_int64 * (2 * count))()
        self._buffers: list[tuple[int, int, str, int | None]] = []
        self._numbers: list[tuple[Any, int]] = []
        for k, (kind, value) in enumerate(arguments):
            if isinstance(value, Buffer):
                self._buffers.append((k, count + k + 1, *value))
            elif kind is c_void_p:
                words[k] = value
            else:
                scalar = kind.from_buffer(words, 8 * (count + k))
                words[k] = ctypes.addressof(scalar)
                if isinstance(value, Number):
                    self._numbers.append((scalar, value.place))
                else:
                    scalar.value = value
        kinds = (c_int * count)(*[_KINDS[kind] for kind, _ in arguments])
        ranges = (c_size_t * 3)(items), (c_size_t * 3)(group), _ONE
        handle = c_void_p(kernel.sycl.addressof_ref())
        self._for_c = handle, (words, kinds, c_size_t(count), *ranges)

    def copy(self) -> Launch:
        return Launch(self.kernel, self.items, self.group, self._arguments)

    def fill(self, places: Mapping[str, Place], numbers: Sequence[Any]) -> None:
        words = self._words
        for pointer, offset, name, skip in self._buffers:
            if skip is None:
                words[pointer] = sum(places[name])
            else:
                words[pointer], start = places[name]
                words[offset] = start + skip
        for scalar, place in self._numbers:
            scalar.value = numbers[place]


def enqueue(
    queue: dpctl.SyclQueue, launches: Sequence[Launch], earlier: Sequence[dpctl.SyclEvent]
) -> int:
    """Submits the launches to run one after another, once the `earlier` events have ended. Returns
    the C handle of the last one's event, which the caller frees."""
    submit, delete = interop.submit_nd_range, interop.delete_event
    target, last = c_void_p(queue.addressof_ref()), 0
    events: tuple[Any, c_size_t] = _NO_EVENTS
    if earlier:
        handles = [event.addressof_ref() for event in earlier]
        events = (c_void_p * len(handles))(*handles), c_size_t(len(handles))
    needs_events = len(launches) > 1 and not queue.is_in_order
    for launch in launches:
        kernel, arguments = launch._for_c
        event: int = submit(kernel, target, *arguments, *events)
        if last:
            delete(last)
        if not event:
            raise DeviceError(
                f"{queue.sycl_device.name.strip()} refused {launch.kernel.name} for "
                f"{launch.items:,} items in groups of {launch.group}; set DPCTL_VERBOSITY=error to "
                "see the driver's reason"
            )
        events, last = ((c_void_p * 1)(event), _ONE) if needs_events else _NO_EVENTS, event
    return last
