"""QuantizedWeight: a tensor of floats to torch, which holds only codes and scales.

It acts as a float tensor would, or raises:

- An op that only reads gets its decoded values. Products and look-ups run on our kernels instead.
- The view ops of _VIEWS give another QuantizedWeight on the same Memory, and copies get their own.
- A method that writes, such as `add_`, first turns the weight into a plain tensor of floats. The
  Python object stays the same, so modules, ties and optimizers keep it. Views that were taken
  earlier find the floats through their Memory.
- Any other op that could alias or change it is an error.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from lowp_sycl import _torch
from lowp_sycl.errors import LowpBufferError, LowpTypeError, LowpValueError, warn
from lowp_sycl.nn.codes import FLOATS, PRODUCTS, Codes
from lowp_sycl.nn.memory import Memory, Part, Window, viewed
from lowp_sycl.nn.packed import packed, parsed
from lowp_sycl.quant.quantized import Quantized

aten = torch.ops.aten
_VIEWS = {
    *(aten.alias, aten.detach, aten.view, aten._unsafe_view, aten._reshape_alias, aten.expand),
    *(aten.t, aten.transpose, aten.permute, aten.squeeze, aten.unsqueeze),
    *(aten.select, aten.slice, aten.diagonal, aten.unfold, aten.as_strided, aten.unbind),
    *(aten.split, aten.split_with_sizes, aten.unsafe_split, aten.unsafe_split_with_sizes),
}
_IN_FLOATS = "put it in floats first, with `weight.data = weight.dequantize()`"


def _of_quantized(name: str) -> property:
    return property(lambda self: getattr(self.quantized(), name), doc=f"As `Quantized.{name}`.")


class QuantizedWeight(Tensor):
    """A matrix or a stack of them, or a view of one. Its dtype is that of the weight that it stands
    for. The constructor makes a parameter of a tensor, as torch.nn.Parameter's does."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    _memory: Memory
    _window: Window
    #: The codes that hold its elements. A view such as a column has more there than it shows.
    _part: Part
    #: Its own codes, unless it is such a view.
    _codes: Codes | None
    #: The parameter that it is a view of, which turns into floats along with it.
    _parameter: Tensor | None = None
    _is_parameter = False

    def __new__(cls, data: Tensor, requires_grad: bool = False) -> Any:
        return torch.nn.Parameter(data, requires_grad)

    @classmethod
    def of(cls, q: Quantized, dtype: torch.dtype, is_transposed: bool = False) -> QuantizedWeight:
        """A view of `q`."""
        weight = of_codes(Codes(*packed(q), is_transposed), dtype)
        weight._memory.shares_scales = bool(q._shared)
        return weight

    @property
    def _is_param(self) -> bool:
        """torch.nn.Parameter sets this on a view of its argument."""
        return self._is_parameter

    @_is_param.setter
    def _is_param(self, value: bool) -> None:
        is_own_copy = self._parameter is None and codes_of(self) and self._part.codes.has_values
        self._is_parameter, self._parameter = value, None
        if self.requires_grad and is_own_copy:
            self.requires_grad_(False).requires_grad_()

    def _view(self, window: Window) -> Any:
        own, part = self._window, self._part
        if window is not own:
            # as_strided can reach outside the view that it starts from.
            is_inside = own.offset <= window.offset and window.end <= own.end
            part = (part if is_inside else Part(self._memory.codes, 0)).narrowed(window)
        view = _wrapper(self._memory, part, window)
        view._parameter = self if self._is_param else self._parameter
        return view

    def _values(self) -> Tensor:
        """With its own strides. Nothing may write to the result."""
        if self._memory.successor is not None:
            return _plain(self._window.on(self._memory.successor))
        return self._window.on(self._part.codes.decoded(self._memory.dtype), self._part.start)

    def dequantize(self) -> Tensor:
        """Its values, as a new plain tensor."""
        if (codes := codes_of(self)) is not None:
            return codes.decoded(self.dtype)
        return self._values().clone(memory_format=torch.contiguous_format)

    def quantized(self) -> Quantized:
        """A view of its memory: the same object, for as long as that stays where it is."""
        if (codes := codes_of(self)) is None:
            raise LowpTypeError(
                "this view of a quantized weight has no codes of its own; use its .dequantize()"
            )
        return codes.quantized()

    def _as_quantized(self) -> Any:
        """What lp's functions take it for."""
        if self.is_transposed:
            raise LowpTypeError("this quantized weight is (..., inputs, outputs); pass its .mT")
        return self if codes_of(self) is None else self.quantized()

    @property
    def is_transposed(self) -> bool:
        """Whether its last two axes are those of `quantized()` the other way round."""
        return (codes := codes_of(self)) is not None and codes.is_transposed

    @property
    def format(self) -> str:
        return self._part.codes.layout.format.name

    axis, block_size = _of_quantized("axis"), _of_quantized("block_size")
    scale, zero_point = _of_quantized("scale"), _of_quantized("zero_point")
    tensor_scale, codes = _of_quantized("tensor_scale"), _of_quantized("codes")

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in self._part.codes.bits)

    def element_size(self) -> float:
        """The mean, so that tools which add up a model's memory get the true figure."""
        return self.nbytes / max(int(self.numel()), 1)

    def data_ptr(self) -> int:
        """That of the codes. accelerate and others tell tied weights by it."""
        return int(self._part.codes.bits[0].data_ptr())

    def _use_count(self) -> int:
        """`Module.to` swaps it for its copy only if this is 1. A view or a graph that still holds
        it then keeps the old codes, as one of a float tensor keeps the old values."""
        return 1

    def detach(self) -> Any:
        return self._view(self._window)

    def share_memory_(self) -> QuantizedWeight:
        for x in self._memory.codes.bits:
            x.share_memory_()
        return self

    def is_shared(self) -> bool:
        return all(x.is_shared() for x in self._part.codes.bits)

    def tolist(self) -> Any:
        return self._values().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        """A read-only copy, since a write to it could not reach the weight."""
        array = self.dequantize().numpy(force=force)
        array.flags.writeable = False
        return array

    def __dlpack__(self, **_: Any) -> Any:
        raise LowpBufferError("a quantized weight has no floats to share; pass its .dequantize()")

    def _succeed(self, successor: Callable[[Memory], Tensor]) -> None:
        """It and its parameter move to the successor of their memory, which is made if need be."""
        memory = self._memory
        if memory.is_traced or _torch.transform():
            raise LowpValueError(f"a traced graph would miss this change of a weight; {_IN_FLOATS}")
        if any(isinstance(w, QuantizedWeight) and w.requires_grad for w in (self, self._parameter)):
            raise LowpValueError(f"a view of a quantized weight cannot be trained; {_IN_FLOATS}")
        with torch.inference_mode(False), torch.no_grad():
            if memory.successor is None:
                memory.successor = successor(memory)
            for w in self._parameter, self:
                if isinstance(w, QuantizedWeight) and w._memory is memory:
                    _replace(w, w._window.on(memory.successor).detach())

    def _to_floats(self, cause: str) -> None:
        def floats(memory: Memory) -> Tensor:
            _announce(self, cause)
            return memory.codes.decoded(memory.dtype)

        while isinstance(self, QuantizedWeight):
            self._succeed(floats)

    def _hold(self, codes: Codes | None) -> bool:
        """Take a copy of these codes, if they can replace all of its memory. Tells whether."""
        own, whole = codes_of(self), self._memory.codes
        if codes is None or own is None or self._part.codes is not whole:
            return False
        if (codes.shape, codes.is_transposed) != (own.shape, own.is_transposed):
            return False
        # The second test finds a view that was pickled along with its base.
        is_slice = self._memory.shares_scales or (
            own.bits[0].nbytes < own.bits[0].untyped_storage().nbytes()
        )
        if codes.description == own.description and not is_slice:
            for target, source in zip(own.bits, codes.bits, strict=True):
                target.copy_(source)
            torch.autograd.graph.increment_version(self)
        else:
            new = codes if own is whole else codes.transposed()
            self._succeed(lambda memory: of_codes(new.copied(self.device), memory.dtype))
        return True

    def _has(self, values: Any) -> bool:
        """Whether copying these into it would change nothing."""
        if values is self or self.is_meta:
            return True
        is_alike = isinstance(values, Tensor) and values.shape == self.shape
        return is_alike and torch.equal(_plain(values).to(self.device, self.dtype), self._values())

    def copy_(self, other: Any, non_blocking: bool = False) -> Any:
        """It stays quantized if `other` is, in that one's format, or has the same values."""
        is_data = not (getattr(other, "requires_grad", False) and torch.is_grad_enabled())
        if is_data and ((other is not self and self._hold(codes_of(other))) or self._has(other)):
            return self
        return _writer("copy_")(self, other, non_blocking)

    @property
    def data(self) -> Any:
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        if isinstance(values, QuantizedWeight) and codes_of(values) is None:
            values._to_floats("a view of it became a tensor's .data")
        elif not isinstance(values, QuantizedWeight):
            _announce(self, "floats became its .data")
        _replace(self, values.detach())

    @property
    def requires_grad(self) -> bool:
        return bool(super().requires_grad)

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        self.requires_grad_(wanted)

    def requires_grad_(self, requires_grad: bool = True) -> Any:
        """A parameter turns into floats now, before an optimizer or a hook gets hold of it."""
        if not (requires_grad and self._is_param) or self.requires_grad:
            return super().requires_grad_(requires_grad)
        self._to_floats("it is to be trained")
        return self.requires_grad_()

    def __repr__(self) -> str:
        if (codes := codes_of(self)) is None:
            return repr(self._values())
        turned = ", transposed" * codes.is_transposed
        return f"QuantizedWeight({codes.layout}, dtype={self.dtype}{turned})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        if (codes := codes_of(self)) is None:
            return self.__deepcopy__({}).__reduce_ex__(protocol)
        state = codes.description, codes.bits, self.dtype, codes.is_transposed
        return _restored, (*state, self._is_param)

    def __copy__(self) -> Any:
        return _like(self, self.detach())

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return _like(self, self.detach().clone())

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Any, ...]]:
        if self._memory.successor is not None:
            raise LowpValueError("this view is of a weight that has changed since; take it again")
        codes, start = self._part
        facts = codes.description, codes.is_transposed, self._memory.dtype
        return [*_attributes(codes.description)], (
            *facts,
            self.storage_offset() - start,
            self.dtype,
        )

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], rest: Any, shape: Any, strides: Any) -> Any:
        description, is_transposed, dtype, *place = rest
        codes = Codes(description, [inner[k] for k in _attributes(description)], is_transposed)
        memory = Memory(codes, dtype, is_traced=True)
        return _wrapper(memory, Part(codes, 0), Window(tuple(shape), strides, *place))

    def _stable_hash_for_caching(self) -> str:
        """For the cache of torch.compile."""
        return repr((self.__tensor_flatten__(), self._window, self.device))

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
        # A view is an inference tensor only if its base is. Autograd has seen the op already.
        is_plain_view = (
            op.is_view and torch.is_inference_mode_enabled() and not args[0].is_inference()
        )
        if not (is_plain_view or torch.is_grad_enabled()):
            return _result(op, args, kwargs or {})
        with (
            torch.inference_mode(False) if is_plain_view else contextlib.nullcontext(),
            torch.no_grad(),
        ):
            return _result(op, args, kwargs or {})


