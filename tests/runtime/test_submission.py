"""The launch path under interrupts, threads and many queues."""

import gc
import sys
import threading
import weakref

import dpctl
import dpnp
import numpy as np
import pytest
from toolkit import run_python

import lowp_sycl as lp
from lowp_sycl.ops import plan
from lowp_sycl.runtime import interop, loans, recycling, submission, waits
from lowp_sycl.runtime.context import context_for

INTERRUPTS = """if True:
    import random, signal, sys, threading, numpy as np, lowp_sycl as lp
    from lowp_sycl.runtime import process, submission

    armed = False
    def interrupt(*_):
        if armed:
            raise KeyboardInterrupt
    signal.signal(signal.SIGALRM, interrupt)
    sys.unraisablehook = lambda swallowed: print("swallowed in", swallowed.object)

    host, large = np.ones(1 << 16, "f4"), np.ones(1 << 21, "f4")
    x, matrix = lp.asarray(host), lp.asarray(host.reshape(256, 256))
    q, fused = lp.quantize(matrix, "q8_0"), lp.fuse(lambda a, b: a * b)
    small, tensor = lp.asarray(host[:256]), lp.to_torch(host)
    sizes = iter(range(1, 1 << 30))
    with lp.record() as step:
        for _ in range(3):
            lp.neg(x, out=x), lp.sin(matrix.T), lp.get_rows(q, lp.zeros(1, "int32"))
    jobs = [
        *[lambda: lp.sin(host), lambda: lp.neg(x, out=x), lambda: lp.sin(x)] * 4,
        lambda: lp.sin(large),
        lambda: lp.sin(matrix.T),
        lambda: lp.sin(x[: next(sizes)]),  # It is planned each time.
        lambda: lp.quantize(matrix, "int8", axis=1),
        lambda: lp.dequantize(q),
        lambda: fused(host, x),
        *[step] * 3,
        lambda: lp.linear(small, q),
        lambda: lp.linear(host.reshape(256, 256), matrix),  # In the GPU shape, by oneMKL.
        lambda: lp.matmul(matrix.T, small),
        lambda: lp.get_rows(q, [3, 1]),
        lambda: lp.softmax(lp.rms_norm(matrix, small)),
        lambda: lp.rope(matrix.reshape(4, 64, 256), range(4)),
        lambda: lp.quantize(x.reshape(-1, 2), "mxfp4"),
        lambda: lp.quantize(matrix, "q4_k", importance=host[:256]),
        lambda: lp.sin(tensor),
    ]
    for job in jobs:
        job()
    random.seed(0)
    for k in range(3000):
        try:
            armed = True
            # Every other time, more interrupts land in the clean-up after the first.
            signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-6, 4e-4), k % 2 * 3e-5)
            while True:
                jobs[k // 2 % len(jobs)]()
        except KeyboardInterrupt:
            armed = False
        signal.setitimer(signal.ITIMER_REAL, 0)
        zeros = [np.zeros(1 << 16, "f4"), np.zeros(1 << 21, "f4"), lp.zeros(1 << 16, "float32")]
        zeros.append(lp.sub(small, small))
        lp.synchronize()
        assert not any(lp.asnumpy(z)[::64].any() for z in zeros), k
        assert not submission.in_flight and abs(float(x[7])) == 1, k

    def from_another_thread():
        with process.first_use:
            print(lp.asnumpy(lp.abs(x)).min())
    thread = threading.Thread(target=from_another_thread)
    thread.start()
    thread.join()
"""


@pytest.mark.slow
def test_thousands_of_interrupts_leave_no_trace():
    done = run_python("-c", INTERRUPTS)
    assert (done.returncode, done.stdout, done.stderr) == (0, "1.0\n", "")


