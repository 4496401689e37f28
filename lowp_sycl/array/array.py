"""Array: a device array of any of our types, also those that dpnp cannot hold."""

from __future__ import annotations

from collections.abc import Iterator
from types import ModuleType
from typing import Any

import dpnp
import numpy as np
import numpy.typing as npt

from lowp_sycl.array import usm
from lowp_sycl.dtypes.formats import FLOAT32, DTypeLike, resolve
from lowp_sycl.errors import LowpTypeError, LowpValueError
from lowp_sycl.runtime import process
from lowp_sycl.runtime.devices import if_present, probe


def _lp() -> ModuleType:
    """The functions that methods stand for. They make Arrays, so they are imported late."""
    import lowp_sycl

    return lowp_sycl


class Operators:
    """The arithmetic operators, as calls of lp.add and its kin."""

    # NumPy then leaves `ndarray + self` to __radd__.
    __array_ufunc__ = None

    def astype(self, dtype: DTypeLike, **options: Any) -> Any:
        """The values as `dtype`; the options are those of lp.cast."""
        return _lp().cast(self, dtype, **options)

    def __neg__(self) -> Any:
        return _lp().neg(self)

    def __pos__(self) -> Any:
        return self

    def __abs__(self) -> Any:
        return _lp().abs(self)

    def __add__(self, other: Any) -> Any:
        return _lp().add(self, other)

    def __radd__(self, other: Any) -> Any:
        return _lp().add(other, self)

    def __sub__(self, other: Any) -> Any:
        return _lp().sub(self, other)

    def __rsub__(self, other: Any) -> Any:
        return _lp().sub(other, self)

    def __mul__(self, other: Any) -> Any:
        return _lp().mul(self, other)

    def __rmul__(self, other: Any) -> Any:
        return _lp().mul(other, self)

    def __truediv__(self, other: Any) -> Any:
        return _lp().div(self, other)

    def __rtruediv__(self, other: Any) -> Any:
        return _lp().div(other, self)


class Array(Operators):
    """A dpnp array of unsigned bit patterns, and the type that they are. Make one with lp.asarray.

    It has no __sycl_usm_array_interface__ and no DLPack export, so dpnp cannot take the bits for
    integers.
    """

    def __init__(self, bits: Any, dtype: DTypeLike) -> None:
        self._type = resolve(dtype)
        if not isinstance(bits, dpnp.ndarray) or bits.dtype != self._type.bits:
            raise LowpTypeError(
                f"bits must be a dpnp array of {self._type.bits}; for values, use lp.asarray"
            )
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

    def reshape(self, *shape: Any) -> Array:
        process.enter()
        try:
            return Array(self._bits.reshape(*shape), self._type)
        except TypeError as error:
            raise LowpTypeError(f"shape must be integers or a tuple of them: {error}") from error
        except (ValueError, OverflowError) as error:
            raise LowpValueError(f"shape: {self.shape} cannot become {shape}: {error}") from error

    def copy(self) -> Array:
        # As bits, since nothing casts to bool.
        return Array(Array(self._bits, self._type.bits).astype(self._type.bits).bits, self._type)

    def to_dpnp(self, dtype: DTypeLike = None) -> Any:
        """The values as a dpnp array: a view if dpnp holds this type, and by default otherwise a
        copy in float32 (in the byte of the same sign, for 4-bit integers)."""
        caps = probe(self._bits.sycl_device)
        if dtype is not None:
            target = resolve(dtype)
        elif usm.dpnp_holds(self._type, caps):
            target = self._type
        else:
            target = FLOAT32 if self._type.is_float else resolve(self._type.name[:-1] + "8")
        if not usm.dpnp_holds(target, caps):
            raise LowpTypeError(f"dtype: dpnp cannot hold {target} on {caps.name}; use astype")
        bits = (self if target is self._type else self.astype(target)).bits.get_array()
        return usm.to_dpnp(usm.to_operand(bits, target), target.numpy, bits.flags.writable)

    def __getitem__(self, key: Any) -> Array:
        process.enter()
        return Array(self._bits[_index(key)], self._type)

    def __setitem__(self, key: Any, value: Any) -> None:
        # creation.py makes Arrays, so it is imported late.
        from lowp_sycl.array.creation import stored_value

        if not self._bits.flags.writable:
            raise LowpValueError("the array is read-only; assign to a .copy() of it")
        codes = stored_value(value, self._type, self.device).bits
        try:
            self._bits[_index(key)] = codes
        except ValueError as error:
            raise LowpValueError(
                f"value: shape {codes.shape}, or the index, does not fit {self.shape}: {error}"
            ) from error

    def __len__(self) -> int:
        if not self.shape:
            raise LowpTypeError("a 0-d array has no length and cannot be iterated; use .item()")
        return self.shape[0]

    def __iter__(self) -> Iterator[Array]:
        return (self[k] for k in range(len(self)))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> npt.NDArray[Any]:
        if copy is False:
            raise LowpValueError("an lp.Array is on a device, so NumPy needs a copy of it")
        return np.asarray(_lp().asnumpy(self), dtype)

    def item(self) -> Any:
        """The one element, as a Python number."""
        if self.size != 1:
            raise LowpValueError(
                f"an array of shape {self.shape} is not one number; index it, or use lp.asnumpy"
            )
        return self.__array__().item()

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else str(self)

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __bool__(self) -> bool:
        return bool(self.item())

    def __eq__(self, other: object) -> bool:
        # The default, identity, would quietly answer False for equal values.
        raise LowpTypeError("lp.Array has no comparisons; compare .to_dpnp() or lp.asnumpy()")

    __lt__ = __le__ = __gt__ = __ge__ = __eq__

    def __iadd__(self, other: Any) -> Any:
        return _lp().add(self, other, out=self)

    def __isub__(self, other: Any) -> Any:
        return _lp().sub(self, other, out=self)

    def __imul__(self, other: Any) -> Any:
        return _lp().mul(self, other, out=self)

    def __itruediv__(self, other: Any) -> Any:
        return _lp().div(self, other, out=self)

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


class _Stranded(process.Stranded, Array):
    pass


def _index(key: Any) -> Any:
    """`key` with the masks that isnan and its kin return made into dpnp's."""
    if isinstance(key, tuple):
        return tuple(_index(part) for part in key)
    return key.to_dpnp() if isinstance(key, Array) else key


def _unpickle(bits: npt.NDArray[Any], dtype: str, where: str) -> Any:
    """Stored pickles name this function. An array goes to the default device if its own is gone."""
    if process.forked:
        return _Stranded()
    return _lp().asarray(bits.view(resolve(dtype).numpy), device=if_present(where))