def _writer(name: str) -> Callable[..., Any]:
    """Tensor's in-place method of that name, for a QuantizedWeight."""
    power = {"mul_": 1, "__imul__": 1, "div_": -1, "__itruediv__": -1}.get(name, 0)

    @functools.wraps(getattr(Tensor, name))
    def write(self: QuantizedWeight, *args: Any, **kwargs: Any) -> Any:
        if self.is_meta:
            return self
        # RWKV scales its weights by powers of two, which codes can often hold.
        codes, factor = codes_of(self), args[0] if len(args) == 1 and not kwargs else 0
        is_scaling = power and isinstance(factor, int | float) and factor
        if is_scaling and (factor == 1 or (codes and self._hold(codes.times(factor**power)))):
            return self
        self._to_floats("it was changed in place, as when an adapter is merged")
        return getattr(self, name)(*args, **kwargs)

    return write


_OPERATORS = "iadd", "isub", "imul", "itruediv", "ifloordiv", "imod", "ipow", "setitem"
for _name in dir(Tensor):
    is_in_place = _name.endswith("_") and not _name.startswith("_") and _name != "detach_"
    if (is_in_place or _name.strip("_") in _OPERATORS) and _name not in vars(QuantizedWeight):
        setattr(QuantizedWeight, _name, _writer(_name))


