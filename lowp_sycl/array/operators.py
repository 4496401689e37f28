"""The operators that Array and the stand-ins of lp.fuse share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from lowp_sycl.array import functions
from lowp_sycl.array.casts import cast
from lowp_sycl.dtypes.formats import DTypeLike


class Operators:
    """The arithmetic operators, as calls of lp.add and its kin."""

    # NumPy then leaves `ndarray + self` to __radd__.
    __array_ufunc__ = None

    #: A subclass gives it.
    dtype: Any

    def astype(self, dtype: DTypeLike, **options: Any) -> Any:
        """The values as `dtype`; the options are those of lp.cast."""
        return cast(self, dtype, **options)

    def __neg__(self) -> Any:
        return functions.neg(self)

    def __abs__(self) -> Any:
        return functions.abs(self)

    def __add__(self, other: Any) -> Any:
        return functions.add(self, other)

    def __radd__(self, other: Any) -> Any:
        return functions.add(other, self)

    def __sub__(self, other: Any) -> Any:
        return functions.sub(self, other)

    def __rsub__(self, other: Any) -> Any:
        return functions.sub(other, self)

    def __mul__(self, other: Any) -> Any:
        return functions.mul(self, other)

    def __rmul__(self, other: Any) -> Any:
        return functions.mul(other, self)

    def __truediv__(self, other: Any) -> Any:
        return functions.div(self, other)

    def __rtruediv__(self, other: Any) -> Any:
        return functions.div(other, self)

    def _update(self, function: Callable[..., Any], other: Any) -> Any:
        """Set this to function(self, other), and return it."""
        return function(self, other, out=self)

    def __iadd__(self, other: Any) -> Any:
        return self._update(functions.add, other)

    def __isub__(self, other: Any) -> Any:
        return self._update(functions.sub, other)

    def __imul__(self, other: Any) -> Any:
        return self._update(functions.mul, other)

    def __itruediv__(self, other: Any) -> Any:
        return self._update(functions.div, other)
