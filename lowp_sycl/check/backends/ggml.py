"""One of ggml's backends. ggml ends the process on a type that an op lacks, and its CPU backend
claims to support them all, so each request is checked here first."""

from __future__ import annotations

from collections.abc import Callable
from ctypes import c_bool, c_float, c_int
from typing import Any

import numpy as np

from lowp_sycl.check.backends.base import Foreign
from lowp_sycl.check.libggml import TYPE_IDS, Blocks, Ggml, Graph
from lowp_sycl.check.request import Job, NotApplicable, Packed, Request
from lowp_sycl.check.rounding import Tensor
from lowp_sycl.dtypes.formats import BY_NUMPY, FLOAT16, FLOAT32, DType
from lowp_sycl.ops.table import OPS
from lowp_sycl.quant.format import Format
from lowp_sycl.runtime.context import Context

_SYMBOLS = {"clip": "clamp", "scale": "scale_bias"}
#: ggml's `mode` for a rotation of the two halves.
_NEOX = 2


def _require(holds: object, what: str) -> None:
    if not holds:
        raise NotApplicable(f"ggml has no {what}")


def _type_of(x: Tensor) -> DType:
    return BY_NUMPY[x.dtype]


def _rows(x: Tensor) -> Tensor:
    """ggml's threads share out rows, and it has four axes at most."""
    return x.reshape(-1, x.shape[-1])


