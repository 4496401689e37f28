"""The real libggml, by ctypes: the oracle of the tests and the peer of the benchmark."""

import ctypes
import functools

import gguf
import numpy as np
from toolkit import conda_prefix

WRITABLE = [
    *("q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "q2_k", "q3_k", "q4_k", "q5_k", "q6_k"),
    *("iq4_nl", "iq4_xs", "tq1_0", "tq2_0", "ggml_mxfp4"),
]
READ_ONLY = ["iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs", "iq3_s", "ggml_nvfp4"]


@functools.cache
def library():
    return ctypes.CDLL(str(conda_prefix("llama") / "lib" / "libggml-base.so"))


def type_of(name):
    return gguf.GGMLQuantizationType[name.removeprefix("ggml_").upper()]


def sizes(name):
    """(values, bytes) of a block."""
    return gguf.GGML_QUANT_SIZES[type_of(name)]


def _pointer(array):
    return ctypes.c_void_p(array.ctypes.data)


def quantize(x, name, out=None):
    """ggml_quantize_chunk, without an importance matrix."""
    x = np.ascontiguousarray(x, np.float32)
    size, nbytes = sizes(name)
    if out is None:
        out = np.empty((*x.shape[:-1], x.shape[-1] // size * nbytes), np.uint8)
    start_rows_columns = map(ctypes.c_int64, (0, x.size // x.shape[-1], x.shape[-1]))
    library().ggml_quantize_chunk(
        int(type_of(name)), _pointer(x), _pointer(out), *start_rows_columns, None
    )
    return out


def dequantize(data, name, out=None):
    data = np.ascontiguousarray(data)
    size, nbytes = sizes(name)
    if out is None:
        out = np.empty((*data.shape[:-1], data.shape[-1] // nbytes * size), np.float32)
    function = library()["dequantize_row_" + name.removeprefix("ggml_").replace("_k", "_K")]
    function(_pointer(data), _pointer(out), ctypes.c_int64(out.size))
    return out
