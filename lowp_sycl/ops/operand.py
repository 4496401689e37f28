"""Operand: a strided view of memory that a kernel can reach."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import numpy.typing as npt

from lowp_sycl.dtypes.formats import BY_NUMPY, DType
from lowp_sycl.runtime import accesses, interop
from lowp_sycl.runtime.context import Context
from lowp_sycl.runtime.launch import Place
from lowp_sycl.runtime.submission import refuse_if_recording as refuse_if_recording

Shape = tuple[int, ...]


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def even_ranges(whole: range, most: int) -> list[range]:
    """The fewest that cover `whole`, of nearly equal lengths."""
    step = ceil_div(len(whole), ceil_div(len(whole), most))
    return [whole[first : first + step] for first in range(0, len(whole), step)]


@functools.lru_cache(maxsize=1024)
def dense_strides(shape: Shape) -> Shape:
    strides, step = [], 1
    for size in reversed(shape):
        strides.append(step)
        step *= size
    return tuple(reversed(strides))


class Operand:
    """`offset` is in bytes from `memory`; `strides` are in elements.

    `memory` is a USM allocation, or while a call is planned, the Slot that stands for one.
    """

    __slots__ = ("dtype", "is_on_stream", "memory", "offset", "owner", "shape", "strides")

    def __init__(
        self,
        memory: Any,
        offset: int,
        shape: Shape,
        strides: Shape,
        dtype: DType,
        owner: Any = None,
    ) -> None:
        self.memory = memory
        self.offset = offset
        self.shape = shape
        self.strides = strides
        self.dtype = dtype
        #: The NumPy array or the tensor whose memory this is, if it is another library's.
        self.owner = owner
        #: Whether it is a tensor's, in a call on torch's own queue. torch then reuses the memory
        #: only for later work on that queue, so a launch in flight need not hold it.
        self.is_on_stream = False

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def address(self) -> int:
        return interop.address_of(self.memory) + self.offset

    @property
    def is_dense(self) -> bool:
        """Whether the elements are adjacent and in C order."""
        step = 1
        for size, stride in zip(reversed(self.shape), reversed(self.strides), strict=True):
            if size != 1 and stride != step:
                return 0 in self.shape
            step *= size
        return True

    @property
    def has_dense_rows(self) -> bool:
        return self.strides[-1] == 1 or self.shape[-1] <= 1

    @property
    def place(self) -> Place:
        return interop.address_of(self.memory), self.offset

    @property
    def extent(self) -> range:
        """The bytes from its lowest element to its highest, counted from its address."""
        reaches = [(n - 1) * step for n, step in zip(self.shape, self.strides, strict=True)]
        first = sum(min(reach, 0) for reach in reaches) * self.dtype.itemsize
        nbytes = (sum(map(abs, reaches)) + 1) * self.dtype.itemsize if self.size else 0
        return range(first, first + nbytes)

    def access(self, writes: bool) -> accesses.Access:
        (allocation, offset), extent = self.place, self.extent
        return accesses.Access(allocation, offset + extent.start, offset + extent.stop, writes)

    def view(self, shape: Shape, strides: Shape | None = None, skip: int = 0) -> Operand:
        """Another layout, dense by default, that starts `skip` elements on."""
        strides = dense_strides(shape) if strides is None else strides
        offset = self.offset + skip * self.dtype.itemsize
        return Operand(self.memory, offset, shape, strides, self.dtype, self.owner)

    def at(self, index: int) -> Operand:
        """A dense operand from this C-order index on, as a kernel's argument."""
        return self.view((), (), index)

    def viewed_as(self, dtype: DType) -> Operand:
        """The same elements as another type of the same size."""
        return Operand(self.memory, self.offset, self.shape, self.strides, dtype, self.owner)

    def sliced(self, axis: int, start: int, stop: int) -> Operand:
        shape = list(self.shape)
        shape[axis] = stop - start
        return self.view(tuple(shape), self.strides, start * self.strides[axis])

    def broadcast_to(self, shape: Shape) -> Operand:
        if shape == self.shape:
            return self
        own = [0 if n == 1 else step for n, step in zip(self.shape, self.strides, strict=True)]
        return self.view(shape, (0,) * (len(shape) - len(own)) + tuple(own))


