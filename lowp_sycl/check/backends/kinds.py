"""Moves a case's arrays to the kind that a function takes, with their strides, and results back."""

from __future__ import annotations

from typing import Any

import numpy as np

from lowp_sycl._extras import require
from lowp_sycl.array.creation import asnumpy
from lowp_sycl.array.tensors import to_torch
from lowp_sycl.check.guards import Guarded, span_of
from lowp_sycl.check.request import NotApplicable
from lowp_sycl.check.rounding import Tensor
from lowp_sycl.dtypes.formats import BY_NUMPY, DType
from lowp_sycl.errors import LowpValueError
from lowp_sycl.runtime.context import Context


class Kind:
    """NumPy's arrays. Each is a copy, since a function may write to its input."""

    def __init__(self, context: Context) -> None:
        self.context = context

    def dtype(self, dtype: DType) -> Any:
        return dtype.numpy

    def put(self, x: Tensor) -> Any:
        return np.ndarray(x.shape, x.dtype, span_of(x).copy(), strides=x.strides)

    def get(self, x: Any) -> Tensor:
        return np.asarray(asnumpy(x))

    def wait(self) -> None:
        self.context.wait()


class _Torch(Kind):
    def __init__(self, context: Context, device: Any) -> None:
        self.context, self._torch = context, require("torch")
        try:
            self._device = self._torch.zeros(1, device=device or "cpu").device
        except (RuntimeError, AssertionError, TypeError) as error:
            raise LowpValueError(f"PyTorch has no device {device} here ({error})") from error

    def dtype(self, dtype: DType) -> Any:
        if dtype.width == 4 or not hasattr(self._torch, dtype.name):
            raise NotApplicable(f"PyTorch has no {dtype}")
        return getattr(self._torch, dtype.name)

    def put(self, x: Tensor) -> Any:
        dtype, strides = self.dtype(BY_NUMPY[x.dtype]), [s // x.itemsize for s in x.strides]
        memory = to_torch(span_of(x).view(f"i{x.itemsize}")).to(self._device, copy=True)
        return memory.view(dtype).as_strided(x.shape, strides)

    def get(self, x: Any) -> Tensor:
        return super().get(x.detach().cpu() if isinstance(x, self._torch.Tensor) else x)

    def wait(self) -> None:
        if self._device.type != "cpu":
            self._torch.accelerator.synchronize(self._device)


class _Dpnp(Kind):
    def dtype(self, dtype: DType) -> Any:
        caps = self.context.caps
        is_absent = not {"float16": caps.fp16, "float64": caps.fp64}.get(dtype.name, True)
        if is_absent or not hasattr(np, dtype.name):
            raise NotApplicable(f"dpnp has no {dtype} on this device")
        return dtype.numpy

    def put(self, x: Tensor) -> Any:
        self.dtype(BY_NUMPY[x.dtype])
        return Guarded(self.context).put(x).to_dpnp()

    def wait(self) -> None:
        self.context.queue.wait()


def named(kind: object, context: Context, device: Any = None) -> Kind:
    """`device` is PyTorch's."""
    if kind == "torch":
        return _Torch(context, device)
    if kind not in ("numpy", "dpnp"):
        raise LowpValueError(f"kind: {kind!r} is not one of numpy, torch, dpnp")
    return _Dpnp(context) if kind == "dpnp" else Kind(context)
