"""The real libggml, through the runner's binding: the tests' oracle and the benchmark's peer.

This build predates q2_0, for which NumPy stands in.
"""

import functools

import gguf
import numpy as np
from toolkit import conda_prefix

from lowp_sycl.check import quant_references
from lowp_sycl.check.libggml import Ggml

_SEARCHING = [
    *("q4_0", "q4_1", "q5_0", "q5_1", "q2_k", "q3_k", "q4_k", "q5_k", "q6_k"),
    *("iq4_nl", "iq4_xs"),
]
GRIDLESS = [*_SEARCHING, "q8_0", "tq1_0", "tq2_0", "ggml_mxfp4", "ggml_nvfp4", "q1_0", "q2_0"]
GRIDDED = ["iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs", "iq3_s"]
NAMES = GRIDLESS + GRIDDED
USES_IMPORTANCE = _SEARCHING + GRIDDED
NEEDS_IMPORTANCE = ["iq1_s", "iq2_xxs", "iq2_xs"]


@functools.cache
def library():
    return Ggml(str(conda_prefix("llama")))


def type_of(name):
    return gguf.GGMLQuantizationType[name.removeprefix("ggml_").upper()]


def sizes(name):
    """(values, bytes) of a block."""
    return (64, 18) if name == "q2_0" else gguf.GGML_QUANT_SIZES[type_of(name)]


def quantize(x, name, out=None, importance=None):
    """ggml_quantize_chunk; once for each expert if each has a row of `importance`."""
    if name == "q2_0":
        return quant_references.quantize_few_bits(x, name)
    if importance is not None:
        importance = np.ascontiguousarray(importance, np.float32)
        if importance.size > x.shape[-1]:
            pairs = zip(x, importance, strict=True)
            return np.stack([quantize(matrix, name, None, own) for matrix, own in pairs])
    if out is None:
        return library().quantize_rightly(x, int(type_of(name)), importance)
    return library().quantize(x, int(type_of(name)), out, importance)


def dequantize(data, name, out=None):
    if name == "q2_0":
        return quant_references.dequantize_few_bits(data, name)
    return library().dequantize(data, int(type_of(name)), out)
