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


def top_k(x: Any, k: int) -> npt.NDArray[np.int32]:
    """The indices. The sort is stable, and its last key counts most."""
    with np.errstate(invalid="ignore"):
        values = _wide(x)
    is_number = ~np.isnan(values)
    return np.lexsort((np.where(is_number, -values, 0), is_number))[..., :k].astype(np.int32)


def rope(
    x: Any,
    positions: Any,
    base: float = 10000.0,
    dims: int | None = None,
    neox: bool = False,
    freq_factors: Any = 1.0,
    freq_scale: float = 1.0,
    ext_factor: float = 0.0,
    attn_factor: float = 1.0,
    n_ctx_orig: int = 0,
) -> Floats:
    """Each pair is a complex number, which is multiplied by e^(i * angle)."""
    values = _wide(x)
    dims = values.shape[-1] if dims is None else dims
    frequencies = np.exp(-np.arange(0, dims, 2) / dims * np.log(base)) / _wide(freq_factors)
    kept = np.zeros(dims // 2)
    if ext_factor:
        # YaRN's ramp runs from the pair that turns 32 times in the original context, to one turn.
        ends = dims * np.log(n_ctx_orig / (2 * np.pi * np.array([32, 1]))) / (2 * np.log(base))
        ramp = max(np.floor(ends[0]), 0), min(np.ceil(ends[1]), dims - 1)
        kept = ext_factor * np.interp(np.arange(dims // 2), ramp, (1, 0))
        attn_factor *= 1 + 0.1 * np.log(1 / freq_scale)
    frequencies = frequencies * (kept + (1 - kept) * freq_scale)
    turns = attn_factor * np.exp(1j * _wide(positions)[..., None, None] * frequencies)
    halves = slice(0, dims // 2), slice(dims // 2, dims)
    real, imaginary = halves if neox else (slice(0, dims, 2), slice(1, dims, 2))
    turned = (values[..., real] + 1j * values[..., imaginary]) * turns
    values[..., real], values[..., imaginary] = turned.real, turned.imag
    return values


def attention(
    q: Any,
    k: Any,
    v: Any,
    scale: float | None = None,
    mask: Any = 0.0,
    causal: bool = False,
    length: Any = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Any = None,
) -> Floats:
    (heads, queries, size), keys = np.shape(q)[-3:], np.shape(k)[-2]
    k, v = (np.repeat(_wide(x), heads // np.shape(x)[-3], axis=-3) for x in (k, v))
    last = np.asarray(keys if length is None else length)[..., None, None, None] - 1
    ages = last - (np.arange(queries)[::-1, None] if causal else 0) - np.arange(keys)
    added = np.where((ages >= 0) & (ages < (window or keys)), _wide(mask), -np.inf)
    scores = (
        _wide(q) @ k.swapaxes(-1, -2) * float(np.float32(size**-0.5 if scale is None else scale))
    )
    if softcap is not None:
        scores = softcap * np.tanh(scores / softcap)
    # A sink is one more key, whose weight is dropped. The mask has its score.
    scores, added = np.broadcast_arrays(scores, added)
    column = np.zeros((*scores.shape[:-1], 1))
    sink = column + _wide(-np.inf if sinks is None else sinks)[..., None, None]
    weights = softmax(np.concatenate([scores, column], -1), 1, np.concatenate([added, sink], -1))
    return _wide(weights[..., :-1] @ v)
