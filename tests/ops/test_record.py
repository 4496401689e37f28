"""lp.record."""

import asyncio
import gc
import multiprocessing.pool
import pickle
import queue
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import dpctl
import dpnp
import numpy as np
import pytest
import torch
from row_checks import normal
from toolkit import assert_same, run_python

import lowp_sycl as lp
from lowp_sycl.runtime.context import deferred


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
QUEUE, MEMORY = D.sycl_queue, dpnp.ones(32, dtype="f4").get_array().usm_data
LENT = lp.zeros(32, "float32")
VIEW = lp.to_torch(LENT)
PICKLE = pickle.dumps(X)
NOISY = {"rounding": "stochastic", "seed": 7}
REFUSED = {
    "NumPy": lambda: lp.add(X, HOST),
    "NumPy's out": lambda: lp.neg(D, out=HOST),
    "a list": lambda: lp.get_rows(X, [0]),
    "a list of positions": lambda: lp.rope(X[:1, None], [0]),
    "a tensor": lambda: lp.neg(torch.ones(2)),
    "weights on the host": lambda: lp.linear(X, ON_HOST),
    "an upload": lambda: lp.asarray(HOST),
    "a pickle": lambda: pickle.loads(PICKLE),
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
    "a number from the device": lambda: lp.scale(X, D[0]),
    "an importance": lambda: lp.quantize(X, "int8:32", importance=HOST),
    "synchronize": lp.synchronize,
    "dpnp's random numbers": lambda: dpnp.random.exponential(size=3),
    "dpnp's generator": lambda: dpnp.random.RandomState(1).randint(5, size=3),
    "dpnp's export": lambda: np.from_dlpack(D, device="cpu"),
    "dpnp's repr": lambda: repr(D),
    "a usm_ndarray's float": lambda: float(D.get_array()[0]),
    "dpctl's memcpy": lambda: QUEUE.memcpy(MEMORY, HOST, 4),
    "dpctl's memset": lambda: MEMORY.memset(),
    "dpctl's copy": lambda: MEMORY.copy_from_host(HOST.view("u1")),
    "torch's work on a view": lambda: (VIEW.add_(1), lp.neg(LENT)),
    "NumPy's work on a view": lambda: (lp.neg(D, out=LENT), VIEW.numpy().sum()),
    "a cast's seed": lambda: lp.cast(X, "bfloat16", **NOISY),
    "a fused cast's seed": lambda: lp.fuse(lambda x: lp.cast(x, "bfloat16", **NOISY))(X),
    "quantize's seed": lambda: lp.quantize(X, "int8", **NOISY),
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


def test_an_error_blames_the_recording_and_not_a_valid_shape():
    for call, start in (
        (lambda: X.T.reshape(64), "a reshape"),
        (lambda: X.__setitem__(0, 1), "an a"),
    ):
        with pytest.raises(ValueError, match=f"^{start}[a-z ]* cannot be recorded"), lp.record():
            call()
    with pytest.raises(ValueError, match="cannot become"), lp.record():
        X.reshape(63)


def test_a_view_that_is_made_after_the_block_feeds_and_reads_replays():
    x = lp.zeros(4, "float32")
    with lp.record() as step:
        y = lp.neg(x)
    source, result = lp.to_torch(x), lp.to_torch(y)
    source += 3
    step()
    assert result.tolist() == [-3] * 4


def test_an_array_that_the_block_makes_from_a_number_starts_afresh():
    with lp.record() as step:
        total = lp.asarray(np.float32(2))
        total += X[0, 0]
    step()
    assert float(total) == 3


def in_thread(job):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(job).result()


@pytest.fixture
def independently():
    """Runs a job in a thread that no recording can tell from one that nothing has asked."""
    jobs, results = queue.SimpleQueue(), queue.SimpleQueue()
    # Bound now, so it is not the method that a block wraps.
    put = jobs.put
    thread = threading.Thread(target=lambda: [results.put(job()) for job in iter(jobs.get, None)])
    thread.start()
    yield lambda job: put(job) or results.get(timeout=120)
    jobs.put(None)
    thread.join()


ON_THE_BLOCKS_ARRAYS = {
    "it changes an input": lambda run, x: (lp.neg(x), run(lambda: lp.add(x, 1, out=x))),
    "it does so first": lambda run, x: (run(lambda: lp.add(x, 1, out=x)), lp.neg(x)),
    "it reads a result": lambda run, x: (y := lp.neg(x), run(lambda: lp.neg(y))),
    "it reads what will change": lambda run, x: (run(lambda: lp.neg(x)), lp.neg(x, out=x)),
    "it gives an input": lambda run, x: lp.neg(run(lambda: lp.neg(x))),
    "it uploads an input": lambda run, x: lp.neg(run(lambda: lp.asarray(HOST))),
    "it downloads a result": lambda run, x: (y := lp.neg(x), run(lambda: lp.asnumpy(y))),
    "it takes a view": lambda run, x: (y := lp.neg(x), run(lambda: lp.to_torch(y).sum())),
    "it assigns": lambda run, x: (lp.neg(x), run(lambda: x.__setitem__(0, 1))),
    "dpnp gives an input": lambda run, x: lp.neg(run(lambda: x.to_dpnp() + 1)),
    "dpnp reads a result": lambda run, x: (y := lp.neg(x), run(lambda: y.to_dpnp().sum())),
    "dpnp draws an input": lambda run, x: lp.cast(
        run(lambda: dpnp.random.exponential(size=3)), "f4"
    ),
    "it replays": lambda run, x: (lp.neg(x), run(x.step)),
}


@pytest.mark.parametrize("name", ON_THE_BLOCKS_ARRAYS)
def test_another_threads_work_on_the_blocks_arrays_is_an_error(name, independently):
    x = lp.zeros(8, "float32")
    with lp.record() as x.step:
        lp.add(x, 1, out=x)
    for run in in_thread, independently, lambda job: asyncio.run(asyncio.to_thread(job)):
        with pytest.raises(lp.LowpValueError, match="another thread"), lp.record() as step:
            ON_THE_BLOCKS_ARRAYS[name](run, x)
        with pytest.raises(lp.LowpValueError, match="ended in an error"):
            step()


def test_only_an_independent_thread_may_share_what_the_block_reads(independently):
    with lp.record():
        lp.neg(X), independently(lambda: lp.neg(X))
    for own in lambda: lp.neg(X), lambda: None:
        with pytest.raises(lp.LowpValueError, match="another thread"), lp.record():
            own(), in_thread(lambda: lp.neg(X))


@pytest.mark.parametrize("size", [16, 1 << 16])
def test_a_worker_may_use_other_arrays_whose_memory_the_block_then_gets(size):
    mine, theirs = lp.zeros((2, size), "float32")

    def work():
        for _ in range(10):
            lp.neg(lp.add(theirs, 1, out=theirs))
        return float(dpnp.ones(size, dtype="f4").sum()), lp.neg(HOST)[0]

    with lp.record() as step:
        assert in_thread(work) == (size, -1)
        for _ in range(10):
            lp.add(lp.neg(lp.neg(mine)), 1, out=mine)
    step()
    assert (float(mine[0]), float(theirs[0])) == (20, 10)


def test_a_task_that_outlives_the_block_is_not_in_it():
    async def later():
        return lp.neg(HOST)[0]

    async def main():
        with lp.record():
            task = asyncio.create_task(later())
        return await task

    assert asyncio.run(main()) == -1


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


def test_a_bad_index_reaches_only_the_thread_that_replayed():
    k = lp.zeros(1, "int32")
    with lp.record() as step:
        lp.get_rows(X, k)

    def replay(index):
        k[...] = index
        step()

    def wait_in_every_way():
        lp.silu(HOST), lp.synchronize(), lp.asnumpy(X), dpnp.asnumpy(D)

    with ThreadPoolExecutor(1) as worker:
        for others_replays in range(3):
            worker.submit(replay, 9).result()
            for _ in range(others_replays):
                replay(1)
            wait_in_every_way()
            with pytest.raises(lp.LowpIndexError, match="in a recorded call"):
                worker.submit(lp.synchronize).result()
        worker.submit(replay, 1).result()
        replay(9)
        worker.submit(wait_in_every_way).result()
        with pytest.raises(lp.LowpIndexError, match="in a recorded call"):
            lp.synchronize()


def test_a_dropped_recording_is_freed_and_its_error_is_still_raised():
    indices = lp.asarray(np.arange(10))
    for index in [9] + [0] * 100:
        with lp.record() as step:
            lp.get_rows(X, indices[index])
        dropped = weakref.ref(step), weakref.ref(step._block)
        del step
        assert [reference() for reference in dropped] == [None, None]
        assert len(deferred.checks) <= 65
    with pytest.raises(lp.LowpIndexError, match="in a recorded call"):
        lp.synchronize()
    lp.synchronize()
    assert not deferred.checks


MANY_RECORDINGS = """if True:
    import lowp_sycl as lp
    x, k = lp.zeros((4, 32), "float32"), lp.zeros(1, "int32")
    large = lp.zeros(1 << 17, "int32")

    def growth(count, calls):
        sizes = []
        for turns in 10, count:
            for _ in range(turns):
                with lp.record() as step:
                    calls()
                step()
            # How many results are in flight or kept for reuse depends on the device's pace. This
            # frees those, and leaves the checks of indices due.
            lp.release_memory()
            sizes.append(int(open("/proc/self/statm").read().split()[1]) >> 8)
        return sizes[1] - sizes[0]

    print(growth(5000, lambda: [lp.neg(x, out=x) for _ in range(4)]))
    print(growth(2000, lambda: lp.get_rows(x, k)), growth(20, lambda: lp.get_rows(x, large)))
"""


@pytest.mark.slow
def test_thousands_of_dropped_recordings_leave_no_memory_behind():
    done = run_python("-c", MANY_RECORDINGS)
    plain, checking, large = map(int, done.stdout.split())
    # In MiB. One of the large results has 16.
    assert plain < 4 and checking < 4 and large < 40, done.stdout


def test_the_standard_library_is_left_as_it_was():
    before = threading.Thread.start
    with pytest.raises(ZeroDivisionError), lp.record():
        assert threading.Thread.start is not before
        raise ZeroDivisionError
    assert threading.Thread.start is before


def test_a_pool_that_is_already_running_is_seen():
    step, x, y = lp.full(4, 1.0, "float32"), lp.zeros(4, "float32"), lp.zeros(4, "float32")
    with multiprocessing.pool.ThreadPool(1) as pool:
        for _ in range(2):
            with pytest.raises(lp.LowpValueError, match="another thread"), lp.record():
                lp.add(x, step, out=x)
                pool.map(lambda own: lp.add(own, step, out=own), [y])


def test_an_upload_by_dpnp_is_refused_in_our_words():
    x = dpnp.zeros(4)
    with pytest.raises(lp.LowpValueError, match="cannot be recorded"), lp.record():
        x[:] = np.ones(4)
