"""Quantized: packed codes with their scales."""

from __future__ import annotations

import math
from collections.abc import Mapping, Set
from typing import Any, NoReturn

# This adds the adapters that a pickle may name.
import lowp_sycl.array.array  # noqa: F401
from lowp_sycl._torch import uncompiled
from lowp_sycl.array.call import Bundle, Call
from lowp_sycl.array.kinds import ADAPTERS, Adapter, OfKind, adapter_of, storage_of, viewed_as
from lowp_sycl.array.storage import OnDevice, OnHost, moved, reshaped
from lowp_sycl.dtypes.formats import UINT8, DType, DTypeLike, resolve
from lowp_sycl.errors import LowpTypeError, LowpValueError
from lowp_sycl.ops import rules, staging
from lowp_sycl.ops.operand import Shape, refuse_if_recording
from lowp_sycl.ops.plan import Operands, Plan
from lowp_sycl.quant import slicing
from lowp_sycl.quant.format import Layout
from lowp_sycl.quant.formats import lookup, with_blocks
from lowp_sycl.quant.grid import BlockSize
from lowp_sycl.quant.scaled import given, packing
from lowp_sycl.runtime import process
from lowp_sycl.runtime.context import context_for
from lowp_sycl.runtime.devices import DeviceLike, capabilities, if_present, queue_for
from lowp_sycl.runtime.interop import dpnp


