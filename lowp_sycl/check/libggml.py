"""Real ggml on the CPU, through ctypes."""

from __future__ import annotations

import contextlib
import ctypes
import importlib.util
import os
from collections.abc import Callable, Iterator, Sequence
from ctypes import c_bool, c_float, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lowp_sycl.check.rounding import Tensor
from lowp_sycl.dtypes.formats import BFLOAT16, BY_NUMPY, FLOAT16, FLOAT32, DType
from lowp_sycl.errors import LowpValueError
from lowp_sycl.ops.table import OPS

VARIABLE = "LOWP_SYCL_GGML"
#: The CPU backend under its usual name, in llama.cpp's releases, and before ggml was split.
_FILES = ("libggml-cpu.so", "libggml-cpu-x64.so", "libggml.so")
_PACKAGES = ("llama_cpp", "ggml")
TYPE_IDS = {FLOAT32: 0, FLOAT16: 1, BFLOAT16: 30}
_IQ3_S_ID = 21
_INT32_ID = 26
_SYMBOLS = {"clip": "clamp", "scale": "scale_bias"}
#: Room for the graph and the descriptions of its tensors.
_OVERHEAD_BYTES = 1 << 22


class Blocks(NamedTuple):
    """A tensor of one of ggml's types, as its bytes."""

    data: Tensor
    type_id: int
    shape: tuple[int, ...]