def test_dropping_results_and_views_runs_no_python():
    """A KeyboardInterrupt would be lost there."""
    x, called = lp.zeros(4, "float32"), []
    held = [lp.neg(np.ones(1 << 21, "f4")), lp.to_torch(x), lp.to_torch(x)]
    lp.synchronize()
    recycling.idle_blocks.clear()
    memory = [x.to_dpnp().get_array().usm_data]
    held.pop()
    assert loans.any_lent(memory)
    gc.collect()
    sys.setprofile(lambda frame, event, _: event == "call" and called.append(frame.f_code))
    held.clear()
    sys.setprofile(None)
    assert not called
    assert len(recycling.idle_blocks) == 1 and not loans.any_lent(memory)


def run_threads(*jobs):
    threads = [threading.Thread(target=job, daemon=True) for job in jobs]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(120)
    assert not any(thread.is_alive() for thread in threads)


@pytest.mark.parametrize("make", [np.array, dpnp.asarray])
def test_two_threads_both_advance_and_little_is_in_flight(make):
    x, calls, most = make(np.ones(1 << 17, "f4")), [0, 0], [0]
    started = threading.Barrier(2)

    def work(k):
        started.wait()
        while sum(calls) < 6000:
            lp.sin(x)
            calls[k] += 1
            most[0] = max(most[0], len(submission.in_flight))

    lp.sin(x)
    run_threads(lambda: work(0), lambda: work(1))
    assert min(calls) > 600
    assert most[0] <= submission.MAX_CALLS + 2


def calls_that_wait(queue):
    host = np.ones(1 << 10, "f4")
    x = lp.asarray(host, device=queue)
    with lp.record() as step:
        for _ in range(5):
            lp.neg(x, out=x)
    step()
    lp.synchronize(queue)
    np.testing.assert_array_equal(lp.asnumpy(x), host)
    np.testing.assert_array_equal(lp.neg(host, device=queue), -host)


def test_no_call_waits_for_a_whole_queue():
    class Queue(dpctl.SyclQueue):
        def wait(self):
            pytest.fail("Intel's CPU driver may crash in this, if another thread uses the queue")

    calls_that_wait(Queue(context_for(None).queue.sycl_device))


def test_a_thread_polls_while_another_waits_on_another_cpu_queue(monkeypatch):
    queue, other = dpctl.SyclQueue("cpu"), dpctl.SyclQueue("cpu")
    calls_that_wait(queue)
    monkeypatch.setitem(waits._waiting, object(), other)
    monkeypatch.setattr(interop, "wait_or_raise", lambda _: pytest.fail("this may deadlock"))
    calls_that_wait(queue)