class Quantized:
    """A quantized tensor. lp.quantize, `from_codes`, `from_packed` and `from_bytes` make one.

    Its arrays are of the kind that it was made from: NumPy, PyTorch, dpnp or lp.Array.
    """

    __slots__ = ("__weakref__", "_arrays", "_layout", "_queue", "_shared")
    _arrays: dict[str, OfKind]
    _layout: Layout
    #: Where its kernels run, also when its arrays are NumPy's.
    _queue: Any
    #: In a slice, the arrays that cannot be written without harm to the whole tensor.
    _shared: Set[str]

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
        """The axis of the scales or blocks, counted from 0. None for one scale or 2-D blocks."""
        return self._layout.axis

    @property
    def block_size(self) -> BlockSize | None:
        """The elements along `axis` that share a scale, or the (rows, columns) of 2-D blocks."""
        return self._layout.block_size

    @property
    def nbytes(self) -> int:
        """The size of the data, scales and zero points together."""
        return sum(int(array.nbytes) for array in self._arrays.values())

    @property
    def data(self) -> OfKind:
        """The packed codes, as uint8 of shape (..., bytes per row).

        It is flat if a row of 4 or 6-bit codes would end inside a byte.
        """
        return self._arrays["data"]

    @property
    def scale(self) -> OfKind:
        """The scales. None for a ggml format, which keeps them in `data`."""
        return self._arrays.get("scale")

    @property
    def zero_point(self) -> OfKind:
        """The code of 0 for each scale, in the element's type. None stands for 0."""
        codes, element = self._arrays.get("zero_point"), self._layout.format.element
        return None if codes is None or element is None else viewed_as(codes, element)

    @property
    def tensor_scale(self) -> OfKind:
        """nvfp4's second scale, a 0-d float32 array. None for other formats."""
        return self._arrays.get("tensor_scale")

    @property
    def order(self) -> OfKind:
        """None, unless this came from a checkpoint that stores its columns in another order. Then
        column j of the codes, and of the scales' blocks, is column order[j] of the values."""
        return self._arrays.get("order")

    @property
    def device(self) -> Any:
        """dpnp's object for the device and queue that work on it; every `device=` takes it."""
        return dpnp.empty(0, dtype="u1", sycl_queue=self._queue).device

    @uncompiled
    def codes(self) -> OfKind:
        """A new array with the code of each element, in the element's type."""
        element = self._layout.format.element
        if element is None:
            raise LowpValueError(
                f"{self.format} is a ggml format, whose codes have no type of their own; use .data "
                "for its bytes or lp.dequantize for its values"
            )
        return Call(None, {"q": bundled(self)}).run(_plan_codes, self.shape, element)["out"]

    @uncompiled
    def __getitem__(self, key: int | slice) -> Quantized:
        """Part of the first axis, such as one expert or some rows. It is a view, but that codes are
        copied where the part starts or ends inside a byte."""
        start, stop, keeps_axis = slicing.bounds(key, self._layout)
        whole = {name: storage_of(array, name) for name, array in self._arrays.items()}
        layout, views = slicing.part_of(self._layout, whole, start, stop, keeps_axis)
        adapter = adapter_of(self.data)
        arrays = {name: adapter.make(view) for name, view in views.items()}
        shared = slicing.shared_fields(self._layout, whole, start, stop) | self._shared
        if "data" not in arrays:
            shared.add("data")
            call, first = Call(None, {"q": bundled(self)}), start * math.prod(self.shape[1:])
            arrays = {"data": call.run(_plan_repacked, layout, first)["out"], **arrays}
        return assemble(layout, arrays, self._queue, shared)

    @uncompiled
    def to(self, device: DeviceLike) -> Quantized:
        """The same tensor in the memory of `device`. NumPy's arrays become lp.Arrays, as do
        PyTorch's if torch cannot reach that memory."""
        return _on_device(self._layout, self._arrays, device, adapter_of(self.data))

    @classmethod
    @uncompiled
    def from_codes(
        cls,
        codes: OfKind,
        format: str,
        scale: Any,
        *,
        zero_point: Any = None,
        axis: int | None = None,
        block_size: BlockSize | None = None,
        tensor_scale: Any = None,
        scale_dtype: DTypeLike = "float32",
        device: DeviceLike = None,
    ) -> Quantized:
        """A copy of weights that were quantized elsewhere, given one code for each element.

        Codes and scales of a narrow float type may also be their bit patterns, as uint8. The scales
        are shaped as lp.quantize would shape them, and those of a scaled format are rounded to
        `scale_dtype`. nvfp4's `tensor_scale` defaults to 1.
        """
        fmt, axis, block_size = with_blocks(format, axis, block_size)
        if fmt.element is None:
            raise LowpValueError(f"format: {fmt.name} is a ggml format; use Quantized.from_bytes")
        scales = given.scale_arguments(fmt, scale, zero_point, tensor_scale)
        call = Call(device, {"codes": codes, **scales}, as_data=True)
        layout = fmt.layout(call.storage("codes").shape, axis, block_size)
        layout = layout.with_scale_dtype(scale_dtype)
        given.codes(call, fmt, fmt.element)
        given.scales(call, scales, layout)
        return assembled(layout, call.run(_plan_from_codes, layout, fmt.element), call)

    @classmethod
    @uncompiled
    def from_packed(
        cls,
        data: Any,
        format: str,
        shape: Any,
        scale: Any,
        *,
        zero_point: Any = None,
        axis: int | None = None,
        block_size: BlockSize | None = None,
        tensor_scale: Any = None,
        device: DeviceLike = None,
    ) -> Quantized:
        """The inverse of `.data`: packed codes, as `bytes` or a uint8 array, with their scales.

        Dense data is not copied, and the scales are. They are given as to `from_codes`, and keep
        their type if it is float16 or bfloat16. For a ggml format, `scale` is None.
        """
        fmt, axis, block_size = with_blocks(format, axis, block_size)
        layout = fmt.layout(rules.checked_shape(shape), axis, block_size)
        if fmt.element is None:
            if any(x is not None for x in (scale, zero_point, tensor_scale)):
                raise LowpValueError(f"{fmt.name} keeps its scales in data; pass scale=None alone")
            return cls.from_bytes(data, format, shape, device=device)
        scales = given.scale_arguments(fmt, scale, zero_point, tensor_scale)
        call = Call(device, {"data": given.as_array(data), **scales}, as_data=True)
        layout = layout.keeping(call.storage("scale").dtype)
        storages = {"data": given.packed(call, layout)}
        given.scales(call, scales, layout)
        for name in scales:
            copy = OnDevice(call.operand(name), call.context.queue).dense()
            storages[name] = OnHost(copy.to_numpy(), copy.dtype) if call.adapter.on_host else copy
        if call.adapter.has_stream:
            call.context.wait()
        arrays = {name: call.adapter.make(storage) for name, storage in storages.items()}
        return assemble(layout, arrays, call.context.queue)

    @classmethod
    @uncompiled
    def from_bytes(
        cls, data: Any, format: str, shape: Any, *, device: DeviceLike = None
    ) -> Quantized:
        """The blocks of a ggml format, from `bytes` or a uint8 array. Dense data is not copied."""
        fmt = lookup(format)
        if fmt.element is not None:
            raise LowpValueError(
                f"format: from_bytes takes ggml formats; for {fmt.name} use Quantized.from_codes "
                "or Quantized.from_packed"
            )
        layout = fmt.layout(rules.checked_shape(shape))
        call = Call(device, {"data": given.as_array(data)}, as_data=True)
        storage = given.sized_data(call, layout)
        # The gguf package gives a tensor's data in NumPy's order, but its shape in ggml's.
        backwards = layout._replace(shape=layout.shape[::-1])
        is_backwards = storage.shape == backwards.data_shape and not backwards.crosses_rows
        if is_backwards and storage.shape != layout.data_shape:
            raise LowpValueError(
                f"data of shape {storage.shape} holds {fmt.name} of shape {backwards.shape}, not "
                f"{layout.shape}; reverse a shape that is in ggml's order, or pass the data flat"
            )
        dense = call.adapter.make(reshaped(storage, layout.data_shape))
        return assemble(layout, {"data": dense}, call.context.queue)

    def _require_writable(self, name: str, given: Mapping[str, Any]) -> None:
        """For a call that computes each array but those `given`, which have valid shapes."""
        if "data" in self._shared:
            raise LowpValueError(
                f"{name} is a slice that starts or ends inside a byte, so its codes are a copy; "
                "write to the whole tensor"
            )
        for field in sorted(self._shared):
            old, new = self._arrays[field], given.get(field)
            if new is not old and (new is None or not _rounds_to(new, old)):
                raise LowpValueError(
                    f"{name} is a slice that shares its {field} with other rows, which a new one "
                    "would change; write to the whole tensor, or give each row its own scales"
                )

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NoReturn:
        raise LowpTypeError(
            f"a Quantized holds {self.format} codes; lp.dequantize gives its values, and .data its "
            "bytes"
        )

    def __repr__(self) -> str:
        where = capabilities(self._queue).filter_string
        return f"Quantized({self._layout}, nbytes={self.nbytes}, device={where!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        arrays = {}
        for name, array in self._arrays.items():
            storage = storage_of(array, name)
            arrays[name] = storage.to_numpy().view(storage.dtype.bits), storage.dtype.name
        layout = self.format, self.shape, self.axis, self.block_size
        kind = adapter_of(self.data).name
        return _unpickle, (*layout, arrays, kind, capabilities(self._queue).filter_string)


