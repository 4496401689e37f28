"""Quantized: packed codes with their scales."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import dpnp
import numpy as np

from lowp_sycl.array import usm
from lowp_sycl.array.array import Array
from lowp_sycl.array.creation import _checked_shape, asarray, asnumpy
from lowp_sycl.array.site import ARRAY, DPNP, NUMPY, ArrayLike, Site, device_array, dtype_of
from lowp_sycl.dtypes.formats import UINT8, resolve
from lowp_sycl.errors import LowpTypeError, LowpValueError
from lowp_sycl.ops import rows
from lowp_sycl.ops.operand import Shape
from lowp_sycl.quant import given, packing
from lowp_sycl.quant.formats import lookup
from lowp_sycl.quant.layout import Layout, checked_layout
from lowp_sycl.quant.scheme import Stored
from lowp_sycl.runtime import process
from lowp_sycl.runtime.devices import DeviceLike, capabilities, if_present, queue_for


class Quantized:
    """A quantized tensor. lp.quantize, `from_codes` and `from_bytes` make one.

    Its arrays are of the kind that it was made from: NumPy, dpnp or lp.Array.
    """

    __slots__ = ("__weakref__", "_arrays", "_layout", "_queue")
    _arrays: dict[str, ArrayLike]
    _layout: Layout
    #: Where its kernels run, also when its arrays are NumPy's.
    _queue: Any

    def __init__(self, *_: Any, **__: Any) -> None:
        raise LowpTypeError(
            "make a Quantized with lp.quantize, Quantized.from_codes or Quantized.from_bytes"
        )

    @property
    def format(self) -> str:
        """The format's name, in lower case."""
        return self._layout.format.name

    @property
    def shape(self) -> Shape:
        """The shape of the values."""
        return self._layout.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return self._layout.size

    @property
    def axis(self) -> int | None:
        """The axis of the scales or blocks, counted from 0. None if there is one scale."""
        return self._layout.axis

    @property
    def block_size(self) -> int | None:
        return self._layout.block_size

    @property
    def nbytes(self) -> int:
        """The size of the data, scales and zero points together."""
        return sum(int(array.nbytes) for array in self._arrays.values())

    @property
    def data(self) -> ArrayLike:
        """The packed codes, as uint8 of shape (..., bytes per row).

        It is flat if a row of 4 or 6-bit codes would end inside a byte.
        """
        return self._arrays["data"]

    @property
    def scale(self) -> ArrayLike:
        """The scales. None for a ggml format, which keeps them in `data`."""
        return self._arrays.get("scale")

    @property
    def zero_point(self) -> ArrayLike:
        """The code of 0 for each scale, in the element's type. None stands for 0."""
        return self._arrays.get("zero_point")

    @property
    def tensor_scale(self) -> ArrayLike:
        """nvfp4's second scale, a 0-d float32 array. None for other formats."""
        return self._arrays.get("tensor_scale")

    @property
    def device(self) -> Any:
        """dpnp's object for the device and queue that work on it; every `device=` takes it."""
        return dpnp.empty(0, dtype="u1", sycl_queue=self._queue).device

    def codes(self) -> ArrayLike:
        """A new array with the code of each element, in the element's type."""
        if self._layout.format.family == "ggml":
            raise LowpValueError(
                f"{self.format} is a ggml format, whose codes have no type of their own; use .data "
                "for its bytes or lp.dequantize for its values"
            )
        site = site_with(None, q=self)
        data, element = site.read("q.data"), self._layout.element
        codes, result = site.output(self.shape, element)
        packing.unpack(site.context, codes, data, element.width)
        site.finish()
        return result

    def to(self, device: DeviceLike) -> Quantized:
        """The same tensor in the memory of `device`. NumPy's arrays become lp.Arrays."""
        return _on_device(self._layout, self._arrays, device, as_dpnp=_kind(self.data) == DPNP)

    @classmethod
    def from_codes(
        cls,
        codes: ArrayLike,
        format: str,
        scale: Any,
        *,
        zero_point: Any = None,
        axis: int | None = None,
        block_size: int | None = None,
        tensor_scale: Any = None,
        device: DeviceLike = None,
    ) -> Quantized:
        """A copy of weights that were quantized elsewhere, given one code for each element.

        The scales are shaped as lp.quantize would shape them. nvfp4's `tensor_scale` defaults to 1.
        """
        fmt = lookup(format)
        if fmt.family == "ggml":
            raise LowpValueError(f"format: {fmt.name} is a ggml format; use Quantized.from_bytes")
        if tensor_scale is not None and fmt.family != "nvfp4":
            raise LowpValueError(f"tensor_scale is for nvfp4, not {fmt.name}; leave it out")
        site = Site(
            device, codes=codes, scale=scale, zero_point=zero_point, tensor_scale=tensor_scale
        )
        source = site.read("codes")
        layout = checked_layout(fmt, source.shape, axis, block_size)
        source = given.as_codes(site.context, source, "codes", layout.element, check=True)
        supplied = given.scales(site, layout, scale, zero_point, check=True)
        if fmt.family == "nvfp4":
            value = 1.0 if tensor_scale is None else tensor_scale
            supplied["tensor_scale"] = given.tensor_scale(site, value)
        stored, result = allocate(site, layout, "zero_point" in supplied)
        for field, operand in supplied.items():
            rows.copy(site.context, stored[field], operand)
        packing.pack(site.context, stored["data"], source, layout.element.width)
        site.finish()
        return result

    @classmethod
    def from_bytes(
        cls, data: Any, format: str, shape: Any, *, device: DeviceLike = None
    ) -> Quantized:
        """The blocks of a ggml format, from `bytes` or a uint8 array. Dense data is not copied."""
        fmt = lookup(format)
        if fmt.family != "ggml":
            raise LowpValueError(
                f"format: from_bytes takes ggml formats; for {fmt.name} use Quantized.from_codes"
            )
        layout = checked_layout(fmt, _checked_shape(shape))
        if isinstance(data, bytes):
            data = np.frombuffer(data, np.uint8)
        if dtype_of(data, "data") is not UINT8:
            raise LowpTypeError(f"data must be bytes or uint8, not {dtype_of(data, 'data')}")
        if device_array(data) is None:
            data = np.asarray(data)
        needed = math.prod(layout.data_shape)
        if data.size != needed:
            raise LowpValueError(
                f"data has {data.size} bytes, but {fmt.name} of shape {layout.shape} takes "
                f"{needed} ({layout.data_shape[-1]} for each row)"
            )
        if data.shape != layout.data_shape and data.shape == _reversed_data_shape(layout):
            raise LowpValueError(
                f"data of shape {data.shape} holds {fmt.name} of shape {layout.shape[::-1]}, not "
                f"{layout.shape}; reverse a shape that is in ggml's order, or pass the data flat"
            )
        site = Site(device, data=data)
        if site.kind == NUMPY:
            data = np.ascontiguousarray(data)
        elif not (source := site.read("data")).is_dense:
            dense, data = site.output(source.shape, UINT8)
            rows.copy(site.context, dense, source)
        elif site.kind == DPNP:
            data = usm.to_dpnp(source, np.uint8, device_array(data).flags.writable)
        return assemble(layout, {"data": data.reshape(layout.data_shape)}, site.context.queue)

    def __repr__(self) -> str:
        where = capabilities(self._queue).filter_string
        return f"Quantized({self._layout}, nbytes={self.nbytes}, device={where!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        arrays = {}
        for name, array in self._arrays.items():
            dtype = dtype_of(array, name)
            arrays[name] = asnumpy(array).view(dtype.bits), dtype.name
        layout = self.format, self.shape, self.axis, self.block_size
        kind = _KIND_NAMES[_kind(self.data)]
        return _unpickle, (*layout, arrays, kind, capabilities(self._queue).filter_string)


