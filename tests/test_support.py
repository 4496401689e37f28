"""lp.supports tells the truth about every public op."""

import functools
import inspect
import itertools
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import lowp_sycl as lp
from lowp_sycl.dtypes.formats import DTYPES
from lowp_sycl.ops.table import OPS, PREDICATES
from lowp_sycl.quant.formats import FORMATS
from lowp_sycl.runtime import modules
from lowp_sycl.runtime.context import Context, overridden

#: The public functions that work on no array of a given type.
NOT_OPS = {
    *("capabilities", "devices", "get_include", "limits", "release_memory", "supports"),
    *(name for name in lp.__all__ if name.startswith(("load_", "save_"))),
    *("next_seed", "record", "synchronize", "to_torch"),
}


@functools.cache
def quantized(name, shape, device):
    if name not in FORMATS or FORMATS[name].element is not None:
        return lp.quantize(np.ones(shape, "f4"), name, check=False, device=device)
    data = np.zeros(FORMATS[name].layout(shape).data_shape, "u1")
    return lp.Quantized.from_bytes(data, name, shape, device=device)


def weights(name, shape, device):
    return (
        quantized(name, shape, device)
        if name.partition(":")[0] in FORMATS
        else np.ones(shape, name)
    )


def cache(name, device):
    scaled = name in FORMATS and FORMATS[name].block_size is None
    return weights(f"{name}:32" if scaled else name, (1, 2, 256), device)


def calls():
    """(op, keywords of supports, a function of the input and the device)."""
    for name in [*OPS, *PREDICATES]:
        given = {"scale": (2.0,), "xielu": (1.0,) * 4}.get(name, ())
        count = OPS[name].inputs if name in OPS else 1
        yield (
            name,
            {},
            lambda x, d, f=name, n=count, p=given: getattr(lp, f)(*[x] * n, *p, device=d),
        )
    for to in DTYPES:
        yield "cast", {"to": to}, lambda x, d, to=to: lp.cast(x, to, device=d)
        yield "bitcast", {"to": to}, lambda x, _, to=to: lp.bitcast(x, to)
    for name in FORMATS:
        named = {"format": name}
        yield "quantize", named, lambda x, d, f=name: quantize(x, f, d)
        yield (
            "dequantize",
            named,
            lambda x, d, f=name: lp.dequantize(quantized(f, x.shape, d), x.dtype),
        )
    for name in *FORMATS, "float16", "float8_e3m4":
        named = {"format": name}
        yield "linear", named, lambda x, d, f=name: lp.linear(x, weights(f, x.shape, d), device=d)
        yield (
            "get_rows",
            named,
            lambda x, d, f=name: lp.get_rows(weights(f, x.shape, d), 1, x.dtype, device=d),
        )
    for name in *FORMATS, "float16", "float8_e3m4":
        named = {"format": name}
        yield (
            "attention",
            named,
            lambda x, d, f=name: lp.attention(x[None], *[cache(f, d)] * 2, device=d),
        )
        yield "set_rows", named, lambda x, d, f=name: lp.set_rows(cache(f, d), [0, 1], x, device=d)
    yield "matmul", {}, lambda x, d: lp.matmul(x, x.T, device=d)
    for name in "rms_norm", "layer_norm", "softmax", "argmax":
        yield name, {}, lambda x, d, f=name: getattr(lp, f)(x, device=d)
    yield "top_k", {}, lambda x, d: lp.top_k(x, 2, device=d)
    yield "rope", {}, lambda x, d: lp.rope(x[:, None], [0, 1], device=d)
    yield "error", {}, lambda x, d: lp.error(x, x, device=d)
    yield "fuse", {}, lambda x, d: lp.fuse(lambda y: lp.cast(y, "float32"))(x, device=d)
    yield "asarray", {}, lambda x, d: lp.asarray(x, device=d)
    yield "asnumpy", {}, lambda x, d: lp.asnumpy(lp.asarray(x, device=d).T)
    yield "empty", {}, lambda x, d: lp.empty(2, x.dtype, device=d)
    yield "zeros", {}, lambda x, d: lp.zeros(2, x.dtype, device=d)
    yield "full", {}, lambda x, d: lp.full(2, 1.0, x.dtype, device=d)


def quantize(x, name, device):
    importance = np.ones(x.shape[-1]) if FORMATS[name].needs_importance else None
    return lp.quantize(x, name, importance=importance, check=False, device=device)


def test_every_public_op_is_asked_about():
    functions = {name for name in lp.__all__ if inspect.isfunction(getattr(lp, name))}
    assert {op for op, _, _ in calls()} == functions - NOT_OPS


@pytest.fixture
def inspected(replan):
    """Calls reach a module that fits the device and their arguments, but it is neither built nor
    run. Other tests run those modules."""

    def kernel(context, name):
        module = modules.manifest()[name]
        assert context.half_path == "native" or not module.half
        unbuilt = SimpleNamespace(addressof_ref=int)
        return SimpleNamespace(
            converters=module.converters, max_group=module.group or 256, sycl=unbuilt
        )

    replan(Context, "kernel", kernel)
    replan(Context, "submit", lambda *_: None)


def assert_truthful(op, dtype, keywords, call, where):
    support = lp.supports(op, dtype, device=where, **keywords)
    try:
        with np.errstate(all="ignore"):
            call(np.ones((2, 256), dtype), where)
    except lp.LowpError as error:
        assert not support, (op, dtype, keywords, error)
    else:
        assert support, (op, dtype, keywords, support.reason)
    assert support.reason


@pytest.mark.parametrize("launch_shape", ["cpu", "gpu"])
@pytest.mark.parametrize(("where", "fp16"), [(None, "auto"), ("pocl", "auto"), ("pocl", "native")])
def test_the_support_query_never_lies(where, fp16, launch_shape, inspected):
    # A group size that no other test uses, so that the tables that are never filled stay here.
    with overridden(fp16=fp16, launch_shape=launch_shape, max_work_group=128):
        for dtype, (op, keywords, call) in itertools.product(DTYPES.values(), calls()):
            assert_truthful(op, dtype.numpy, keywords, call, where)


def test_it_knows_what_needs_the_gguf_package(inspected, monkeypatch):
    for module in "gguf", "gguf.quants":
        monkeypatch.setitem(sys.modules, module, None)
    with overridden(max_work_group=32):
        for op, keywords, call in calls():
            assert_truthful(op, np.float32, keywords, call, None)
    assert "pip install gguf" in lp.supports("dequantize", "float32", format="iq2_xs").reason


def test_supports_refuses_wrong_questions():
    with pytest.raises(ValueError, match=r"'swish' is not one of.*silu"):
        lp.supports("swish", "float16")
    with pytest.raises(ValueError, match="to= is for"):
        lp.supports("silu", "float16", to="float32")
    with pytest.raises(ValueError, match="q9_0"):
        lp.supports("quantize", "float16", format="q9_0")