@functools.lru_cache(maxsize=1024)
def _attributes(description: str) -> list[str]:
    """torch's tracers find the bits under these names."""
    return [f"{field}_bits" for field in parsed(description)[1]]


def _wrapper(memory: Memory, part: Part, window: Window) -> Any:
    (shape, strides, offset, dtype), device = window, part.codes.bits[0].device
    w = Tensor._make_wrapper_subclass(
        QuantizedWeight, shape, strides, offset, dtype=dtype, device=device
    )
    w._memory, w._window, w._part = memory, window, part
    w._codes = part.codes_of(window, memory.dtype)
    vars(w).update(zip(_attributes(part.codes.description), part.codes.bits, strict=True))
    return w


def of_codes(codes: Codes, dtype: torch.dtype) -> QuantizedWeight:
    w: QuantizedWeight = _wrapper(
        Memory(codes, dtype), Part(codes, 0), Window.dense(codes.shape, dtype)
    )
    return w


def codes_of(x: Any) -> Codes | None:
    """The codes that hold just the values of `x`, if it has such."""
    return x._codes if isinstance(x, QuantizedWeight) and x._memory.successor is None else None


def direct_codes(x: Any) -> Codes | None:
    """Those that a layer may hand straight to a kernel. Any other weight goes torch's way."""
    if (codes := codes_of(x)) is None or codes.is_transposed or x.requires_grad:
        return None
    if torch.jit.is_tracing():
        x._memory.is_traced = True
    return None if _torch.has_tangent(x) else codes


