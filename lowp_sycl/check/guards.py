"""A case's arrays on a device: inputs with the host's strides, outputs between guard bytes."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from lowp_sycl.array.array import Array, array_of
from lowp_sycl.array.storage import OnDevice
from lowp_sycl.check.judge import bits_of
from lowp_sycl.check.rounding import Tensor
from lowp_sycl.dtypes.formats import DTypeLike, resolve
from lowp_sycl.ops.operand import Operand, Shape, download, upload
from lowp_sycl.runtime.context import Context

#: On each side of an output: more than a work-group of 1024 items writes with 16-byte stores.
GUARD_BYTES = 1 << 15
#: Fills the guards, and the output too, so that an element which is never written shows.
_FILL = 0xA5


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
        span = 1 + sum((size - 1) * step for size, step in zip(x.shape, strides, strict=True))
        memory = upload(self.context, as_strided(bits_of(x), (span,), (x.itemsize,)))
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