class _InitParameters(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


class _ComputePlan(ctypes.Structure):
    """ggml_cplan. Its other members differ between versions, so they are left ample room."""

    _fields_ = (("work_size", c_size_t), ("work_data", c_void_p), ("others", c_void_p * 32))


class _TypeTraits(ctypes.Structure):
    _fields_ = (
        ("type_name", ctypes.c_char_p),
        ("blck_size", c_int64),
        ("blck_size_interleave", c_int64),
        ("type_size", c_size_t),
        ("is_quantized", c_bool),
        ("to_float", ctypes.CFUNCTYPE(None, c_void_p, c_void_p, c_int64)),
    )


def _find(given: str | None) -> Path:
    """The library in or beside the path that the user gave, or else in an installed package."""
    given = given or os.environ.get(VARIABLE)
    if given:
        path = Path(given).expanduser()
        if path.is_file() and not path.name.startswith(("libggml-base.", "libggml.")):
            return path.resolve()
        roots = [path.parent if path.is_file() else path]
    else:
        specs = filter(None, map(importlib.util.find_spec, _PACKAGES))
        roots = [Path(root) for spec in specs for root in spec.submodule_search_locations or ()]
    for root in roots:
        for name in _FILES:
            for folder in (root, root / "lib", root / "bin"):
                if (folder / name).is_file():
                    return (folder / name).resolve()
    raise LowpValueError(
        f"--against ggml: there is no {_FILES[0]} {f'at {given}' if given else 'to use'}. Name "
        f"its folder with --ggml-library or {VARIABLE}, or `pip install llama-cpp-python`"
    )


def _symbol(function: str) -> str:
    split = OPS[function].family == "gated" and function != "swiglu_oai"
    return f"{_SYMBOLS.get(function, function)}{'_split' * split}"


class Ggml:
    def __init__(self, library: str | None = None) -> None:
        self.path = _find(library)
        try:
            self._library = ctypes.CDLL(str(self.path))
            self._call("cpu_init")
            self._library.ggml_graph_compute  # noqa: B018
        except (OSError, AttributeError) as error:
            raise LowpValueError(
                f"--against ggml: {self.path} is not a usable CPU backend of ggml ({error})"
            ) from error

    def _call(self, name: str, *arguments: Any, returns: Any = c_void_p) -> Any:
        function = self._library[f"ggml_{name}"]
        function.restype = returns
        result = function(*arguments)
        return c_void_p(result) if returns is c_void_p else result

    def has(self, function: str, dtype: DType) -> bool:
        """ggml aborts the process on a type that an op lacks, and has no way to ask first."""
        if function not in OPS or not hasattr(self._library, f"ggml_{_symbol(function)}"):
            return False
        if function in ("scale", "swiglu_oai"):
            return dtype is FLOAT32
        if OPS[function].family == "arithmetic":
            return dtype in TYPE_IDS
        return dtype in (FLOAT32, FLOAT16)

    def _tensor(self, arena: c_void_p, x: Tensor | Blocks) -> Any:
        if not isinstance(x, Blocks):
            x = Blocks(
                x, _INT32_ID if x.dtype == np.int32 else TYPE_IDS[BY_NUMPY[x.dtype]], x.shape
            )
        ne = (c_int64 * len(x.shape))(*reversed(x.shape))
        tensor = self._call("new_tensor", arena, c_int(x.type_id), c_int(len(x.shape)), ne)
        ctypes.memmove(self._call("get_data", tensor), x.data.tobytes(), x.data.nbytes)
        return tensor

    @contextlib.contextmanager
    def graph(
        self,
        symbol: str,
        arrays: Sequence[Tensor | Blocks | None],
        out: Tensor,
        *scalars: Any,
        threads: int = 1,
    ) -> Iterator[Callable[[], None]]:
        """A function that computes ggml_`symbol`. The result is copied to `out` at the end."""
        sizes = [(x.data if isinstance(x, Blocks) else x).nbytes for x in arrays if x is not None]
        nbytes = sum(sizes) + out.nbytes + _OVERHEAD_BYTES
        arena = self._call("init", _InitParameters(nbytes, None, False))
        try:
            tensors = [None if x is None else self._tensor(arena, x) for x in arrays]
            result, graph = (
                self._call(symbol, arena, *tensors, *scalars),
                self._call("new_graph", arena),
            )
            self._call("build_forward_expand", graph, result)
            plan = self._call("graph_plan", graph, c_int(threads), None, returns=_ComputePlan)
            work = np.empty(plan.work_size, np.uint8)
            plan.work_data = work.ctypes.data

            def compute() -> None:
                if status := self._call("graph_compute", graph, ctypes.byref(plan), returns=c_int):
                    raise RuntimeError(f"ggml failed with status {status}")

            yield compute
            ctypes.memmove(out.ctypes.data, self._call("get_data", result), out.nbytes)
        finally:
            self._call("free", arena)

    def apply(
        self, symbol: str, arrays: Sequence[Any], *scalars: Any, like: Tensor | None = None
    ) -> Tensor:
        """ggml_`symbol`. The result has the shape and type of `like`, or of the first array."""
        like = arrays[0] if like is None else like
        out = np.empty(like.shape, like.dtype)
        with self.graph(symbol, arrays, out, *scalars) as compute:
            compute()
        return out

    def compute(self, function: str, operands: Sequence[Tensor], parameters: list[float]) -> Tensor:
        operands = np.broadcast_arrays(*operands)
        scalars: list[Any] = [c_float(value) for value in parameters]
        if function == "leaky_relu":
            scalars.append(c_bool(False))
        return self.apply(
            _symbol(function), [x.ravel() for x in operands], *scalars, like=operands[0]
        )

    def cast(self, x: Tensor, target: DType) -> Tensor:
        like = np.empty(x.shape, target.numpy)
        return self.apply("cast", [x.ravel()], c_int(TYPE_IDS[target]), like=like)

    def _traits(self, type_id: int) -> Any:
        return self._call("get_type_traits", type_id, returns=ctypes.POINTER(_TypeTraits)).contents

    def has_type(self, type_id: int) -> bool:
        """Whether this build knows the type: an id past its table would abort."""
        # These are the only ones that are younger than the CPU backend's API.
        newer = {39: "mxfp4", 40: "nvfp4", 41: "q1_0", 42: "q2_0"}
        return type_id not in newer or hasattr(self._library, f"dequantize_row_{newer[type_id]}")

    def quantize(
        self, x: Tensor, type_id: int, out: Tensor | None = None, importance: Tensor | None = None
    ) -> Tensor:
        """`importance` is dense float32, with a weight for each column."""
        traits, rows = self._traits(type_id), np.ascontiguousarray(x, np.float32)
        columns = x.shape[-1]
        shape = *x.shape[:-1], columns // traits.blck_size * traits.type_size
        data = np.zeros(shape, np.uint8) if out is None else out
        pointers = c_void_p(rows.ctypes.data), c_void_p(data.ctypes.data)
        counts = c_int64(0), c_int64(x.size // columns), c_int64(columns)
        weights = None if importance is None else c_void_p(importance.ctypes.data)
        self._call("quantize_chunk", type_id, *pointers, *counts, weights)
        return data

    def quantize_rightly(self, x: Tensor, type_id: int, importance: Tensor | None = None) -> Tensor:
        """`quantize`, without ggml's fault in iq3_s. It leaves no room there for the codes and
        signs of a sub-block of zeros, so those of the later ones are moved back to their places."""
        data = self.quantize(x, type_id, None, importance)
        if type_id == _IQ3_S_ID:
            is_stored = np.asarray(np.reshape(x != 0, (-1, 8, 32)).any(axis=2))
            blocks = data.reshape(-1, 110)
            sources = np.maximum(is_stored.cumsum(axis=1) - 1, 0)[..., None]
            for field in blocks[:, 2:66], blocks[:, 74:106]:
                found = np.take_along_axis(field.reshape(len(blocks), 8, -1), sources, axis=1)
                field[...] = (found * is_stored[..., None]).reshape(field.shape)
        return data

    def dequantize(self, data: Tensor, type_id: int, out: Tensor | None = None) -> Tensor:
        traits, data = self._traits(type_id), np.ascontiguousarray(data)
        columns = data.shape[-1] // traits.type_size * traits.blck_size
        values = np.empty((*data.shape[:-1], columns), np.float32) if out is None else out
        traits.to_float(data.ctypes.data, values.ctypes.data, values.size)
        return values
