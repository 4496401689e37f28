"""lp.record."""

import gc
from concurrent.futures import ThreadPoolExecutor

import dpctl
import dpnp
import numpy as np
import pytest
import torch
from row_checks import normal
from toolkit import assert_same

import lowp_sycl as lp


def test_a_replay_gives_the_bits_of_the_plain_calls(device):
    w = lp.quantize(normal((4, 64, 64), "f4"), "q8_0").to(device)
    cache = lp.quantize(lp.zeros((1, 8, 64), "float32", device=device), "int8:32")
    x, where = lp.zeros((2, 64), "float16", device=device), lp.zeros(3, "int64", device=device)
    fused = lp.fuse(lambda a: lp.tanh(a) * 0.37)

    def calls():
        h = lp.rope(lp.rms_norm(fused(x)).reshape(2, 1, 64), where[:2]).swapaxes(0, 1)
        lp.set_rows(cache, where[:2], h)
        mixed = lp.attention(h, cache, cache, causal=True, length=where[2])[0]
        chosen = lp.linear(mixed, w, experts=where[:2, None])
        coarse = lp.quantize(lp.silu(chosen.mT.copy()), "int8", scale=0.01)
        return lp.dequantize(coarse) + lp.full(1, 2, "float32", device=device)

    with lp.record() as step:
        y = calls()
    for k in range(3):
        x[...], where[...] = normal((2, 64), "f2", seed=k), [k, k + 1, k + 2]
        step()
        assert_same(lp.asnumpy(y), lp.asnumpy(calls()))
        assert lp.asnumpy(y).std() > 0.1


@pytest.mark.parametrize("count", [0, 1, 3, 4, 50])
def test_replays_stay_in_order_with_other_work_and_keep_their_memory(count):
    x = dpnp.zeros(1 << 18, dtype="f4")
    one = dpnp.ones_like(x)
    with lp.record() as step:
        for _ in range(count):
            lp.add(x, one, out=x)
    del one
    gc.collect()
    for _ in range(5):
        dpnp.full(x.shape, np.nan, dtype="f4")
        x *= 2
        step()
        lp.add(x, 1, out=x)
    assert set(np.unique(dpnp.asnumpy(x))) == {63 * count + 31}


def test_a_large_batch_is_replayed(shape):
    """In the GPU shape, oneMKL multiplies it."""
    x, w = lp.zeros((256, 256), "float32"), lp.asarray(normal((256, 256), "f2"))
    with lp.record() as step:
        y = lp.silu(lp.linear(x, w))
    x[...] = normal((256, 256), "f4")
    step()
    assert_same(lp.asnumpy(y), lp.asnumpy(lp.silu(lp.linear(x, w))))


def test_threads_may_replay_record_and_call_at_once():
    total = lp.zeros((64, 64), "float32")
    with lp.record() as shared:
        for _ in range(3):
            lp.add(total.T + 1, 0, out=total)

    def work(k):
        x = lp.full((64, 64), k, "float32")
        with lp.record() as own:
            for _ in range(4):
                lp.add(x.T + 1, 0, out=x)
        for _ in range(100):
            own(), shared(), lp.neg(np.ones(3, "f4"))
        return set(lp.asnumpy(x).flat)

    assert list(ThreadPoolExecutor(4).map(work, range(4))) == [{k + 404} for k in range(4)]
    assert set(lp.asnumpy(total).flat) == {3 * 401}


def entered(recording):
    with recording:
        pass
    return recording


X, D, HOST = lp.full((2, 32), 1, "float32"), dpnp.ones(32, dtype="f4"), np.ones(32, "f4")
ON_HOST = lp.quantize(HOST[None], "q8_0")
ELSEWHERE = lp.asarray(HOST, device=dpctl.SyclQueue(D.sycl_context, D.sycl_device))
EARLIER = entered(lp.record())
REFUSED = {
    "NumPy": lambda: lp.add(X, HOST),
    "NumPy's out": lambda: lp.neg(D, out=HOST),
    "a list": lambda: lp.get_rows(X, [0]),
    "a list of positions": lambda: lp.rope(X[:1, None], [0]),
    "a tensor": lambda: lp.neg(torch.ones(2)),
    "weights on the host": lambda: lp.linear(X, ON_HOST),
    "an upload": lambda: lp.asarray(HOST),
    "a move": lambda: ON_HOST.to(None),
    "a value from the device": lambda: lp.full(2, X[0, 0], "float32"),
    "asnumpy": lambda: lp.asnumpy(X),
    "float": lambda: float(X[0, 0]),
    "to_torch": lambda: lp.to_torch(X),
    "error": lambda: lp.error(X, X),
    "another queue": lambda: lp.neg(ELSEWHERE),
    "dpnp's kernel": lambda: D + 1,
    "dpnp's float": lambda: float(D[0]),
    "dpnp's asnumpy": lambda: dpnp.asnumpy(D),
    "dpnp's tolist": lambda: D.tolist(),
    "an assignment": lambda: X.__setitem__(0, 1.0),
    "a reduction": lambda: X.sum(),
    "a reshape that copies": lambda: X.T.reshape(64),
    "a recording": lambda: entered(lp.record()),
    "a replay": EARLIER,
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_be_replayed_is_an_error(name):
    with pytest.raises(lp.LowpValueError, match="cannot be recorded"), lp.record() as step:
        lp.neg(X)
        REFUSED[name]()
    with pytest.raises(lp.LowpValueError, match="ended in an error"):
        step()
    assert float((D + 1)[0]) == 2


def test_another_thread_is_not_recorded():
    x = lp.zeros(1, "float32")
    with lp.record() as step:
        lp.add(x, 1, out=x)
        assert (
            ThreadPoolExecutor(1).submit(lambda: float(lp.add(x, 10, out=x).sum())).result() == 11
        )
    step()
    assert float(x[0]) == 12


CHECKED = {
    "indices": lambda w, k: lp.get_rows(w[0], k),
    "experts": lambda w, k: lp.linear(w[0, :1], w, experts=k[None]),
    "length": lambda w, k: lp.attention(w, w, w, length=k),
    "entry of indices": lambda w, k: lp.set_rows(w, k, lp.neg(w[:, :1])),
    "too large for q8_0": lambda w, k: lp.quantize(w * lp.cast(k, "float32"), "q8_0"),
}


@pytest.mark.parametrize("name", CHECKED)
def test_a_check_raises_at_the_next_wait_and_only_then(name, shape):
    w, k = lp.full((2, 2, 32), 1, "float32"), lp.zeros(1, "int32")
    with lp.record() as step:
        CHECKED[name](w, k)
    for wait in lp.synchronize, lambda: lp.asnumpy(w), lambda: dpnp.asnumpy(w.to_dpnp()):
        for value in 1 << 30, 1:
            lp.add(lp.zeros(1, "float32"), value).astype("int32", out=k)
            step()
        with pytest.raises(lp.LowpValueError, match=f"in a recorded call.*{name}"):
            wait()
        step()
        wait()
