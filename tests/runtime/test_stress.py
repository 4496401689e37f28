"""Random layouts, asynchronous chains, threads, processes and limits."""

import multiprocessing
import resource
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import dpctl
import dpnp
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from toolkit import assert_same, run_python

import lowp_sycl as lp
from lowp_sycl.runtime import submission

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

SEEDED = settings(
    max_examples=150,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
POOL = 1 << 14


@st.composite
def layouts(draw, shape):
    """Makes a view of this shape from a flat array of any kind: offset, stepped and transposed."""
    steps = [draw(st.sampled_from([1, 1, 1, 2, -1])) for _ in shape]
    flipped = draw(st.booleans())
    sizes = shape[::-1] if flipped else shape
    padded = [n * abs(s) + draw(st.integers(0, 1)) for n, s in zip(sizes, steps, strict=True)]
    count = int(np.prod(padded))
    start = draw(st.one_of(st.integers(0, 3), st.integers(0, POOL - count)))

    def view(flat):
        x = flat[start : start + count].reshape(tuple(padded))
        x = x[(*(slice(None, None, s) for s in steps), ...)][(*(slice(n) for n in sizes), ...)]
        return x.T if flipped else x

    return view


@SEEDED
@given(data=st.data())
def test_any_layouts_in_one_buffer_are_right_or_refused_whole(data, device):
    sizes = st.lists(st.integers(0, 4), max_size=2), st.lists(st.integers(1, 70), max_size=1)
    shape = tuple(size for part in sizes for size in data.draw(part))
    a, b = data.draw(layouts(shape)), data.draw(layouts(shape))
    out = data.draw(st.one_of(st.just(a), layouts(shape)))
    dtype = data.draw(st.sampled_from(["float32", "float16", "float8_e5m2"]))
    host = np.random.default_rng(0).normal(size=POOL).astype(dtype)
    pool = data.draw(st.sampled_from([np.copy, lambda x: lp.asarray(x, device=device)]))(host)
    places = np.arange(POOL)
    clashes = any(
        np.intersect1d(out(places), x(places)).size and not np.array_equal(out(places), x(places))
        for x in (a, b)
    )
    if clashes:
        with pytest.raises(ValueError, match="overlaps"):
            lp.sub(a(pool), b(pool), out=out(pool), device=device)
    else:
        lp.sub(a(pool), b(pool), out=out(pool), device=device)
        out(host)[...] = a(host) - b(host)
    assert_same(pool, host)


ROW_CALLS = {
    "linear": lambda a, b, **more: lp.linear(a, b, **more),
    "quantized": lambda a, b, **more: lp.linear(a, lp.quantize(b, "int4:8", **more), **more),
    "matmul": lambda a, b, **more: lp.matmul(a.T, b, **more),
    "get_rows": lambda a, b, **more: lp.get_rows(a, [len(a) - 1, 0], **more),
    "rms_norm": lambda a, b, **more: lp.rms_norm(a, b[0], **more),
    "layer_norm": lambda a, b, **more: lp.layer_norm(a, b[0], b[-1], **more),
    "softmax": lambda a, b, **more: lp.softmax(a, mask=b, **more),
    "rope": lambda a, b, **more: lp.rope(a[:, None], range(len(a)), **more),
}


@SEEDED
@given(data=st.data())
def test_products_and_row_ops_on_any_layouts_and_kinds(data, device):
    """Against the same call on dense NumPy arrays, which other tests compare with references."""
    shape = data.draw(st.integers(1, 20)), 2 * data.draw(st.integers(1, 35))
    call = ROW_CALLS[data.draw(st.sampled_from(sorted(ROW_CALLS)))]
    host = np.random.default_rng(0).normal(size=POOL).astype("f4")
    views = [data.draw(layouts(shape)) for _ in "ab"]
    kinds = [
        lambda view: view(host),
        lambda view: view(lp.asarray(host, device=device)),
        lambda view: view(lp.asarray(host, device=device).to_dpnp()),
        lambda view: lp.to_torch(view(host)),
    ]
    arrays = [data.draw(st.sampled_from(kinds))(view) for view in views]
    expected = call(*(view(host).copy() for view in views), device=device)
    np.testing.assert_allclose(lp.asnumpy(call(*arrays, device=device)), expected, atol=2e-5)


def test_threads_share_weights():
    w = lp.quantize(dpnp.eye(256, dtype="f4"), "int8", scale=1.0)

    def work(k):
        x = dpnp.full(256, k, dtype="f4")
        for _ in range(400):
            x = lp.linear(lp.add(x, 1), w)
        return set(lp.asnumpy(x).tolist())

    assert list(ThreadPoolExecutor(4).map(work, range(4))) == [{k + 400} for k in range(4)]


def test_chains_that_alternate_with_dpnp_and_drop_their_temporaries():
    start = np.arange(1 << 18, dtype="f4") % 100
    x = dpnp.asarray(start)
    for _ in range(150):
        x = lp.neg(lp.cast(lp.cast(-(x + 1)[::-1], "bfloat16"), "float32")[::-1])
        dpnp.full(x.shape, np.nan, dtype="f4")  # Would land on a temporary that was freed early.
    assert_same(lp.asnumpy(x), start + 150)


def test_a_large_block_is_reused_but_never_while_something_refers_to_it():
    def address(y):
        return y.ctypes.data

    x = np.ones(1 << 22, "f4")
    first = lp.neg(x)
    where, view = address(first), first[::-1][5:9]
    del first
    lp.synchronize()
    others = [lp.scale(x, k) for k in range(3)]
    assert where not in map(address, others)
    assert lp.asnumpy(view).tolist() == [-1] * 4
    del view
    lp.synchronize()
    assert address(lp.abs(x)) == where


def test_a_block_outlives_dpnps_work_on_another_queue():
    x, queue = dpnp.ones(1 << 22, dtype="f4"), dpctl.SyclQueue(lp.capabilities().filter_string)
    busy = dpnp.ones(1 << 23, dtype="f4", sycl_queue=queue)
    for k in range(5):
        moved = lp.scale(x, k)
        lp.synchronize(x.device)
        moved = dpnp.asarray(moved, sycl_queue=queue)
        dpnp.sin(dpnp.sin(busy))
        total = moved + 1
        del moved
        lp.scale(x, -1)
        assert set(np.unique(dpnp.asnumpy(total))) == {k + 1}


def test_host_input_is_the_callers_again_on_return():
    host, total = np.ones(1 << 22, "f4"), dpnp.zeros(1 << 22, dtype="f4")
    for _ in range(10):
        lp.add(total, host, out=total)
        host[::-1] += 1
    assert set(np.unique(dpnp.asnumpy(total))) == {55}


@pytest.mark.parametrize("switch_seconds", [1e-6, 1e-4, 5e-3])
@pytest.mark.slow
def test_eight_threads_from_a_cold_start(switch_seconds):
    script = """if True:
        import sys, threading, numpy as np, lowp_sycl as lp
        from concurrent.futures import ThreadPoolExecutor
        sys.setswitchinterval(float(sys.argv[1]))
        barrier = threading.Barrier(8)
        def work(k):
            x = np.linspace(-k, k, 5000).astype("f2")
            barrier.wait()
            for _ in range(30):
                y = lp.tanh(lp.asarray(x)[::-1] * 2 if k % 2 else x[::-1] * 2)
                assert np.array_equal(lp.asnumpy(y), np.tanh(x[::-1].astype("f8") * 2).astype("f2"))
            return k
        print(sum(ThreadPoolExecutor(8).map(work, range(8))))
    """
    done = run_python("-c", script, switch_seconds, timeout=90)
    assert (done.returncode, done.stdout) == (0, "28\n"), done.stderr


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


@pytest.mark.slow
def test_a_hundred_thousand_calls_keep_memory_flat():
    x, host = dpnp.ones(256, dtype="f2"), np.ones(256, "f2")

    def calls(count):
        for k in range(count // 4):
            lp.silu(x), lp.scale(x, k), lp.relu(x, out=x), lp.silu(host)
        lp.synchronize()
        return resident_bytes()

    before = calls(5000)
    assert calls(100_000) - before < 4 << 20
    assert len(submission.in_flight) == 0


def test_exit_with_work_pending():
    script = """if True:
        import lowp_sycl as lp
        x = lp.zeros(1 << 24, "float32")
        for _ in range(30):
            x = lp.cos(x)
    """
    done = run_python("-c", script)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.slow
def test_more_than_two_to_the_31_elements(shape):
    x = lp.full(2**31 + 32, 1.5, "float8_e4m3fn")
    x[-1] = -3
    for y, last in (
        (lp.neg(x), [-1.5, 3]),
        (lp.hardswish(x), [1.125, 0]),
        (lp.neg(x[::-1])[::-1], [-1.5, 3]),
    ):
        assert lp.asnumpy(y[-2:]).tolist() == last
        assert float(y[2**30]) == float(y[0]) == last[0]
    del y
    assert lp.asnumpy(lp.cast(x, "float16")[-2:]).tolist() == [1.5, -3]  # Past 4 GiB.


def test_too_large_an_allocation_is_a_memory_error_and_the_process_goes_on(device):
    huge = np.broadcast_to(np.float16(1), (1 << 25, 1 << 25))
    for attempt in (
        lambda: lp.empty(1 << 50, "float16", device=device),
        lambda: lp.neg(huge, device=device),
        lambda: lp.add(lp.zeros(1, "float16", device=device), huge),
    ):
        with pytest.raises(lp.LowpMemoryError):
            attempt()
    assert lp.neg(np.float16(1), device=device) == -1


@pytest.mark.parametrize("first_use", ["lp.neg(x)", "dpnp.asarray(x) + 1"])
def test_use_after_fork_is_an_error_and_no_hang(first_use):
    script = f"""if True:
        import os, dpnp, numpy as np, lowp_sycl as lp
        x = np.ones(4, "f2")
        {first_use}
        if os.fork() == 0:
            try:
                lp.neg(x)
            except lp.DeviceError as error:
                print(error, flush=True)
            os._exit(0)
        os.wait()
        print(lp.neg(x))
    """
    done = run_python("-c", script, timeout=120)
    assert "spawn" in done.stdout and "[-1. -1. -1. -1.]" in done.stdout


@pytest.mark.parametrize(
    ("parent", "child", "printed"),
    [
        ("import lowp_sycl; dpnp.ones(4) + 1", "", "spawn"),
        ("dpnp.ones(4) + 1", "", "spawn"),
        ("import lowp_sycl", "", "[-1.]"),
        ("", "dpnp.ones(4) + 1", "[-1.]"),
    ],
)
def test_a_fork_with_opencl_alone_whoever_imports_us(parent, child, printed):
    script = f"""if True:
        import os, signal, dpnp, numpy as np
        {parent}
        if os.fork() == 0:
            signal.alarm(60)
            {child}
            import lowp_sycl as lp
            try:
                print(lp.neg(np.ones(1, "f4")), flush=True)
            except lp.DeviceError as error:
                print(error, flush=True)
            os._exit(0)
        os.wait()
    """
    # dpnp alone finds no OpenCL device without the first variable.
    done = run_python(
        "-c", script, LD_LIBRARY_PATH=f"{sys.prefix}/lib", ONEAPI_DEVICE_SELECTOR="opencl:cpu"
    )
    assert printed in done.stdout, done.stderr


def test_arrays_and_quantized_results_pass_through_spawned_processes():
    x = lp.asarray(np.linspace(-1, 1, 512).reshape(2, 256), "bfloat16")
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert_same(pool.apply(lp.silu, (x,)), lp.silu(x))
        for name in ("q4_k", "int8", "mxfp4"):
            quantized = pool.apply(lp.quantize, (x, name))
            assert_same(
                pool.apply(lp.dequantize, (quantized,)), lp.dequantize(lp.quantize(x, name))
            )


def test_an_array_sent_to_a_forked_pool_is_an_error_and_no_hang():
    script = """if True:
        import multiprocessing, lowp_sycl as lp
        x = lp.zeros(4, "bfloat16")
        with multiprocessing.get_context("fork").Pool(1) as pool:
            q = lp.quantize(x, "int8")
            for use, sent in (lp.neg, x), (lp.asnumpy, x), (repr, x), (lp.dequantize, q):
                try:
                    pool.apply_async(use, (sent,)).get(20)
                except lp.DeviceError as error:
                    print(error)
    """
    done = run_python("-c", script, timeout=120)
    assert done.stdout.count("spawn") == 4, done.stderr