WAITS = """if True:
    import itertools, sys, threading, dpctl, numpy as np, lowp_sycl as lp
    from lowp_sycl.runtime.context import context_for

    host = np.zeros(1 << 16, "f4")
    x = lp.asarray(host)

    def replay():
        y = lp.asarray(host)
        with lp.record() as step:
            for _ in range(6):
                lp.neg(y, out=y)
        return step

    def own_queue():
        y = lp.asarray(host, device=dpctl.SyclQueue(context_for(None).queue.sycl_device))
        return lambda: lp.asnumpy(lp.sin(y))

    jobs = {
        "numpy": lambda: lambda: lp.sin(host),
        "synchronize": lambda: lambda: (lp.sin(x), lp.synchronize()),
        "replay": replay,
        "own_queue": own_queue,
    }
    calls = itertools.count()

    def repeat(job):
        while next(calls) < 100_000:
            job()

    threads = [threading.Thread(target=repeat, args=[jobs[name]()]) for name in sys.argv[1:]]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "jobs", ["synchronize synchronize", "numpy replay", "own_queue own_queue synchronize replay"]
)
def test_threads_that_wait_at_once_neither_crash_nor_hang(jobs):
    done = run_python("-c", WAITS, *jobs.split())
    assert (done.returncode, done.stderr) == (0, "")


def test_the_bytes_in_flight_are_bounded(monkeypatch):
    x = dpnp.ones(1 << 20, dtype="f4")
    monkeypatch.setattr(submission, "MAX_BYTES", 6 * x.nbytes)
    lp.synchronize()
    for _ in range(40):
        lp.cos(x)
        # Each launch counts its input and its result. The oldest is allowed on top.
        assert len(submission.in_flight) <= 4


@pytest.mark.parametrize("array", ["np.ones(1 << 18, 'f4')", "lp.zeros(1 << 18, 'float32')"])
def test_daemon_threads_do_not_hold_up_the_exit(array):
    script = f"""if True:
        import atexit, threading
        atexit.register(lambda: print(lp.asnumpy(lp.neg(lp.full(1, 2, "float32")))))
        import numpy as np, lowp_sycl as lp
        started = threading.Barrier(3)
        def work(x):
            lp.neg(x)
            started.wait()
            while True:
                lp.neg(x)
        for _ in range(2):
            threading.Thread(target=work, args=[{array}], daemon=True).start()
        started.wait()
    """
    done = run_python("-c", script, timeout=120)
    assert (done.returncode, done.stdout, done.stderr) == (0, "[-2.]\n", "")


def test_fresh_queues_share_tables_and_plans_and_are_forgotten():
    x, device = np.ones(64, "f2"), context_for().queue.sycl_device
    expected = lp.silu(lp.gelu(x))
    shared = context_for().shared
    sizes, contexts = (len(shared.tables), len(shared.plans)), []
    for _ in range(1000):
        queue = dpctl.SyclQueue(context_for().queue.sycl_context, device)
        assert (lp.silu(lp.gelu(x, device=queue), device=queue) == expected).all()
        contexts.append(weakref.ref(context_for(queue)))
    assert (len(shared.tables), len(shared.plans)) == sizes
    assert sum(context() is not None for context in contexts) <= 64


def test_a_traced_function_may_wait_for_another_threads_first_call():
    results = []

    @lp.fuse
    def waits(x):
        queue = dpctl.SyclQueue(lp.capabilities().filter_string)
        run_threads(lambda: results.append(lp.neg(np.float32(1), device=queue)))
        return x + 1

    assert (waits(np.float32(1)), results) == (2, [-1])


def test_a_finalizer_may_wait_for_another_threads_call():
    x, results = dpnp.ones(4, dtype="f4"), []

    class Watched(np.ndarray):
        def __del__(self):
            run_threads(lambda: results.append(float(lp.neg(x)[0])))

    lp.neg(Watched(4, "f4"))
    lp.synchronize()
    assert results == [-1]


def test_release_memory_frees_what_is_kept():
    x = np.ones((2048, 1024), "f4")
    lp.silu(x.T)
    assert recycling.idle_blocks and context_for().scratch.spare
    lp.neg(lp.asarray(x))
    lp.release_memory()
    assert not (recycling.idle_blocks or context_for().scratch.spare or submission.in_flight)


def test_every_kind_of_call_is_planned_once(replan):
    x, other = (lp.asarray(np.full((4, 256), k, "f2")) for k in (1, 2))
    fused, planned, new = lp.fuse(lambda a, b: a * b), [], plan.Plan.__init__

    def calls(x, number):
        lp.silu(x.T), lp.isnan(x), lp.clip(x, number), lp.swiglu(x), lp.add(x, number, out=x)
        lp.cast(x, "bfloat16", rounding="stochastic", seed=int(number)), fused(x, x)
        for name, options in ("q4_0", {}), ("nvfp4", {}), ("int4", {"scale": number}):
            q = lp.quantize(x, name, **options)
            lp.dequantize(q), lp.error(x, q)
        return float(x[0, 0])

    replan(plan.Plan, "__init__", lambda *a: planned.append(1) or new(*a))
    assert calls(x, 3.0) == 4
    assert planned
    planned.clear()
    assert calls(other, 5.0) == 7
    assert not planned


def test_a_planned_call_still_checks_its_arguments():
    x = dpnp.arange(64, dtype="f4")
    lp.neg(x[:16], out=x[32:48])
    with pytest.raises(lp.LowpValueError, match="overlaps"):
        lp.neg(x[:16], out=x[8:24])
    locked = x[32:48]
    locked.get_array().flags.writable = False
    with pytest.raises(lp.LowpValueError, match="read-only"):
        lp.neg(x[:16], out=locked)
