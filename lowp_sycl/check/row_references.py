"""The row ops in float64, straight from their definitions."""

from __future__ import annotations

from typing import Any

import numpy as np
import numpy.typing as npt

Floats = npt.NDArray[np.float64]


def _wide(x: Any) -> Floats:
    return np.asarray(x).astype(np.float64)


def rms_norm(x: Any, weight: Any = 1.0, eps: float = 1e-6) -> Floats:
    """Squares of float32 values neither overflow nor underflow in float64."""
    values = _wide(x)
    root = np.sqrt(np.mean(values**2, axis=-1, keepdims=True) + float(np.float32(eps)))
    return _wide(values / np.where(root == 0, 1.0, root) * _wide(weight))


def layer_norm(x: Any, weight: Any = 1.0, bias: Any = 0.0, eps: float = 1e-5) -> Floats:
    values = _wide(x)
    return rms_norm(values - values.mean(axis=-1, keepdims=True), weight, eps) + _wide(bias)


def _past_top(logits: Floats) -> Floats:
    top = logits.max(axis=-1, keepdims=True)
    return _wide(logits - np.where(top == -np.inf, 0.0, top))


def softmax(x: Any, scale: float = 1.0, mask: Any = 0.0) -> Floats:
    """A product is exact in float64. `lost` is what adding the mask rounds away (Knuth)."""
    products, added = _wide(x) * float(np.float32(scale)), _wide(mask)
    logits = products + added
    with np.errstate(invalid="ignore"):
        taken = logits - products
        lost = np.nan_to_num((products - (logits - taken)) + (added - taken))
    powers = np.exp(_past_top(_past_top(logits) + lost))
    total = powers.sum(axis=-1, keepdims=True)
    return _wide(powers / np.where(total == 0, 1.0, total))


def rope(
    x: Any,
    positions: Any,
    base: float = 10000.0,
    dims: int | None = None,
    neox: bool = False,
    freq_factors: Any = 1.0,
) -> Floats:
    """Each pair is a complex number, which is multiplied by e^(i * angle)."""
    values = _wide(x)
    dims = values.shape[-1] if dims is None else dims
    frequencies = np.exp(-np.arange(0, dims, 2) / dims * np.log(base)) / _wide(freq_factors)
    turns = np.exp(1j * _wide(positions)[:, None, None] * frequencies)
    halves = slice(0, dims // 2), slice(dims // 2, dims)
    real, imaginary = halves if neox else (slice(0, dims, 2), slice(1, dims, 2))
    turned = (values[..., real] + 1j * values[..., imaginary]) * turns
    values[..., real], values[..., imaginary] = turned.real, turned.imag
    return values