class _Stranded(process.Stranded, Quantized):
    pass


_KIND_NAMES = {NUMPY: "numpy", DPNP: "dpnp", ARRAY: "lowp_sycl"}


def assemble(layout: Layout, arrays: dict[str, ArrayLike], queue: Any) -> Quantized:
    q = object.__new__(Quantized)
    q._layout, q._arrays, q._queue = layout, arrays, queue
    return q


def _reversed_data_shape(layout: Layout) -> Shape:
    """The gguf package gives a tensor's data in NumPy's order, but its shape in ggml's."""
    return dataclasses.replace(layout, shape=layout.shape[::-1]).data_shape


def _kind(x: ArrayLike) -> int:
    if isinstance(x, Array):
        return ARRAY
    return NUMPY if device_array(x) is None else DPNP


def _on_device(
    layout: Layout, arrays: dict[str, ArrayLike], device: DeviceLike, as_dpnp: bool
) -> Quantized:
    queue = queue_for(device)
    moved = {}
    for name, array in arrays.items():
        there = asarray(array, device=queue)
        held = as_dpnp and usm.dpnp_holds(resolve(there.dtype), capabilities(queue))
        moved[name] = there.to_dpnp() if held else there
    return assemble(layout, moved, queue)


def _unpickle(
    format: str,
    shape: Shape,
    axis: int | None,
    block_size: int | None,
    bits: dict[str, tuple[Any, str]],
    kind: str,
    where: str,
) -> Quantized:
    """Stored pickles name this function. A tensor goes to the default device if its own is gone."""
    if process.forked:
        return _Stranded()
    layout = Layout(lookup(format), shape, axis, block_size)
    arrays = {name: codes.view(resolve(dtype).numpy) for name, (codes, dtype) in bits.items()}
    device = if_present(where)
    if kind == "numpy":
        return assemble(layout, arrays, queue_for(device))
    return _on_device(layout, arrays, device, as_dpnp=kind == "dpnp")


