"""The keys and values of attention, as include/lowp/attention/cache.hpp reads them."""

from __future__ import annotations

import math

from lowp_sycl._constants import ENUMS
from lowp_sycl.dtypes.formats import FLOAT32, UINT8, VALUE_TYPES
from lowp_sycl.ops.cast import cast
from lowp_sycl.ops.operand import Operand, dense_strides
from lowp_sycl.ops.plan import Arguments, Plan
from lowp_sycl.products.weights import PIECE
from lowp_sycl.quant.format import Layout
from lowp_sycl.quant.grid import matrix_grid
from lowp_sycl.quant.scaled.launch import MAX_READ_ELEMENTS

_KINDS = ENUMS["CacheKind"]


class Cache:
    """What no kernel reads, or none together with the other cache, is copied to floats first."""

    def __init__(self, plan: Plan, name: str, layout: Layout | None, beside: str | None) -> None:
        """For the argument `name`. `beside` is the family of the other cache."""
        self._plan, self._name, self._layout = plan, name, layout
        #: The tag of the modules that read it, or None if all do.
        self.family: str | None
        if layout is None:
            #: Of its shape. For a quantized one, its strides and its offset count rows.
            self.places = x = plan.input(name)
            self.family, is_read = None if x.dtype in VALUE_TYPES else "byte", x.has_dense_rows
        else:
            strides = *dense_strides(layout.shape[:-1]), 0
            self.places = Operand(None, 0, layout.shape, strides, UINT8)
            if layout.format.ggml_type is not None:
                self.family, is_read = "ggml", layout.format.block_size == PIECE
                is_read &= math.prod(layout.shape[:-1]) < 1 << 32
            else:
                self.family, is_read = "scaled", layout.size <= MAX_READ_ELEMENTS
                is_read &= matrix_grid(layout.shape, layout.axis, layout.block_size) is not None
        self.is_copied = not is_read or (bool(self.family) and beside not in (None, self.family))
        is_widened = layout or (self.is_copied and self.family)
        #: One that holds its values, and that of any copy.
        self.dtype = FLOAT32 if is_widened else self.places.dtype
        self.family = None if self.is_copied else self.family

    @property
    def copied_head_bytes(self) -> int:
        return self.is_copied * math.prod(self.places.shape[-2:]) * self.dtype.itemsize

    def _copy(self, places: Operand) -> Operand:
        plan, layout = self._plan, self._layout
        distinct = places.sliced(0, 0, places.shape[0] if places.strides[0] else 1)
        copy = plan.temporary(distinct.shape, self.dtype, f"copy of {self._name}")
        if layout is None:
            cast(plan, copy, distinct)
            return copy.broadcast_to(places.shape)
        # Each launch decodes rows that follow each other.
        sequences, heads, keys, size = distinct.shape
        step = sequences if distinct.strides[0] == heads * keys else 1
        for first in range(0, sequences, step):
            part = copy.sliced(0, first, first + step)
            row = places.offset + first * places.strides[0]
            layout.format.decode(plan, layout, plan.fields(self._name), part, row * size)
        return copy.broadcast_to(places.shape)

    def arguments(self, places: Operand) -> Arguments:
        """LOWP_CACHE_ARGUMENTS for some heads of `self.places`. It plans any copy of them."""
        own: Arguments = dict.fromkeys(("first", "stride", "extent", "grouping", "height"), 0)
        own |= dict.fromkeys(("element", "options", "kind"), 0)
        if self._layout is None or self.is_copied:
            places = self._copy(places) if self.is_copied else places
            own |= {"stride": places.strides[2], "data": places, "element": places.dtype.word}
        else:
            fmt = self._layout.format
            stored = fmt.reader(self._plan, self._layout, self._plan.fields(self._name)).arguments
            own |= {"first": places.offset, "kind": _KINDS.index(str(self.family))}
            if fmt.ggml_type is None:
                own |= stored
            else:
                own |= {"stride": stored["row_bytes"], "data": stored["data"]}
                own["kind"] += fmt.ggml_type
        # The data stands in for the buffers that the kernel does not read.
        data = own.pop("data")
        own = {"scales": data, "extra": data, **own}
        own |= {"batch": places.strides[0], "head": places.strides[1]}
        return {self._name: data} | {f"{self._name}_{field}": value for field, value in own.items()}