class _Stranded(process.Stranded, Quantized):
    pass


def assemble(
    layout: Layout, arrays: dict[str, OfKind], queue: Any, shared: Set[str] = frozenset()
) -> Quantized:
    q = object.__new__(Quantized)
    q._layout, q._arrays, q._queue, q._shared = layout, arrays, queue, shared
    return q


def _rounds_to(new: Any, old: OfKind) -> bool:
    given, stored = (storage_of(x, "scale").to_numpy().ravel() for x in (new, old))
    return bool((given.astype(stored.dtype) == stored).all())


def assembled(layout: Layout, results: dict[str, OfKind], call: Call) -> Quantized:
    """From the results of a call whose planner used `plan_arrays`."""
    arrays = {name.removeprefix("out."): array for name, array in results.items()}
    return assemble(layout, arrays, call.context.queue)


def unwrapped(x: Any) -> Any:
    """The Quantized that a weight of lowp_sycl.nn holds, and anything else as it is."""
    unwrap = getattr(type(x), "_as_quantized", None)
    return x if unwrap is None else unwrap(x)


def bundled(x: Any) -> Any:
    """`x` as an argument of a Call."""
    return Bundle(x._arrays, x._queue) if isinstance(x, Quantized) else x


def plan_arrays(plan: Plan, layout: Layout, zero_point: bool) -> Operands:
    """The arrays of a Quantized result. Those that the call has as inputs are copied from there."""
    wanted, out = layout.format.arrays(layout, zero_point), plan.fields("out")
    if out and out.keys() != wanted.keys():
        raise LowpValueError(
            f"out has {'no' if zero_point else 'a'} zero_point, unlike the result; pass the "
            "`symmetric` and `zero_point` that it was made with"
        )
    arrays = {}
    for field, (shape, dtype) in wanted.items():
        arrays[field] = plan.output(f"out.{field}", shape, dtype, in_place=[field])
        if supplied := plan.optional(field):
            staging.copy(plan, arrays[field], supplied)
    return arrays


def _plan_codes(plan: Plan, shape: Shape, element: DType) -> None:
    packing.unpack(plan, plan.output("out", shape, element), plan.input("q.data"), element.width)


def _plan_repacked(plan: Plan, layout: Layout, first: int) -> None:
    width = layout.format.data_bits(1)
    codes = packing.unpacked(plan, plan.input("q.data"), width, first, layout.size)
    out = plan.output("out", layout.data_shape, UINT8)
    packing.pack(plan, out, codes.view((layout.size,)), width)


def _plan_from_codes(plan: Plan, layout: Layout, element: DType) -> None:
    arrays = plan_arrays(plan, layout, plan.optional("zero_point") is not None)
    packing.pack(plan, arrays["data"], plan.input("codes"), element.width)


def _on_device(
    layout: Layout, arrays: dict[str, OfKind], device: DeviceLike, adapter: Adapter
) -> Quantized:
    """The arrays become what the adapter's kind is on a device."""
    refuse_if_recording("moving a Quantized", "move it before the block")
    context, make = context_for(device), adapter.for_devices().make
    there = {name: make(moved(storage_of(x, name), context)) for name, x in arrays.items()}
    return assemble(layout, there, context.queue)


def _unpickle(
    format: str,
    shape: Shape,
    axis: int | None,
    block_size: BlockSize | None,
    bits: dict[str, tuple[Any, str]],
    kind: str,
    where: str,
) -> Quantized:
    """Stored pickles name this function. A tensor goes to the default device if its own is gone."""
    if process.forked:
        return _Stranded()
    layout = Layout(lookup(format), shape, axis, block_size, is_reordered="order" in bits)
    if "scale" in bits:
        layout = layout.keeping(resolve(bits["scale"][1]))
    arrays = {name: codes.view(resolve(dtype).numpy) for name, (codes, dtype) in bits.items()}
    device = if_present(where)
    if ADAPTERS[kind].on_host:
        made = {name: ADAPTERS[kind].make(storage_of(x, name)) for name, x in arrays.items()}
        return assemble(layout, made, queue_for(device))
    return _on_device(layout, arrays, device, ADAPTERS[kind])
