"""Array: a device array of any of our types, also those that dpnp cannot hold."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import numpy.typing as npt

import lowp_sycl
from lowp_sycl._torch import uncompiled

# Importing `tensors` adds its adapters, which an unpickled Array may be the first to need.
from lowp_sycl.array import by_dpnp, indexing, tensors, transfer  # noqa: F401
from lowp_sycl.array.casts import cast
from lowp_sycl.array.kinds import Adapter, DpnpAdapter, Glance, OfKind, device_glance
from lowp_sycl.array.operators import Operators
from lowp_sycl.array.storage import OnDevice, OnHost, moved
from lowp_sycl.dtypes.formats import DTypeLike, resolve
from lowp_sycl.errors import LowpBufferError, LowpTypeError, LowpValueError
from lowp_sycl.ops import rules
from lowp_sycl.ops.operand import refuse_if_recording
from lowp_sycl.runtime import interop, loans, process
from lowp_sycl.runtime.context import context_for
from lowp_sycl.runtime.devices import if_present
from lowp_sycl.runtime.interop import dpnp
from lowp_sycl.runtime.probe import probe


def _comparison(relation: str) -> Callable[[Array, Any], Any]:
    @uncompiled
    def method(self: Array, other: Any) -> Any:
        if other is None or isinstance(other, str):
            return NotImplemented
        return self._finished(array_of(by_dpnp.compare(relation, self._storage(), other)), other)

    return method


def _logic(operation: str) -> Callable[[Array, Any], Array]:
    @uncompiled
    def method(self: Array, other: Any) -> Array:
        return self._finished(array_of(by_dpnp.combine(operation, self._storage(), other)), other)

    return method


def _reduction(name: str, doc: str) -> Callable[..., Any]:
    def method(
        self: Array,
        axis: Any = None,
        *,
        keepdims: bool = False,
        dtype: DTypeLike = None,
        out: OfKind = None,
    ) -> Any:
        result = self._finished(array_of(by_dpnp.reduce(name, self._storage(), axis, keepdims)))
        if dtype is None and out is None:
            return result
        return cast(result, result.dtype if dtype is None else dtype, out=out)

    method.__name__, method.__qualname__, method.__doc__ = name, f"Array.{name}", doc
    return method


class Array(Operators):
    """A dpnp array of unsigned bit patterns, and the type that they are. Make one with lp.asarray.

    It has no __sycl_usm_array_interface__, and DLPack gets only types that dpnp holds, so that no
    library can take the bits for values.
    """

    def __init__(self, bits: Any, dtype: DTypeLike) -> None:
        self._type = resolve(dtype)
        if not isinstance(bits, dpnp.ndarray) or bits.dtype != self._type.bits:
            raise LowpTypeError(
                f"bits must be a dpnp array of {self._type.bits}; for values, use lp.asarray"
            )
        rules.check_rank(bits.ndim, "an Array")
        self._bits = bits

    @property
    def bits(self) -> Any:
        """The bit patterns, as a dpnp view of unsigned integers."""
        return self._bits

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._type.numpy

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._bits.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return int(self._bits.size)

    @property
    def nbytes(self) -> int:
        return self.size * self._type.itemsize

    @property
    def device(self) -> Any:
        """dpnp's object for the device and queue; every `device=` takes it."""
        return self._bits.device

    @property
    def T(self) -> Array:
        return Array(self._bits.transpose(), self._type)

    @property
    def mT(self) -> Array:
        """A view with the last two axes exchanged."""
        return self.swapaxes(-1, -2)

    def transpose(self, *axes: Any) -> Array:
        """A view with the axes in this order, as numbers or one tuple; by default reversed."""
        given = axes[0] if len(axes) == 1 and not rules.is_scalar(axes[0]) else axes or None
        order = None if given is None else by_dpnp.checked_axes(given, self.shape)
        if order is not None and len(order) != self.ndim:
            raise LowpValueError(f"axes {given} must name each axis of shape {self.shape} once")
        return Array(self._bits.transpose(order), self._type)

    def swapaxes(self, axis1: int, axis2: int) -> Array:
        """A view with these two axes exchanged."""
        (a,), (b,) = (by_dpnp.checked_axes([axis], self.shape) for axis in (axis1, axis2))
        return self.transpose([{a: b, b: a}.get(k, k) for k in range(self.ndim)])

    def reshape(self, *shape: Any) -> Array:
        process.enter()
        try:
            return self._finished(Array(self._bits.reshape(*shape), self._type))
        except LowpValueError:
            # Only a recording raises this, when dpnp starts to copy.
            refuse_if_recording("a reshape that copies", "call .copy() first, and reshape that")
            raise
        except TypeError as error:
            raise LowpTypeError(f"shape must be integers or a tuple of them: {error}") from error
        except (ValueError, OverflowError) as error:
            raise LowpValueError(f"shape: {self.shape} cannot become {shape}: {error}") from error

    def _storage(self) -> OnDevice:
        return OnDevice.of(self._bits.get_array(), self._type)

    def copy(self) -> Array:
        return array_of(self._storage().dense())

    __pos__ = copy

    def to_dpnp(self, dtype: DTypeLike = None) -> Any:
        """The values as a dpnp array: a view if dpnp holds this type, and by default otherwise a
        copy in float32 (in the byte of the same sign, for 4-bit integers)."""
        queue = self._bits.sycl_queue
        if dtype is not None:
            target = resolve(dtype)
        elif DpnpAdapter.holds(self._type, queue):
            target = self._type
        else:
            target = resolve("float32") if self._type.is_float else by_dpnp.widened(self._type)
        if not DpnpAdapter.holds(target, queue):
            where = probe(queue.sycl_device).name
            raise LowpTypeError(f"dtype: dpnp cannot hold {target} on {where}; use astype")
        held: Array = self if target is self._type else self.astype(target)
        return held._storage().to_dpnp(target.numpy)

    @uncompiled
    def __getitem__(self, key: Any) -> Array:
        process.enter()
        return self._finished(Array(self._bits[self._index(key)], self._type))

    @uncompiled
    def __setitem__(self, key: Any, value: Any) -> None:
        if not self._bits.flags.writable:
            raise LowpValueError("the array is read-only; assign to a .copy() of it")
        refuse_if_recording("an assignment", "use lp.cast with out=, or lp.set_rows")
        context = context_for(self.device)
        codes = array_of(transfer.assigned(value, self._type, context)).bits
        key = self._index(key)
        try:
            self._bits[key] = codes
        except ValueError as error:
            raise LowpValueError(
                f"value: shape {codes.shape}, or the index, does not fit {self.shape}: {error}"
            ) from error
        self._finished(self, value)

    def _index(self, key: Any) -> Any:
        return indexing.for_dpnp(key, self.shape, self._bits.sycl_queue)

    def __len__(self) -> int:
        if not self.shape:
            raise LowpTypeError("a 0-d array has no length and cannot be iterated; use .item()")
        return self.shape[0]

    def __iter__(self) -> Iterator[Array]:
        return (self[k] for k in range(len(self)))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> npt.NDArray[Any]:
        if copy is False:
            raise LowpValueError("an lp.Array is on a device, so NumPy needs a copy of it")
        return np.asarray(self._storage().to_numpy(), dtype)

    def item(self) -> Any:
        """The one element, as a Python number."""
        if self.size != 1:
            raise LowpValueError(
                f"an array of shape {self.shape} is not one number; index it, or use lp.asnumpy"
            )
        return self.__array__().item()

    def tolist(self) -> Any:
        """The values as nested lists of Python numbers."""
        return self.__array__().tolist()

    def __dlpack_device__(self) -> Any:
        return self._bits.__dlpack_device__()

    def __dlpack__(self, **options: Any) -> Any:
        """dpnp's export of the same memory, once the device has finished with it."""
        if not DpnpAdapter.holds(self._type, self._bits.sycl_queue):
            raise LowpBufferError(
                f"dpnp cannot export {self._type} from this device through DLPack; use "
                "lp.to_torch, lp.asnumpy or .to_dpnp() for the values, or .bits for the bits"
            )
        refuse_if_recording("exporting an array", "do that after the block")
        context_for(self.device).wait()
        view = self.to_dpnp().get_array()
        loans.lend(view.usm_data, view)
        return view.__dlpack__(**options)

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else str(self)

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __bool__(self) -> bool:
        return bool(self.item())

    def _finished(self, result: Array, *others: Any) -> Array:
        """`result`, which dpnp has computed from this array and the `others`."""
        for x in self, *others:
            transfer.hand_back(x, context_for(self.device))
        return result

    __eq__, __ne__ = _comparison("eq"), _comparison("ne")
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("lt", "le", "gt", "ge"))
    __and__ = __rand__ = _logic("and_")
    __or__ = __ror__ = _logic("or_")
    __xor__ = __rxor__ = _logic("xor")

    # Products are in a later package than this one, so they are reached by their public name.
    def __matmul__(self, other: Any) -> Any:
        return lowp_sycl.matmul(self, other)

    def __rmatmul__(self, other: Any) -> Any:
        return lowp_sycl.matmul(other, self)

    def __invert__(self) -> Array:
        return self ^ True

    def __contains__(self, value: Any) -> bool:
        mask: Any = self == value
        return mask is not False and bool(mask.any())

    sum = _reduction("sum", "The sum. Narrow floats are added in float32, and give float32.")
    mean = _reduction("mean", "The mean. Narrow floats are added in float32, and give float32.")
    max = _reduction("max", "The largest value, in the array's type. NaN if there is one.")
    min = _reduction("min", "The smallest value, in the array's type. NaN if there is one.")
    all = _reduction("all", "Whether every value is other than zero.")
    any = _reduction("any", "Whether some value is other than zero.")

    def __repr__(self) -> str:
        values = self.__array__() if self.size <= 1000 else self._corners()
        if self._type.is_float and self._type.itemsize < 4:
            values = values.astype(np.float32)
        text = np.array2string(
            values,
            separator=", ",
            prefix="Array(",
            edgeitems=3,
            threshold=1000 * (self.size <= 1000),
        )
        where = probe(self._bits.sycl_device).filter_string
        return f"Array({text}, shape={self.shape}, dtype={self._type}, device={where!r})"

    def _corners(self) -> npt.NDArray[Any]:
        """The elements that a summary shows, with one between them for the dots to replace."""
        process.enter()
        bits = self._bits
        for axis, size in enumerate(self.shape):
            if size > 7:
                ends = dpnp.asarray([0, 1, 2, 3, size - 3, size - 2, size - 1], device=self.device)
                bits = dpnp.take(bits, ends, axis=axis)
        return Array(bits, self._type).__array__()

    def __reduce__(self) -> tuple[Any, ...]:
        where = probe(self._bits.sycl_device).filter_string
        return _unpickle, (self.__array__().view(self._type.bits), self._type.name, where)


def array_of(storage: OnDevice) -> Array:
    return Array(storage.to_dpnp(storage.dtype.bits), storage.dtype)


class ArrayAdapter(Adapter):
    name, rank = "lowp_sycl", 4

    def recognises(self, array_type: type) -> bool:
        return issubclass(array_type, Array)

    def read(self, x: Array, name: str) -> OnDevice:
        return x._storage()

    def glance(self, x: Array) -> Glance:
        return device_glance(x._bits.get_array(), x._type)

    def usm_type(self, x: Array) -> str:
        return interop.usm_type(x._bits.get_array())

    def make(self, storage: OnDevice) -> OfKind:
        return array_of(storage)


class _Stranded(process.Stranded, Array):
    pass


def _unpickle(bits: npt.NDArray[Any], dtype: str, where: str) -> Any:
    """Stored pickles name this function. An array goes to the default device if its own is gone."""
    if process.forked:
        return _Stranded()
    values = OnHost(bits, resolve(bits.dtype)).viewed_as(resolve(dtype))
    return array_of(moved(values, context_for(if_present(where))))