def frozen(weight: Tensor) -> Any:
    return torch.nn.Parameter(weight, requires_grad=False)


def _restored(
    description: str, bits: list[Tensor], dtype: Any, is_transposed: bool, is_parameter: bool
) -> Any:
    """Stored pickles name this function."""
    weight = of_codes(Codes(description, bits, is_transposed), dtype)
    return frozen(weight) if is_parameter else weight


def _plain(x: Tensor) -> Tensor:
    return x._values() if isinstance(x, QuantizedWeight) else x


def _announce(w: QuantizedWeight, cause: str) -> None:
    warn(
        f"a weight in {w.format} now holds floats, since {cause}; nn.quantize_model quantizes "
        "such weights again"
    )


def _like(w: Tensor, values: Tensor) -> Tensor:
    """A parameter if `w` is one, which requires a gradient if `w` does."""
    if isinstance(w, torch.nn.Parameter):
        return torch.nn.Parameter(values, w.requires_grad)
    return values.requires_grad_(w.requires_grad)


def _replace(w: QuantizedWeight, new: Tensor) -> None:
    """Make the object `w` be `new`. torch.utils.swap_tensors would refuse while it has views."""
    new = _like(w, new)
    # A backward pass that needs the old values then fails, as it would for a float tensor.
    torch.autograd.graph.increment_version(w)
    torch._C._swap_tensor_impl(w, new)
    w.__class__, new.__class__ = type(new), type(w)
    w.__dict__, new.__dict__ = vars(new), vars(w)