def site_with(device: DeviceLike, **arguments: ArrayLike | Quantized) -> Site:
    """The Site of a call. The arrays of a Quantized argument `q` are called "q.data" and so on.

    If no argument names a device, the call runs where its Quantized was made.
    """
    arrays, home = {}, None
    for name, value in arguments.items():
        if isinstance(value, Quantized):
            arrays.update({f"{name}.{field}": array for field, array in value._arrays.items()})
            home = value._queue
        else:
            arrays[name] = value
    if device is None and home is not None:
        device = home if all(device_array(x) is None for x in arrays.values()) else None
    site = Site(device, **arrays)
    # Beside dpnp's data, a scale is an lp.Array only because dpnp cannot hold its type.
    site.kind = max(_kind(x.data if isinstance(x, Quantized) else x) for x in arguments.values())
    return site


def read(site: Site, name: str, q: Quantized) -> Stored:
    return {field: site.read(f"{name}.{field}") for field in q._arrays}


def allocate(
    site: Site, layout: Layout, zero_point: bool, out: Quantized | None = None
) -> tuple[Stored, Quantized]:
    """The operands to write and the Quantized that holds them: `out`, or a new one."""
    wanted = layout.arrays(zero_point)
    if out is not None and out._layout != layout:
        raise LowpValueError(f"out has {out._layout}, but the result has {layout}")
    if out is not None and out._arrays.keys() != wanted.keys():
        raise LowpValueError(
            f"out has {'no' if zero_point else 'a'} zero_point, unlike the result; pass the "
            "`symmetric` and `zero_point` that it was made with"
        )
    stored, arrays = {}, {}
    for field, (shape, dtype) in wanted.items():
        stored[field], arrays[field] = site.output(shape, dtype, f"out.{field}", field != "data")
    return stored, assemble(layout, arrays, site.context.queue) if out is None else out
