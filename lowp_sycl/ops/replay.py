"""Launches that are submitted again and again, through dpctl's C interface.

dpctl's Python method converts every argument each time, which takes four times as long as the
launch itself. Here they are converted once.
"""

from __future__ import annotations

import ctypes
import functools
import itertools
from collections.abc import Iterator, Sequence
from ctypes import c_float, c_int, c_int16, c_int32, c_int64, c_size_t, c_uint8, c_void_p
from typing import Any, NamedTuple

import dpctl

from lowp_sycl.runtime import interop
from lowp_sycl.runtime.context import Context
from lowp_sycl.runtime.modules import Kernel
from lowp_sycl.runtime.submission import Events

#: The numbers of DPCTLKernelArgType.
_SCALAR_TYPES, _POINTER_TYPE = {c_uint8: 1, c_int16: 2, c_int32: 4, c_int64: 6, c_float: 8}, 10


class Filled(NamedTuple):
    """A launch with all its arguments."""

    kernel: Kernel
    values: list[Any]
    items: int
    group: int

    @property
    def for_dpctl(self) -> tuple[Any, ...]:
        return self.kernel.sycl, self.values, [self.items], [self.group]

    def for_c(self, queue: dpctl.SyclQueue) -> tuple[Any, ...]:
        """The arguments of DPCTLQueue_SubmitNDRange. A scalar goes by its address."""
        types = [_SCALAR_TYPES.get(type(value), _POINTER_TYPE) for value in self.values]
        addresses = [
            interop.address_of(value) if kind == _POINTER_TYPE else ctypes.addressof(value)
            for kind, value in zip(types, self.values, strict=True)
        ]
        count = len(types)
        return (
            *(c_void_p(self.kernel.sycl.addressof_ref()), c_void_p(queue.addressof_ref())),
            *((c_void_p * count)(*addresses), (c_int * count)(*types), c_size_t(count)),
            *((c_size_t * 3)(self.items), (c_size_t * 3)(self.group), c_size_t(1)),
            *(None, c_size_t(0)),
        )


@functools.cache
def _c_functions() -> tuple[Any, Any]:
    """One submits a kernel and gives its event, or NULL. The other frees that. As dpctl's own
    methods do, they keep the GIL: a busy thread would otherwise take its turn at each launch."""
    library = ctypes.PyDLL(interop.C_LIBRARY)
    submit, delete = library.DPCTLQueue_SubmitNDRange, library.DPCTLEvent_Delete
    submit.restype, delete.restype, delete.argtypes = c_void_p, None, [c_void_p]
    return submit, delete


class Batch:
    """Launches that follow each other on an in-order queue, and so need no events between them.

    The first waits for the earlier work on the caller's queue, and the last goes to that queue.
    """

    def __init__(self, context: Context, launches: Sequence[Filled]):
        self._context, self._launches = context, launches
        self._submit_in_order = interop.unwatched(context.in_order.submit_async)
        self._middle = [launch.for_c(context.in_order) for launch in launches[1:-2]]

    def __call__(self, keep: object) -> None:
        context, launches = self._context, self._launches
        if not self._middle:
            for launch in launches:
                context.submit(*launch, keep, 0)
            return
        submit, delete = _c_functions()
        handles: list[int | None] = []

        def start(earlier: Events) -> Iterator[dpctl.SyclEvent]:
            made, kept = itertools.tee(itertools.starmap(submit, self._middle))
            steps = itertools.chain(
                itertools.starmap(self._submit_in_order, [(*launches[0].for_dpctl, earlier)]),
                zip(map(delete, made), map(handles.append, kept), strict=True),
                itertools.starmap(self._submit_in_order, [launches[-2].for_dpctl]),
            )
            last_events = map(list, zip(itertools.islice(steps, len(launches) - 2, None)))
            finish = functools.partial(context.submit_async, *launches[-1].for_dpctl)
            return map(finish, last_events)

        context.start(start, keep, 0, lambda: "a recorded launch")
        if None in handles:
            raise context.refusal(launches[1 + handles.index(None)].kernel.name)
        if context.caps.device_type == "cpu":
            # A CPU's driver leaves one core to the thread that waits, and has it work only on the
            # queue that it waits for. No later wait would be for this one.
            context.in_order.wait()