def _viewed(op: Any, w: QuantizedWeight, *args: Any) -> Any:
    codes = w._memory.codes
    # While torch.compile traces, sizes may be symbols, which no cache takes.
    find = viewed if codes.has_values and not torch.compiler.is_compiling() else viewed.__wrapped__
    found = find(w._window, codes.shape, op, *(tuple(x) if type(x) is list else x for x in args))
    return w._view(found) if isinstance(found, Window) else [w._view(x) for x in found]


def _copied(w: Any, *, dtype: Any = None, device: Any = None, **options: Any) -> Any:
    if (codes := codes_of(w)) is None or dtype not in (None, *FLOATS):
        return None
    codes, dtype = codes.copied(device), dtype or w.dtype
    if w.is_contiguous() or options.get("memory_format") == torch.contiguous_format:
        return of_codes(codes, dtype)
    turned = of_codes(codes.transposed(), dtype)
    return turned._view(turned._window.transposed())


def _gathered(w: Any, keys: list[Any]) -> Any:
    """The experts that a tensor of indices names."""
    codes, key = codes_of(w), keys[0]
    if not (codes and codes.is_stack and len(keys) == 1 and key.ndim <= 1):
        return None
    is_integer = key.dtype in (torch.int32, torch.int64)
    return of_codes(codes.experts(key), w.dtype) if is_integer else None


#: The ops whose result is a new quantized weight. Each gives None for a case that it leaves to the
#: decoded values.
_COPIES: dict[Any, Callable[..., Any]] = {
    aten.clone.default: _copied,
    aten._to_copy.default: _copied,
    aten.index.Tensor: _gathered,
}


def _result(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if op in PRODUCTS:
        dtype = next(x.dtype for x in args if isinstance(x, QuantizedWeight))
        operands = [codes_of(x) or _plain(x) for x in args]
        has_codes = any(isinstance(x, Codes) for x in operands)
        if has_codes and (result := PRODUCTS[op](dtype, *operands, **kwargs)) is not None:
            return result
    elif op.overloadpacket in _VIEWS:
        return _viewed(op, *args)
    elif op in _COPIES and (result := _COPIES[op](*args, **kwargs)) is not None:
        return result
    # DistributedDataParallel hands every weight its own values.
    elif (
        op is aten.copy_.default and isinstance(args[0], QuantizedWeight) and args[0]._has(args[1])
    ):
        return args[0]
    # In inference mode, ops such as linear and matmul arrive whole.
    if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
        return result
    for place, argument in enumerate(op._schema.arguments):
        given = args[place] if place < len(args) else kwargs.get(argument.name)
        may_alias = argument.alias_info or torch.Tag.inplace_view in op.tags
        if may_alias and any(isinstance(x, QuantizedWeight) for x in tree_leaves(given)):
            raise LowpValueError(f"{op} would share or change a quantized weight; {_IN_FLOATS}")
    args, kwargs = tree_map_only(QuantizedWeight, _plain, (args, kwargs))
    return op(*args, **kwargs)


def _may_share_memory(target: Tensor, source: Tensor) -> Any:
    """torch asks this for `target.data = source`. Its own answer would leave a plain tensor with no
    memory, and the next op on that would crash the process."""
    if isinstance(source, QuantizedWeight) and not isinstance(target, QuantizedWeight):
        raise LowpTypeError("a plain tensor's .data cannot be quantized; assign its .dequantize()")
    return aten._has_compatible_shallow_copy_type.default.decompose(target, source)


# Only tensor subclasses have this dispatch key, and it comes before torch's own answer.
_library = torch.library.Library("aten", "IMPL")
_library.impl("_has_compatible_shallow_copy_type", _may_share_memory, "PythonTLSSnapshot")