def new_operand(context: Context, shape: Shape, dtype: DType, usm_type: str = "device") -> Operand:
    """Dense device memory, uninitialized."""
    memory = context.allocate(math.prod(shape) * dtype.itemsize, usm_type)
    return Operand(memory, 0, shape, dense_strides(shape), dtype)


def _bytes_of(dense: npt.NDArray[Any]) -> npt.NDArray[np.uint8]:
    return dense.reshape(-1).view(np.uint8)


def upload(context: Context, host: npt.NDArray[Any]) -> Operand:
    """A dense copy of `host` in device memory, complete on return."""
    operand = new_operand(context, host.shape, BY_NUMPY[host.dtype])
    if host.size:
        context.copy_bytes(operand.memory, _bytes_of(np.ascontiguousarray(host)), host.nbytes)
    if accesses.open_logs:
        accesses.note([operand.access(writes=True)])
    return operand


def download(context: Context, operand: Operand, host: npt.NDArray[Any] | None = None) -> Any:
    """Wait, then copy a whole operand from `new_operand` into `host` or a new NumPy array."""
    refuse_if_recording("reading an array", "read it after the block")
    if accesses.open_logs:
        accesses.note([operand.access(writes=False)])
    if host is None:
        host = np.empty(operand.shape, operand.dtype.numpy)
    context.wait()
    if not host.flags.c_contiguous:
        host.view(operand.dtype.bits)[...] = download(context, operand).view(operand.dtype.bits)
    elif host.size:
        context.copy_bytes(_bytes_of(host), operand.memory, host.nbytes)
    return host


def split(operands: list[Operand], limit: int) -> Iterator[tuple[int, list[Operand]]]:
    """Cut operands of one shape into parts of at most `limit` elements that follow each other in
    C order, and none if they are empty. Yields each part's first C-order index with it."""
    shape = operands[0].shape
    if 0 in shape:
        return
    if math.prod(shape) <= limit:
        yield 0, operands
        return
    axis = next(k for k, size in enumerate(shape) if size > 1)
    inner = math.prod(shape[axis + 1 :])
    step = max(limit // inner, 1)
    for start in range(0, shape[axis], step):
        stop = min(start + step, shape[axis])
        for first, parts in split([x.sliced(axis, start, stop) for x in operands], limit):
            yield start * inner + first, parts


def merge_axes(operands: list[Operand]) -> list[Operand]:
    """The same operands on the fewest axes, at least one, with their C order kept."""
    sizes: list[int] = []
    steps: list[tuple[int, ...]] = []
    for size, *strides in zip(operands[0].shape, *(x.strides for x in operands), strict=True):
        if size == 1:
            continue
        if sizes and steps[-1] == tuple(size * stride for stride in strides):
            size *= sizes.pop()
            steps.pop()
        sizes.append(size)
        steps.append(tuple(strides))
    if not sizes:
        return [x.view((1,)) for x in operands]
    shape = tuple(sizes)
    return [x.view(shape, own) for x, own in zip(operands, zip(*steps, strict=True), strict=True)]


def each_batch(operands: list[Operand], inner_axes: int) -> Iterator[list[Operand]]:
    """For operands whose shapes agree but for their last `inner_axes`: views with one axis before
    those. There are several where the strides do not let the leading axes merge."""
    inner = slice(len(operands[0].shape) - inner_axes, None)
    outer = merge_axes([x.view(x.shape[: inner.start], x.strides[: inner.start]) for x in operands])
    for index in np.ndindex(outer[0].shape[:-1]):
        yield [
            x.view(
                (own.shape[-1], *x.shape[inner]),
                (own.strides[-1], *x.strides[inner]),
                sum(k * stride for k, stride in zip(index, own.strides, strict=False)),
            )
            for x, own in zip(operands, outer, strict=True)
        ]
