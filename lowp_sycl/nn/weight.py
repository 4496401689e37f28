"""QuantizedWeight: a tensor of floats to torch, which holds only codes and scales.

Products and look-ups with it run on our kernels. Any other op gets its decoded values, so a model's
own code works whatever it reads from a weight. Of the ops that change one, only those work that
copy into it, add to it or scale it.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from lowp_sycl.errors import LowpError, LowpTypeError, LowpValueError
from lowp_sycl.nn import operators
from lowp_sycl.nn.packed import SHARED, packed, parsed, unpacked, with_shape
from lowp_sycl.quant.api import quantize
from lowp_sycl.quant.quantized import Quantized

aten = torch.ops.aten
FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
_FROZEN = (
    "a quantized weight cannot be changed in place; assign the layer another weight, such as one "
    "made from its .dequantize()"
)


def computed_in(dtype: torch.dtype) -> torch.dtype:
    """No kernel works in float64, so a model in that type gets float32's precision here."""
    return torch.float32 if dtype == torch.float64 else dtype


def _of_quantized(name: str) -> property:
    return property(lambda self: getattr(self.quantized(), name), doc=f"As `Quantized.{name}`.")


class QuantizedWeight(Tensor):
    """A matrix or a stack of them. Its dtype is that of the weight that it stands for."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(
        cls: Any, description: str, bits: Sequence[Tensor], dtype: Any, is_transposed: bool = False
    ) -> Any:
        *stack, rows, columns = parsed(description)[0].shape
        shape = (*stack, columns, rows) if is_transposed else (*stack, rows, columns)
        return Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=bits[0].device)

    def __init__(
        self, description: str, bits: Sequence[Tensor], dtype: Any, is_transposed: bool = False
    ) -> None:
        """`description` and `bits` are as in packed.py."""
        self.description = description
        #: Whether its last two axes are those of the Quantized the other way round.
        self.is_transposed = is_transposed
        self.fields = [f"{field}_bits" for field in parsed(description)[1]]
        for field, tensor in zip(self.fields, bits, strict=True):
            setattr(self, field, tensor)
        self._cached: tuple[list[int], Quantized] | None = None

    @classmethod
    def of(cls, q: Quantized, dtype: torch.dtype, is_transposed: bool = False) -> QuantizedWeight:
        return cls(*packed(q), dtype, is_transposed)

    def bits(self) -> list[Tensor]:
        return [getattr(self, field) for field in self.fields]

    def quantized(self) -> Quantized:
        """A view of its memory: the same object, for as long as that stays where it is."""
        addresses = [x.data_ptr() for x in self.bits()]
        if self._cached is None or self._cached[0] != addresses:
            self._cached = addresses, unpacked(self.description, self.bits())
        return self._cached[1]

    def _as_quantized(self) -> Quantized:
        """What lp's functions take it for."""
        if self.is_transposed:
            raise LowpTypeError("this quantized weight is (..., inputs, outputs); pass its .mT")
        return self.quantized()

    @property
    def format(self) -> str:
        return parsed(self.description)[0].format.name

    axis, block_size = _of_quantized("axis"), _of_quantized("block_size")
    scale, zero_point = _of_quantized("scale"), _of_quantized("zero_point")
    tensor_scale, codes = _of_quantized("tensor_scale"), _of_quantized("codes")

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in self.bits())

    def element_size(self) -> float:
        """The mean, so that tools which add up a model's memory get the true figure."""
        return self.nbytes / max(int(self.numel()), 1)

    def dequantize(self) -> Tensor:
        """Its values, as a plain tensor."""
        values = operators.decoded(self.description, self.bits(), computed_in(self.dtype))
        return (values.mT.contiguous() if self.is_transposed else values).to(self.dtype)

    def mapped(
        self, function: Callable[[Tensor], Tensor], dtype: Any = None, transposes: bool = False
    ) -> QuantizedWeight:
        bits = [function(x) for x in self.bits()]
        is_transposed = self.is_transposed != transposes
        return QuantizedWeight(self.description, bits, dtype or self.dtype, is_transposed)

    def detach(self) -> QuantizedWeight:
        """Unlike torch's own view, the result does not refer to this object, which `Module.to`
        could then not replace."""
        return self.mapped(_same)

    @property
    def data(self) -> QuantizedWeight:
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        """torch's own would leave the codes as they were."""
        if values.shape != self.shape:
            raise LowpValueError(_FROZEN)
        _copy(self, values.detach())

    def share_memory_(self) -> QuantizedWeight:
        for x in self.bits():
            x.share_memory_()
        return self

    def is_shared(self) -> bool:
        return all(x.is_shared() for x in self.bits())

    def __getitem__(self, key: Any) -> Any:
        """A matrix's rows stay quantized, where a Quantized can be sliced so."""
        is_eager = not torch.compiler.is_compiling() and not self.is_meta
        if is_eager and isinstance(key, slice) and not self.is_transposed:
            with contextlib.suppress(LowpError):
                return QuantizedWeight.of(self.quantized()[key], self.dtype)
        return super().__getitem__(key)

    def __setitem__(self, key: Any, value: Any) -> None:
        raise LowpValueError(_FROZEN)

    def __repr__(self) -> str:
        turned = ", transposed" * self.is_transposed
        return f"QuantizedWeight({parsed(self.description)[0]}, dtype={self.dtype}{turned})"

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        state = self.description, self.bits(), self.dtype, self.is_transposed
        return _restored, (*state, isinstance(self, torch.nn.Parameter))

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        copy = self.mapped(Tensor.clone)
        return frozen(copy) if isinstance(self, torch.nn.Parameter) else copy

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Any, ...]]:
        return self.fields, (self.description, self.dtype, self.is_transposed)

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], rest: Any, *_: Any) -> QuantizedWeight:
        bits = [inner[f"{field}_bits"] for field in parsed(rest[0])[1]]
        return QuantizedWeight(rest[0], bits, *rest[1:])

    def _stable_hash_for_caching(self) -> str:
        """For the cache of torch.compile."""
        return repr(self) + str(self.device)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
        # A view is an inference tensor only if its base is. Autograd has seen the op already.
        is_plain_view = (
            op.is_view and torch.is_inference_mode_enabled() and not args[0].is_inference()
        )
        with (
            torch.inference_mode(False) if is_plain_view else contextlib.nullcontext(),
            torch.no_grad(),
        ):
            return cls._result(op, args, kwargs or {})

    @classmethod
    def _result(cls, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        # In inference mode, ops such as linear and matmul arrive whole.
        for way in _OPS.get(op), op.decompose:
            if way and (result := way(*args, **kwargs)) is not NotImplemented:
                return result
        for place, argument in enumerate(op._schema.arguments):
            given = args[place] if place < len(args) else kwargs.get(argument.name)
            is_written = argument.alias_info and argument.alias_info.is_write
            if is_written and any(isinstance(x, cls) for x in tree_leaves(given)):
                raise LowpValueError(_FROZEN)
        args, kwargs = tree_map_only(cls, cls.dequantize, (args, kwargs))
        return op(*args, **kwargs)


def frozen(weight: QuantizedWeight) -> Any:
    return torch.nn.Parameter(weight, requires_grad=False)


def _restored(
    description: str, bits: list[Tensor], dtype: Any, is_transposed: bool, is_parameter: bool
) -> Any:
    """Stored pickles name this function."""
    weight = QuantizedWeight(description, bits, dtype, is_transposed)
    return frozen(weight) if is_parameter else weight


def _same(x: Tensor) -> Tensor:
    return x


def _to_copy(w: QuantizedWeight, *, dtype: Any = None, device: Any = None, **_: Any) -> Any:
    if dtype not in (None, *FLOATS):
        return NotImplemented
    return w.mapped(lambda x: x.to(device or x.device), dtype)


def _permute(w: QuantizedWeight, axes: Sequence[int]) -> Any:
    is_swap = [axis % w.ndim for axis in axes] == [*range(w.ndim - 2), w.ndim - 1, w.ndim - 2]
    return w.mapped(_same, transposes=True) if is_swap else NotImplemented


def _transpose(w: QuantizedWeight, a: int = 0, b: int = 1) -> Any:
    axes = list(range(w.ndim))
    axes[a], axes[b] = axes[b], axes[a]
    return _permute(w, axes)


def _reshaped(w: QuantizedWeight, shape: Sequence[int], **_: Any) -> Any:
    return w.mapped(_same) if tuple(shape) == tuple(w.shape) else NotImplemented


def _is_plain_stack(w: Any) -> bool:
    """Whether it is a stack whose arrays have the experts on their first axis."""
    if not isinstance(w, QuantizedWeight) or w.ndim != 3:
        return False
    layout = parsed(w.description)[0]
    return len(layout.data_shape) == 3 and layout.axis in (None, 2) and bool(layout.block_size)


def _experts(w: QuantizedWeight, key: Any) -> Any:
    if not _is_plain_stack(w):
        return NotImplemented
    layout, fields = parsed(w.description)
    bits = [x if field in SHARED else x[key] for field, x in zip(fields, w.bits(), strict=True)]
    description = with_shape(w.description, (*map(int, bits[0].shape[:-2]), *layout.shape[1:]))
    return QuantizedWeight(description, bits, w.dtype, w.is_transposed)


def _select(w: QuantizedWeight, axis: int, index: int) -> Any:
    return _experts(w, index) if axis % w.ndim == 0 else NotImplemented


def _index(w: Any, keys: Sequence[Any]) -> Any:
    key = keys[0]
    if len(keys) > 1 or key.dtype not in (torch.int32, torch.int64) or key.ndim > 1:
        return NotImplemented
    return _experts(w, key)


def _embedding(w: Any, indices: Tensor, *_: Any) -> Any:
    if w.is_transposed:
        return NotImplemented
    return operators.get_rows(indices, w.description, w.bits(), computed_in(w.dtype)).to(w.dtype)


def _mm(a: Any, b: Any) -> Any:
    if isinstance(a, QuantizedWeight):
        return (
            NotImplemented
            if isinstance(b, QuantizedWeight)
            else _mm(b.mT, _transpose(a)).mT.contiguous()
        )
    x, weight = a.to(computed_in(a.dtype)), (b.description, b.bits())
    y = (
        operators.linear(x, *weight, None)
        if b.is_transposed
        else operators.linear_backward(x, *weight)
    )
    return y.to(a.dtype)


def _addmm(bias: Any, a: Any, b: Any, **factors: Any) -> Any:
    if factors or not isinstance(b, QuantizedWeight) or not b.is_transposed or bias.ndim != 1:
        return NotImplemented
    if isinstance(a, QuantizedWeight):
        return NotImplemented
    dtype = computed_in(a.dtype)
    return operators.linear(a.to(dtype), b.description, b.bits(), bias.to(dtype)).to(a.dtype)


def _by_expert(x: Tensor, w: QuantizedWeight, experts: Tensor) -> Tensor:
    y = operators.experts_linear(x.to(computed_in(x.dtype)), w.description, w.bits(), experts)
    return y.to(x.dtype)


def _bmm(a: Any, b: Any) -> Any:
    if _is_plain_stack(a) and not a.is_transposed and not isinstance(b, QuantizedWeight):
        return _bmm(b.mT, _transpose(a, 1, 2)).mT.contiguous()
    if isinstance(a, QuantizedWeight) or not (_is_plain_stack(b) and b.is_transposed):
        return NotImplemented
    experts = torch.arange(a.shape[0], device=a.device).repeat_interleave(a.shape[1])
    return _by_expert(a.flatten(0, 1), b, experts).view(*a.shape[:2], b.shape[2])


def _grouped_mm(x: Any, w: Any, offs: Any = None, *rest: Any, **others: Any) -> Any:
    """`offs` has the end of each expert's rows in `x`."""
    has_more = any(argument is not None for argument in (*rest, *others.values()))
    if has_more or offs is None or x.ndim != 2 or not (_is_plain_stack(w) and w.is_transposed):
        return NotImplemented
    rows = torch.arange(x.shape[0], dtype=offs.dtype, device=x.device)
    return _by_expert(x, w, torch.searchsorted(offs[:-1], rows, right=True))


def _copy(w: Any, source: Any, *_: Any) -> Any:
    """Other values are quantized to the weight's layout. Its own values leave it as it is, as when
    DistributedDataParallel hands them round."""
    if not isinstance(w, QuantizedWeight):
        return NotImplemented
    if source is w or w.is_meta:
        return w
    if (
        isinstance(source, QuantizedWeight)
        and source.__tensor_flatten__() == w.__tensor_flatten__()
    ):
        bits = source.bits()
    else:
        values = source.dequantize() if isinstance(source, QuantizedWeight) else source
        values = values.to(w.device).expand(w.shape)
        if torch.equal(values, w.dequantize()):
            return w
        layout, fields = parsed(w.description)
        layout.require_plain_order()
        q = quantize(
            (values.mT if w.is_transposed else values).float(),
            w.format,
            axis=layout.axis,
            block_size=layout.block_size,
            scale_dtype=layout.scale_dtype,
            symmetric="zero_point" not in fields,
        )
        bits = packed(q)[1]
    for own, new in zip(w.bits(), bits, strict=True):
        own.copy_(new)
    return w


def _multiply(w: Any, factor: Any) -> Any:
    """In place, as RWKV does to keep its activations in range."""
    if not isinstance(w, QuantizedWeight) or (isinstance(factor, Tensor) and factor.ndim):
        return NotImplemented
    q = w.quantized()
    scale = q.scale if q.tensor_scale is None else q.tensor_scale
    if scale is None or scale.dtype not in FLOATS:
        return _copy(w, w.dequantize() * factor)
    scale.mul_(factor)
    return w


def _add(w: Any, other: Any, alpha: float = 1) -> Any:
    """In place, as PEFT merges an adapter. The sum is quantized again."""
    if not isinstance(w, QuantizedWeight):
        return NotImplemented
    return _copy(w, torch.add(w.dequantize(), other, alpha=alpha))


#: Each gives NotImplemented for the cases that it leaves to the decoded values.
_OPS: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((aten.detach.default, aten.alias.default), lambda w: w.mapped(_same)),
    **dict.fromkeys((aten.t.default, aten.transpose.int), _transpose),
    **dict.fromkeys((aten.view.default, aten.expand.default), _reshaped),
    aten.clone.default: lambda w, **_: w.mapped(Tensor.clone),
    aten._to_copy.default: _to_copy,
    aten.permute.default: _permute,
    aten.select.int: _select,
    aten.index.Tensor: _index,
    aten.embedding.default: _embedding,
    aten.mm.default: _mm,
    aten.addmm.default: _addmm,
    aten.bmm.default: _bmm,
    aten._grouped_mm.default: _grouped_mm,
    aten.copy_.default: _copy,
    aten.add_.Tensor: _add,
    aten.sub_.Tensor: lambda w, other, alpha=1: _add(w, other, -alpha),
    aten.mul_.Tensor: _multiply,
    aten.div_.Tensor: lambda w, by: (
        _multiply(w, 1 / by) if isinstance(w, QuantizedWeight) else NotImplemented
    ),
}
