"""ggml's formats on views, odd addresses, few blocks and several launches."""

import dpnp
import ggml_cases as cases
import libggml
import numpy as np
import pytest
from libggml import GRIDLESS, NAMES
from toolkit import assert_same

import lowp_sycl as lp
from lowp_sycl.ops import staging
from lowp_sycl.runtime.context import Context

BLOCK_COUNTS = [1, 2, 3, 9, 15, 16, 17, 65, 513]
GUARD = 0xA5
VIEWS = {
    "every other row": lambda x: x[::2],
    "every other column": lambda x: x[:, ::2],
    "transposed": lambda x: x.T,
    "rows reversed": lambda x: x[::-1],
    "columns reversed": lambda x: x[:, ::-1],
    "from the second row": lambda x: x[1:],
    "inner columns": lambda x: x[:, 1:257],
    "odd address": lambda x: x.reshape(-1)[1:1025],
    "three axes": lambda x: x.reshape(4, 64, 512).transpose(1, 0, 2)[:5],
}


def guarded(nbytes, margin):
    """Bytes to write, and a check of those on both sides."""
    room = np.full(nbytes + 2 * margin, GUARD, np.uint8)

    def check():
        assert (room[:margin] == GUARD).all()
        assert (room[-margin:] == GUARD).all()

    return room[margin:-margin], check


@pytest.mark.parametrize("name", NAMES)
def test_quantize_stays_in_bounds(name, device):
    size, nbytes = libggml.sizes(name)
    for count in BLOCK_COUNTS if name in GRIDLESS else (1, 3, 17):
        # NaN on both sides would be reported if it were read.
        room = np.full((count + 32) * size, np.nan, np.float32)
        x = room[16 * size : -16 * size]
        x[:] = cases.gaussian(x.size)
        data, check = guarded(count * nbytes, margin=1023)
        out = lp.Quantized.from_bytes(data, name, x.shape, device=device)
        importance = None if name in GRIDLESS else cases.importance(x.size)
        lp.quantize(x, name, importance=importance, out=out)
        assert (data == libggml.quantize(x, name, importance=importance)).all()
        check()


@pytest.mark.parametrize("name", NAMES)
def test_dequantize_stays_in_bounds(name, device):
    size, nbytes = libggml.sizes(name)
    for count in BLOCK_COUNTS:
        data = np.random.default_rng(count).integers(0, 256, count * nbytes + 1, np.uint8)[1:]
        out, check = guarded(count * size * 4, margin=1028)
        q = lp.Quantized.from_bytes(data, name, (count * size,), device=device)
        lp.dequantize(q, out=out.view(np.float32))
        assert_same(out.view(np.float32), libggml.dequantize(data, name))
        check()


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("kind", [np, dpnp], ids=["numpy", "dpnp"])
@pytest.mark.parametrize("name", ["q5_0", "tq2_0"])
def test_views(name, kind, dtype, view, shape):
    x = cases.gaussian((256, 512)).astype(dtype)
    data = libggml.quantize(view(x), name)
    q = lp.quantize(view(kind.asarray(x)), name)
    np.testing.assert_array_equal(lp.asnumpy(q.data), data, strict=True)

    out, wanted = kind.asarray(x.copy()), x.copy()
    view(wanted)[...] = libggml.dequantize(data, name)
    lp.dequantize(q, dtype, out=view(out))
    assert_same(lp.asnumpy(out), wanted)


def test_broadcast_input(device):
    for x in cases.gaussian(256), cases.gaussian((5, 1)):
        wide = np.broadcast_to(x, (5, 256))
        assert (
            lp.quantize(wide, "q6_k", device=device).data == libggml.quantize(wide, "q6_k")
        ).all()


@pytest.mark.parametrize("empty", [(0, 256), (3, 0)])
def test_empty(empty):
    q = lp.quantize(np.zeros(empty, np.float32), "q4_k")
    assert q.data.size == 0
    assert lp.dequantize(q).shape == empty


@pytest.mark.parametrize("step", [1, 2])
@pytest.mark.parametrize("extent", [(11, 768), (2, 5120)])
def test_several_launches(step, extent, shape, replan):
    replan(staging, "LAUNCH_ELEMENTS", 2048)
    replan(staging, "STAGED_ELEMENTS", 2048)
    x = cases.gaussian((extent[0], extent[1] * step))[:, ::step]
    q = lp.quantize(x, "q4_k")
    assert (q.data == libggml.quantize(x, "q4_k")).all()
    assert_same(lp.dequantize(q, out=x), libggml.dequantize(q.data, "q4_k"))
    x[-1, 700] = np.nan
    with pytest.raises(ValueError, match=rf"x\[{extent[0] - 1}, 700\] is NaN"):
        lp.quantize(x, "q4_k")


def test_no_full_size_temporary(monkeypatch):
    x = dpnp.ones((1 << 12, 1 << 12), dtype="float16").T
    q = lp.quantize(x, "q8_0")
    sizes, allocate = [], Context.allocate

    def spy(context, nbytes, *more):
        sizes.append(nbytes)
        return allocate(context, nbytes, *more)

    monkeypatch.setattr(Context, "allocate", spy)
    lp.dequantize(lp.quantize(x, "q8_0", out=q), "float16", out=x)
    assert 0 < max(sizes) <= x.nbytes // 4


@pytest.mark.slow
def test_more_than_2_to_the_31_values():
    x = np.zeros((1 << 31) + 256, np.float16)
    x[-256:] = cases.gaussian(256)
    q = lp.quantize(x, "tq2_0")
    assert (q.data[-66:] == libggml.quantize(x[-256:], "tq2_0")).all()
    x[-1] = np.inf
    with pytest.raises(ValueError, match=rf"x\[{x.size - 1}\] is infinite"):
        lp.quantize(x, "tq2_0")
    lp.dequantize(q, "float16", out=x)
    assert_same(x[-256:], libggml.dequantize(q.data[-66:], "tq2_0").astype(np.float16))
