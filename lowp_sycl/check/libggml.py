"""Real ggml, on any of its backends, through ctypes."""

from __future__ import annotations

import ctypes
import importlib.util
import os
import weakref
from collections.abc import Sequence
from ctypes import c_bool, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lowp_sycl.check.request import NotApplicable
from lowp_sycl.check.rounding import Tensor
from lowp_sycl.dtypes.formats import BFLOAT16, BY_NUMPY, FLOAT16, FLOAT32
from lowp_sycl.errors import LowpValueError

VARIABLE = "LOWP_SYCL_GGML"
#: The CPU backend under its usual name, in llama.cpp's releases, and before ggml was split.
_FILES = ("libggml-cpu.so", "libggml-cpu-x64.so", "libggml.so")
_PACKAGES = ("llama_cpp", "ggml")
TYPE_IDS = {FLOAT32: 0, FLOAT16: 1, BFLOAT16: 30}
_IQ3_S_ID = 21
_INT32_ID = 26
#: Room for the graph and the descriptions of its tensors.
_OVERHEAD_BYTES = 1 << 20


class Blocks(NamedTuple):
    """A tensor of one of ggml's types, as its bytes."""

    data: Tensor
    type_id: int
    shape: tuple[int, ...]


class _InitParameters(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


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
        f"ggml: there is no {_FILES[0]} {f'at {given}' if given else 'to use'}. Name "
        f"its folder with --ggml-library or {VARIABLE}, or `pip install llama-cpp-python`"
    )


class Graph:
    """One op of ggml with its tensors in a backend's memory, which is freed with this object."""

    def __init__(
        self, ggml: Ggml, symbol: str, arrays: Sequence[Tensor | Blocks | None], *scalars: Any
    ) -> None:
        self._ggml, call = ggml, ggml.call
        arena = call("init", _InitParameters(_OVERHEAD_BYTES, None, True))
        weakref.finalize(self, call, "free", arena)
        given = [None if x is None else _as_blocks(x) for x in arrays]
        tensors = [None if x is None else self._tensor(arena, x) for x in given]
        self._result, self._graph = (
            call(symbol, arena, *tensors, *scalars),
            call("new_graph", arena),
        )
        if not call("backend_supports_op", ggml.backend, self._result, returns=c_bool):
            raise NotApplicable(f"ggml's {ggml.name} backend lacks {symbol} for these tensors")
        call("build_forward_expand", self._graph, self._result)
        if not (memory := call("backend_alloc_ctx_tensors", arena, ggml.backend)):
            raise NotApplicable(f"ggml's {ggml.name} backend has no room for these tensors")
        weakref.finalize(self, call, "backend_buffer_free", memory)
        for x, tensor in zip(given, tensors, strict=True):
            if x is not None:
                self._copy("set", tensor, np.ascontiguousarray(x.data))

    def _tensor(self, arena: c_void_p, x: Blocks) -> Any:
        ne = (c_int64 * len(x.shape))(*reversed(x.shape))
        return self._ggml.call("new_tensor", arena, c_int(x.type_id), c_int(len(x.shape)), ne)

    def _copy(self, verb: str, tensor: Any, host: Tensor) -> None:
        place = c_void_p(host.ctypes.data), c_size_t(0), c_size_t(host.nbytes)
        self._ggml.call(f"backend_tensor_{verb}", tensor, *place)

    def __call__(self) -> None:
        ggml = self._ggml
        if status := ggml.call("backend_graph_compute", ggml.backend, self._graph, returns=c_int):
            raise RuntimeError(f"ggml failed with status {status}")

    def read(self, shape: tuple[int, ...], dtype: Any) -> Tensor:
        self._copy("get", self._result, out := np.empty(shape, dtype))
        return out


def _as_blocks(x: Tensor | Blocks) -> Blocks:
    if isinstance(x, Blocks):
        return x
    return Blocks(x, _INT32_ID if x.dtype == np.int32 else TYPE_IDS[BY_NUMPY[x.dtype]], x.shape)


class Ggml:
    def __init__(self, library: str | None = None, name: str = "CPU") -> None:
        """`name` is that of a device, as in test-backend-ops. A CPU uses every core."""
        self.path, self.name = _find(library), "CPU" if name.upper() == "CPU" else name
        try:
            self._library = ctypes.CDLL(str(self.path))
            self.call("cpu_init")
            self.backend = self.call("backend_cpu_init")
            self.call("backend_cpu_set_n_threads", self.backend, len(os.sched_getaffinity(0)))
            if self.name != "CPU":
                self.backend = self._other_backend()
        except (OSError, AttributeError) as error:
            raise LowpValueError(
                f"ggml: {self.path} is not a usable CPU backend of ggml ({error})"
            ) from error

    def call(self, name: str, *arguments: Any, returns: Any = c_void_p) -> Any:
        function = self._library[f"ggml_{name}"]
        function.restype = returns
        result = function(*arguments)
        return c_void_p(result) if returns is c_void_p else result

    def _other_backend(self) -> Any:
        registry = ctypes.CDLL(str(self.path.with_name("libggml.so")))
        registry.ggml_backend_load_all_from_path(os.fsencode(self.path.parent))
        registry.ggml_backend_dev_get.restype = c_void_p
        count = registry.ggml_backend_dev_count()
        devices = [c_void_p(registry.ggml_backend_dev_get(c_size_t(k))) for k in range(count)]
        names = [
            self.call("backend_dev_name", d, returns=ctypes.c_char_p).decode() for d in devices
        ]
        for name, device in zip(names, devices, strict=True):
            if name.lower() == self.name.lower():
                return self.call("backend_dev_init", device, None)
        raise LowpValueError(f"ggml has no backend {self.name}; it has {', '.join(names)}")

    def has_symbol(self, name: str) -> bool:
        return hasattr(self._library, f"ggml_{name}")

    def apply(
        self, symbol: str, arrays: Sequence[Any], *scalars: Any, like: Tensor | None = None
    ) -> Tensor:
        """ggml_`symbol`. The result has the shape and type of `like`, or of the first array."""
        like, graph = arrays[0] if like is None else like, Graph(self, symbol, arrays, *scalars)
        graph()
        return graph.read(like.shape, like.dtype)

    def _traits(self, type_id: int) -> Any:
        return self.call("get_type_traits", type_id, returns=ctypes.POINTER(_TypeTraits)).contents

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
        self.call("quantize_chunk", type_id, *pointers, *counts, weights)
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