class GgmlBackend(Foreign):
    def __init__(self, ggml: Ggml, context: Context) -> None:
        self.ggml, self.name, self.context = ggml, f"ggml:{ggml.name}", context

    def job(self, request: Request) -> Job:
        function, blank = request.function, next(iter(request.results.values()))
        if "quantize" in function:
            return self._coding(request)
        if function in OPS:
            graph = self._elementwise(function, *request.arguments, **request.keywords)
        else:
            _require(hasattr(self, f"_{function}"), function)
            graph = getattr(self, f"_{function}")(*request.arguments, **request.keywords)

        def read() -> dict[str, Tensor]:
            if function != "attention":
                return {"output": graph.read(blank.shape, blank.dtype.numpy)}
            # ggml gives each query's heads side by side.
            sequences, heads, queries, size = blank.shape
            return {"output": graph.read((sequences, queries, heads, size), "f4").swapaxes(1, 2)}

        return request.job(graph, read)

    def _type_id(self, fmt: Format) -> int:
        _require(fmt.ggml_type is not None and self.ggml.has_type(fmt.ggml_type), fmt.name)
        return fmt.ggml_type or 0

    def _coding(self, request: Request) -> Job:
        """By ggml's functions for rows, which every backend's files come from."""
        _require(self.ggml.name == "CPU", f"{request.function} of its own in {self.ggml.name}")
        (name, blank), x = next(iter(request.results.items())), request.arguments[0]
        type_id, out = (
            self._type_id((request.layout or x.layout).format),
            np.zeros(blank.shape, blank.dtype.numpy),
        )
        importance = request.keywords.get("importance")
        is_float32 = blank.dtype is FLOAT32 if isinstance(x, Packed) else x.dtype == np.float32
        _require(is_float32, f"{request.function} but for float32")
        calls: dict[str, Callable[[], object]] = {
            "dequantize": lambda: self.ggml.dequantize(x.arrays["data"], type_id, out),
            "quantize": lambda: self.ggml.quantize(x, type_id, out, importance),
            "quantize_rightly": lambda: np.copyto(
                out, self.ggml.quantize_rightly(x, type_id, importance)
            ),
        }
        return request.job(calls[request.function], lambda: {name: out})

    def _elementwise(
        self, function: str, *arrays: Any, swapped: bool = False, **numbers: float
    ) -> Graph:
        family, dtype = OPS[function].family, _type_of(arrays[0])
        symbol = _SYMBOLS.get(function, function) + "_split" * (family == "gated" and not numbers)
        types = list(TYPE_IDS) if family == "arithmetic" else [FLOAT32, FLOAT16]
        types = [FLOAT32] if function in ("scale", "swiglu_oai") else types
        is_alike = all(isinstance(x, np.ndarray) and x.dtype == dtype.numpy for x in arrays)
        _require(
            self.ggml.has_symbol(symbol) and dtype in types and is_alike,
            f"{function} for these {dtype}",
        )
        if family == "gated" and len(arrays) == 1:
            arrays = tuple(np.split(arrays[0], 2, axis=-1)[:: -1 if swapped else 1])
        scalars = [*map(c_float, numbers.values()), *[c_bool(False)] * (function == "leaky_relu")]
        return Graph(self.ggml, symbol, [*map(_rows, np.broadcast_arrays(*arrays))], *scalars)

    def _cast(self, x: Tensor, dtype: DType, saturate: bool, rounding: str, seed: int = 0) -> Graph:
        is_plain = not saturate and rounding == "nearest_even"
        _require(is_plain and {_type_of(x), dtype} <= TYPE_IDS.keys(), "such cast")
        return Graph(self.ggml, "cast", [_rows(x)], c_int(TYPE_IDS[dtype]))

    def _rms_norm(self, x: Tensor, eps: float, symbol: str = "rms_norm", **others: Any) -> Graph:
        _require(x.dtype == np.float32 and not others, f"{symbol} but for float32 alone")
        return Graph(self.ggml, symbol, [_rows(x)], c_float(eps))

    def _layer_norm(self, x: Tensor, **options: Any) -> Graph:
        return self._rms_norm(x, symbol="norm", **options)

    def _softmax(self, x: Tensor, scale: float, mask: Tensor | None = None) -> Graph:
        _require(x.dtype == np.float32, f"softmax for {x.dtype}")
        if mask is not None:
            _require(_type_of(mask) in (FLOAT32, FLOAT16), f"mask of {mask.dtype}")
            mask = _rows(np.broadcast_to(mask, x.shape))
        return Graph(self.ggml, "soft_max_ext", [_rows(x), mask], c_float(scale), c_float(0))

    def _argmax(self, x: Tensor) -> Graph:
        """Its top_k gives neither values nor an order, so that is left out."""
        _require(x.dtype == np.float32, f"argmax for {x.dtype}")
        _require(not np.isnan(x).any(), "rule for the argmax of NaN")
        return Graph(self.ggml, "argmax", [_rows(x)])

    def _rope(self, x: Tensor, positions: Tensor, **options: Any) -> Graph:
        _require(_type_of(x) in (FLOAT32, FLOAT16) and positions.ndim == 1, "such rope")
        integers: tuple[Any, ...] = (
            options.get("dims", x.shape[-1]),
            _NEOX * options["neox"],
            options.get("n_ctx_orig", 0),
        )
        floats = 10000, *(options[k] for k in ("freq_scale", "ext_factor", "attn_factor")), 32, 1
        arrays = [x, positions, options.get("freq_factors")]
        return Graph(self.ggml, "rope_ext", arrays, *map(c_int, integers), *map(c_float, floats))

    def _weights(self, w: Tensor | Packed) -> Tensor | Blocks:
        if isinstance(w, Packed):
            return Blocks(w.arrays["data"], self._type_id(w.layout.format), w.layout.shape)
        _require(_type_of(w) in TYPE_IDS, f"weights of {w.dtype}")
        return w

    def _linear(
        self, x: Tensor, w: Tensor | Packed, experts: Tensor | None = None, **_: Any
    ) -> Graph:
        _require(x.dtype == np.float32, f"product with activations of {x.dtype}")
        if experts is None:
            return Graph(self.ggml, "mul_mat", [self._weights(w), x])
        return Graph(self.ggml, "mul_mat_id", [self._weights(w), x, experts])

    def _matmul(self, a: Tensor, b: Tensor, **_: Any) -> Graph:
        """ggml repeats each matrix of weights by itself."""
        x, w = (each.reshape(-1, *each.shape[-2:]) for each in (a, b.swapaxes(-1, -2)))
        return self._linear(x, w)

    def _get_rows(self, w: Tensor | Packed, indices: Tensor, dtype: DType) -> Graph:
        _require(dtype is FLOAT32, f"rows in {dtype}")
        return Graph(self.ggml, "get_rows", [self._weights(w), indices])

    def _attention(self, q: Tensor, k: Any, v: Any, causal: bool = False, **more: Any) -> Graph:
        """As llama.cpp does, this puts what a query may not see into the mask."""
        _require(q.dtype == np.float32, f"attention with queries of {q.dtype}")
        keys, values = self._weights(k), self._weights(v)
        (sequences, _, queries, size), count, mask = q.shape, keys.shape[-2], None
        _require("sinks" not in more, "sinks in a graph of one op")
        if causal or more.keys() & {"mask", "length"}:
            lengths: Any = more.get("length", count)
            ends = np.broadcast_to(lengths, sequences)[:, None, None, None]
            ends = ends - causal * np.arange(queries)[::-1, None]
            is_seen = (np.arange(count) < ends) & (
                np.arange(count) >= ends - more.get("window", count)
            )
            mask = np.where(is_seen, more.get("mask", 0), -np.inf).astype(np.float16)
        scalars = map(c_float, (more.get("scale", size**-0.5), 0, more.get("softcap", 0)))
        return Graph(self.ggml, "flash_attn_ext", [q, keys, values, mask], *scalars)
