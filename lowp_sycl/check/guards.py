"""A case's arrays on a device: inputs with the host's strides, outputs between guard bytes."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

import lowp_sycl as lp
from lowp_sycl.array.array import Array, array_of
from lowp_sycl.array.storage import OnDevice
from lowp_sycl.check.judge import bits_of
from lowp_sycl.check.request import Job, Packed, Request
from lowp_sycl.check.rounding import Tensor
from lowp_sycl.dtypes.formats import DTypeLike, resolve
from lowp_sycl.ops.operand import Operand, Shape, download, upload
from lowp_sycl.quant.quantized import assemble
from lowp_sycl.runtime.context import Context

#: On each side of an output: more than a work-group of 1024 items writes with 16-byte stores.
GUARD_BYTES = 1 << 15
#: Fills the guards, and the output too, so that an element which is never written shows.
_FILL = 0xA5


def span_of(x: Tensor) -> Tensor:
    """The bits from the first element of `x` to its last. None of its strides is negative."""
    steps = zip(x.shape, x.strides, strict=True)
    return as_strided(
        bits_of(x), (1 + sum((n - 1) * s for n, s in steps) // x.itemsize,), (x.itemsize,)
    )


class Guarded:
    """Moves data by the driver's own copies, so no kernel under test has a part in it."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self._outputs: list[tuple[Array, Operand]] = []

    def _array(self, x: Operand) -> Array:
        return array_of(OnDevice(x, self.context.queue))

    def put(self, x: Tensor) -> Array:
        """`x` on the device, with its strides, none of which is negative."""
        strides = tuple(stride // x.itemsize for stride in x.strides)
        memory = upload(self.context, span_of(x))
        return self._array(memory.viewed_as(resolve(x.dtype)).view(x.shape, strides))

    def output(self, shape: Shape, dtype: DTypeLike, holding: Tensor | None = None) -> Array:
        """A dense array between guards."""
        element = resolve(dtype)
        host = np.full(math.prod(shape) * element.itemsize + 2 * GUARD_BYTES, _FILL, np.uint8)
        if holding is not None:
            host[GUARD_BYTES:-GUARD_BYTES] = np.frombuffer(holding.tobytes(), np.uint8)
        whole = upload(self.context, host)
        inside = whole.viewed_as(element).view(shape, skip=GUARD_BYTES // element.itemsize)
        array = self._array(inside)
        self._outputs.append((array, whole))
        return array

    def read(self, output: Array) -> Tensor:
        whole = next(whole for array, whole in self._outputs if array is output)
        inside: Any = download(self.context, whole)[GUARD_BYTES:-GUARD_BYTES]
        host: Tensor = inside.view(output.dtype).reshape(output.shape)
        return host

    def _argument(self, x: Any) -> Any:
        if isinstance(x, Packed):
            arrays = {name: self.put(array) for name, array in x.arrays.items()}
            return assemble(x.layout, arrays, self.context.queue)
        return self.put(x) if isinstance(x, np.ndarray) else x

    def job(self, request: Request) -> Job:
        """Of lp's own function, with its result between guards."""
        first, *others = request.arguments
        holding = first if request.in_place else None
        arrays = {name: self.output(*blank, holding) for name, blank in request.results.items()}
        layout, queue = request.layout, self.context.queue
        plain = arrays.get("output", tuple(arrays.values()))
        out = assemble(layout, dict(arrays), queue) if layout else plain
        arguments = out if request.in_place else self._argument(first), *map(self._argument, others)
        keywords = {name: self._argument(x) for name, x in request.keywords.items()}
        if request.layout and request.keywords.get("importance") is not None:
            # It is checked on the host, which would wait in each call.
            keywords["importance"] = request.keywords["importance"]
        keywords |= {"out": out, "check": False} if layout else {"out": out}
        function = getattr(lp, request.function)
        return request.job(
            lambda: function(*arguments, **keywords),
            lambda: {name: self.read(array) for name, array in arrays.items()},
        )

    def broken_guard(self) -> str:
        """What was written outside the outputs; empty if nothing was."""
        for _, whole in self._outputs:
            host = download(self.context, whole)
            sides = {"before": host[:GUARD_BYTES][::-1], "after": host[-GUARD_BYTES:]}
            for side, guard in sides.items():
                written = np.flatnonzero(guard != _FILL)
                if written.size:
                    return (
                        f"{written.size} guard bytes {side} the output were overwritten, the "
                        f"nearest at a distance of {written[0]} bytes"
                    )
        return ""
