"""Cases for attention and set_rows, under the names of ggml's tests."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

import lowp_sycl as lp
from lowp_sycl.check import row_references, samples
from lowp_sycl.check.cases.case import Case, Portable, Variables, path_of
from lowp_sycl.check.cases.products import sums_verdict
from lowp_sycl.check.cases.stored import Stored, WeightType, type_name
from lowp_sycl.check.guards import Guarded
from lowp_sycl.check.judge import Expectation, Verdict, judge, judge_parts
from lowp_sycl.check.request import Blank, Job, NotApplicable, Outputs, Packed, Request
from lowp_sycl.check.rounding import Tensor, round_once, widen
from lowp_sycl.check.samples import Random
from lowp_sycl.dtypes.formats import BFLOAT16, DTYPES, FLOAT16, FLOAT32, VALUE_TYPES, DType
from lowp_sycl.ops.operand import Shape
from lowp_sycl.quant.formats import FORMATS
from lowp_sycl.quant.quantized import assemble
from lowp_sycl.runtime.context import Context

#: The promise for a float32 result.
_MAX_NMSE = 1e-10


class Attention(Portable):
    """ggml's variables: the sizes `hsk` and `hsv` of a key and a value, `nh` heads of keys that
    each serve nr23[0] heads of queries, nr23[1] sequences, `kv` keys and `nb` queries;
    `logit_softcap`, and `sinks` for random ones. Ours are `causal`, `window`, `length` for a
    random one in each sequence, `mask_offset`, and `v_scale` for a factor on the values."""

    function = "attention"
    is_reproducible = False

    def __init__(self, k: WeightType, v: WeightType | None = None, **changes: Any) -> None:
        at: Variables = {"hsk": 64, "hsv": changes.get("hsk", 64), "nh": 2, "nr23": (4, 1)}
        at |= {"kv": 113, "nb": 1, "mask": False, "type_q": FLOAT32, "type_K": type_name(k[0])}
        at |= {"type_V": type_name((v or k)[0]), **k[1], **changes}
        (group, sequences), self.dtype = at["nr23"], at["type_q"]
        self.k = Stored(*k, (sequences, at["nh"], at["kv"], at["hsk"]))
        self.v = Stored(*(v or k), (sequences, at["nh"], at["kv"], at["hsv"]))
        names = {
            "causal": "causal",
            "scale": "scale",
            "window": "window",
            "logit_softcap": "softcap",
        }
        self.options = {option: at[name] for name, option in names.items() if name in at}

        def mask(random: Random) -> Tensor:
            added = samples.uniform((sequences, 1, at["nb"], at["kv"]), FLOAT32)(random)
            added += at.get("mask_offset", 0)
            return np.where(random.random(added.shape) < 0.3, -np.inf, added).astype(
                self.dtype.numpy
            )

        queries = sequences, at["nh"] * group, at["nb"], at["hsk"]
        sources = {"q": samples.uniform(queries, self.dtype, (-8, 8))}
        sources |= {"k": self.k.source(509), "v": self.v.source(509)}
        if "v_scale" in at:
            sources["v"] = lambda random: np.abs(self.v.source(509)(random)) * at["v_scale"]
        if at["mask"]:
            sources["mask"] = mask
        if at.get("length"):
            sources["length"] = lambda random: random.integers(at["kv"] + 1, size=sequences)
        if at.get("sinks"):
            # From a sink that hardly counts to one that takes most of the weight.
            sources["sinks"] = samples.uniform(queries[1:2], self.dtype, (0, 10))
        self.names = list(sources)
        super().__init__("FLASH_ATTN_EXT", at, list(sources.values()))

    def path(self, context: Context) -> str:
        formats = (cache.stored_as.name for cache in (self.k, self.v))
        paths = {path_of(context, "attention", self.dtype, format=name) for name in formats}
        return "emulated" if "emulated" in paths else "native"

    def operands(self, inputs: list[Tensor]) -> list[Tensor]:
        return []

    def request(self, context: Context, inputs: list[Tensor]) -> Request:
        keywords = dict(zip(self.names, inputs, strict=True))
        arguments: list[Any] = [q := keywords.pop("q")]
        stored: Outputs = {}
        for name, cache in ("k", self.k), ("v", self.v):
            made, arrays = cache.made(context, keywords.pop(name))
            arguments.append(made)
            stored |= {f"{name}.{field}": array for field, array in arrays.items()}
        result = Blank((*q.shape[:-1], self.v.shape[-1]), self.dtype)
        elements = (q.size + math.prod(result.shape)) * self.k.shape[-2]
        return Request(
            "attention",
            tuple(arguments),
            keywords | self.options,
            {"output": result},
            stored=stored,
            elements=elements,
        )

    def ggml_request(self, context: Context, inputs: list[Tensor]) -> Request:
        raise NotApplicable("ggml's attention is judged only as a backend, with --backend ggml:CPU")

    def judge(self, context: Context, inputs: list[Tensor], outputs: Outputs) -> Verdict:
        given: dict[str, Any] = dict(zip(self.names, inputs, strict=True))
        for name, cache in ("k", self.k), ("v", self.v):
            own = {key[2:]: x for key, x in outputs.items() if key.startswith(f"{name}.")}
            given[name], reference = cache.values(context, given[name], own)
        exact = row_references.attention(**given, **self.options)
        if self.dtype is FLOAT32:
            return sums_verdict(self, outputs["output"], exact, _MAX_NMSE, reference)
        largest = np.broadcast_to(np.abs(exact).max(axis=-1, keepdims=True), exact.shape)
        wanted = Expectation(round_once(exact, self.dtype.numpy), exact, 1, largest)
        return judge(outputs["output"], self.allowing(wanted), reference=reference)


class SetRows(Case):
    """`r` rows of each matrix of the shape `ne` are written. Some indices come twice."""

    def __init__(self, stored_as: WeightType, ne: Shape, r: int, dtype: DType = FLOAT32) -> None:
        self.cache, self.dtype = Stored(*stored_as, ne[::-1]), dtype
        variables = {"type": type_name(stored_as[0]), "type_idx": DTYPES["int64"], "ne": ne}
        variables |= {"r": r, "type_src": dtype, **stored_as[1]}
        values = samples.uniform((*ne[:1:-1], r, ne[0]), dtype)
        sources = [self.cache.source(ne[1]), lambda random: random.integers(ne[1], size=r), values]
        super().__init__("SET_ROWS", variables, sources)

    def path(self, context: Context) -> str:
        return path_of(context, "set_rows", self.dtype, format=self.cache.stored_as.name)

    def operands(self, inputs: list[Tensor]) -> list[Tensor]:
        return []

    def prepare(self, guarded: Guarded, inputs: list[Tensor]) -> Job:
        made, stored = self.cache.made(guarded.context, inputs[0])
        indices, values = map(guarded.put, inputs[1:])
        held: dict[str, Any] = stored or {"output": made}
        arrays = {name: guarded.output(x.shape, x.dtype, x) for name, x in held.items()}
        w: Any = arrays.get("output")
        if isinstance(made, Packed):
            w = assemble(made.layout, dict(arrays), guarded.context.queue)
        return Job(
            lambda: lp.set_rows(w, indices, values),
            lambda: {name: guarded.read(x) for name, x in arrays.items()},
            values.nbytes + w.nbytes * values.size // w.size,
            values.size,
        )

    def judge(self, context: Context, inputs: list[Tensor], outputs: Outputs) -> Verdict:
        """A quantized cache must be what the final values give at once. QUANTIZE judges that."""
        final, stored_as = widen(inputs[0]), self.cache.stored_as
        for place, index in enumerate(inputs[1]):
            final[..., index, :] = widen(inputs[2][..., place, :])
        if isinstance(stored_as, DType):
            return judge(outputs["output"], Expectation(round_once(final, stored_as.numpy), final))
        _, whole = self.cache.made(context, final.astype(np.float32))
        return judge_parts(outputs, whole, reference="NumPy's rows, quantized whole")


def _types(*names: str, **options: int) -> list[WeightType]:
    return [(FORMATS[name], options) for name in names]


_FLOATS: list[WeightType] = [(dtype, {}) for dtype in (*VALUE_TYPES, DTYPES["float8_e4m3fn"])]
_BLOCKS = _types("q8_0", "q4_0", "q4_1", "q5_0", "q5_1", "iq4_nl", "ggml_mxfp4", "mxfp4")
_BLOCKS += _types("int8", "uint4", "float8_e4m3fn", axis=3, block_size=32)


def _attentions() -> Iterator[Case]:
    half: WeightType = FLOAT16, {}
    q8_0, int8 = _BLOCKS[0], _BLOCKS[-3]
    for kind in *_FLOATS, *_BLOCKS:
        yield Attention(kind, kv=600)
        yield Attention(kind, nb=35, nr23=(1, 2), mask=True, causal=True, length=True)
    for k, v in (q8_0, half), (half, int8), (q8_0, int8):
        yield Attention(k, v, nb=3)
    yield Attention(_types("q4_k")[0], hsk=256)
    for hsk, hsv in (1, 3), (40, 40), (80, 80), (128, 128), (192, 128), (576, 512):
        yield Attention(half, hsk=hsk, hsv=hsv, nb=3, nr23=(3, 1), kv=530, causal=True)
    for dtype in FLOAT16, BFLOAT16:
        yield Attention((dtype, {}), type_q=dtype, nb=8, mask=True)
        yield Attention((dtype, {}), type_q=dtype, kv=4096, nh=1, nr23=(2, 2), length=True)
    every: Variables = {"causal": True, "logit_softcap": 3.0, "sinks": True}
    for option in {"causal": True, "window": 40}, {"logit_softcap": 10.0}, {"sinks": True}:
        yield Attention(half, kv=600, **option)
        yield Attention(half, nb=35, nr23=(1, 2), mask=True, length=True, **option)
    for kind in _FLOATS[-1], q8_0, int8:
        yield Attention(kind, kv=1100, nb=3, window=700, **every)
    for dtype in FLOAT16, BFLOAT16:
        yield Attention((dtype, {}), type_q=dtype, nb=8, mask=True, window=17, **every)
    # The fallbacks: for scores that float32 would round, and for sums that would overflow.
    for kv in 300, 1100:
        yield Attention(_FLOATS[0], kv=kv, nb=3, mask=True, mask_offset=-1e4)
        yield Attention(_FLOATS[0], kv=kv, nb=3, mask=True, v_scale=1e38)
    # From 32 rows of 16-bit queries on, a GPU may take its matrix units.
    for dtype, hsk in itertools.product((FLOAT16, BFLOAT16), (64, 128)):
        yield Attention((dtype, {}), type_q=dtype, hsk=hsk, nb=35, kv=600, causal=True)
    for kind in _FLOATS[0], _FLOATS[-1], q8_0, int8:
        yield Attention(kind, type_q=FLOAT16, nb=35, nr23=(1, 2), mask=True, length=True)


def standard() -> Iterator[Case]:
    yield from _attentions()
    for kind, r in itertools.product([*_FLOATS, *_BLOCKS, *_types("q4_k")], (1, 7)):
        yield SetRows(kind, (256, 5, 2, 3), r)
    for kind, dtype in itertools.product(_FLOATS, (FLOAT16, BFLOAT16)):
        yield SetRows(kind, (33, 11, 1, 2), 4, dtype)
    yield SetRows(_types("nvfp4", tensor_scale=1)[0], (256, 5, 2, 3), 7)


def timed(ne: Shape) -> Iterator[Case]:
    """Attention has a model's shapes, whatever the size of the other cases."""
    for kind in (FLOAT16, {}), _BLOCKS[0]:
        yield Attention(kind, hsk=128, nh=8, kv=8192)
        yield Attention(kind, hsk=128, nh=32, nr23=(1, 1), kv=8192)
        yield Attention(kind, hsk=128, nh=8, kv=512, nb=512, causal=True)
        yield Attention(kind, nh=8, nr23=(8, 1), kv=8192, causal=True, window=128, sinks=True)
        yield Attention(kind, hsk=128, nh=8, kv=8192, logit_softcap=50.0)
        for nb in 4, 16, 256:
            yield Attention(kind, type_q=FLOAT16, hsk=128, nh=8, kv=2048, nb=nb, causal=True)
        yield SetRows(kind, ne, ne[1])
