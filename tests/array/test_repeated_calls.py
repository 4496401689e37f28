"""A call that has been made before: its plan is reused, but not what may have changed."""

import ctypes
import os
from concurrent.futures import ThreadPoolExecutor

import dpctl
import dpnp
import numpy as np
import pytest
import torch
from toolkit import assert_same

import lowp_sycl as lp
from lowp_sycl.array.call import Call
from lowp_sycl.runtime import recycling
from lowp_sycl.runtime.context import overridden

VALUES = np.arange(-64, 64, dtype="f4").reshape(4, 32)
CALLS = {
    "silu": lambda x, **out: lp.silu(x, **out),
    "add": lambda x, **out: lp.add(x, x[:1], **out),
    "number": lambda x, **out: lp.sub(float(x[0, 0]), x, **out),
    "clip": lambda x, **out: lp.clip(x, float(x[1, 0]), **out),
    "halves": lambda x, **out: lp.swiglu(x, **out),
    "isnan": lambda x, **out: lp.isnan(x, **out),
    "cast": lambda x, **out: lp.cast(x, "bfloat16", **out),
    "staged": lambda x, **out: lp.neg(x[:, ::-1], **out),
    "empty": lambda x, **out: lp.neg(x[:0], **out),
    "softmax": lambda x, **out: lp.softmax(x, mask=x[0], **out),
    "rope": lambda x, **out: lp.rope(x.reshape(2, 2, 32), range(3, 5), **out),
    "matmul": lambda x, **out: lp.matmul(x, x.T, **out),
}


@pytest.mark.parametrize("make", [dpnp.asarray, lp.asarray])
@pytest.mark.parametrize("name", CALLS)
def test_it_gives_what_a_first_call_does(name, make):
    call, stack = CALLS[name], make(np.stack([VALUES, VALUES[::-1] / 8]))
    expected, first = call(VALUES[::-1] / 8), call(stack[0])
    call(stack[0], out=first)
    again = call(stack[1])
    assert type(again) is type(first)
    assert call(stack[1], out=first) is first
    assert_same(lp.asnumpy(again), expected)
    assert_same(lp.asnumpy(first), expected)


KINDS = [np.array, dpnp.asarray, lp.asarray, torch.tensor]


@pytest.mark.parametrize("make", KINDS)
def test_it_is_not_checked_again(make, monkeypatch):
    q = lp.quantize(make(VALUES), "q8_0")
    calls = lp.silu, lambda x: lp.linear(x, q), lambda x: lp.add(x, 2, out=x)
    expected = [lp.asnumpy(call(make(VALUES))) for call in calls]
    arrays = [make(VALUES) for _ in calls]
    monkeypatch.setattr(Call, "__init__", None)
    found = [call(x) for call, x in zip(calls, arrays, strict=True)]
    monkeypatch.undo()
    for x, wanted in zip(found, expected, strict=True):
        assert_same(lp.asnumpy(x), wanted)


@pytest.mark.parametrize("make", KINDS)
def test_every_overlap_is_found_after_a_call_without_one(make):
    memory = make(np.arange(40, dtype="f4"))
    for start in range(33):
        lp.neg(make(np.ones(8, "f4")), out=make(np.ones(8, "f4")))
        x, out = memory[16:24], memory[start : start + 8]
        if 0 < abs(start - 16) < 8:
            with pytest.raises(ValueError, match="overlaps"):
                lp.neg(x, out=out)
        else:
            expected = -lp.asnumpy(x)
            assert_same(lp.asnumpy(lp.neg(x, out=out)), expected)


def test_what_a_tensors_layout_does_not_show_is_looked_at_again():
    x = torch.tensor(VALUES)
    pair = torch.complex(x, x)
    assert_same(lp.neg(pair.imag).numpy(), -VALUES)
    assert_same(lp.neg(pair.conj().imag).numpy(), VALUES)
    with torch.no_grad():
        lp.neg(x), lp.neg(x.clone().requires_grad_())
    with pytest.raises(ValueError, match="requires a gradient"):
        lp.neg(x.clone().requires_grad_())
    with torch.autograd.forward_ad.dual_level(), pytest.raises(ValueError, match="gradient"):
        lp.neg(torch.autograd.forward_ad.make_dual(x, x))
    with pytest.raises(TypeError, match="vmap"):
        torch.vmap(lambda _: lp.neg(x))(x)
    for other, cause in (x.to_sparse(), "layout"), (x.to("meta"), "meta"):
        with pytest.raises(lp.LowpError, match=cause):
            lp.neg(other)
    out = torch.empty_like(x)
    for version in 1, 2:
        assert lp.neg(x, out=out)._version == version


def test_numpys_copies_are_made_again():
    for x in VALUES.astype(">f4"), np.frombuffer(b" " + VALUES.tobytes(), "f4", offset=1):
        for _ in range(2):
            assert_same(lp.neg(x).ravel(), -VALUES.ravel())


def test_other_settings_get_another_plan(launches):
    for shape in "cpu", "gpu", "cpu":
        with overridden(launch_shape=shape):
            lp.neg(VALUES), lp.neg(VALUES)
        assert [launch.kernel.name for launch in launches[-2:]] == [f"neg_f32_{shape}"] * 2


def test_threads_share_a_plan_but_not_its_arguments():
    def work(k):
        x = torch.full((300, 256), float(k))
        return all(lp.scale(x, k).unique().tolist() == [k * k] for _ in range(50))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(8)))


def test_torch_keeps_its_threads():
    """They sleep through a large call, in a parallel region that has to end."""
    x, threads = torch.ones(1 << 18), torch.get_num_threads()
    for _ in range(3):
        assert lp.neg(x + x).sum() == -(1 << 19)
    assert (ctypes.CDLL(None).omp_get_level(), torch.get_num_threads()) == (0, threads)


def test_a_thread_gets_no_team_that_torch_would_not_give_it():
    def threads_added():
        before = set(os.listdir("/proc/self/task"))
        lp.neg(x)
        return set(os.listdir("/proc/self/task")) - before

    x, threads = torch.ones(1 << 18), torch.get_num_threads()
    lp.neg(x)
    torch.set_num_threads(1)
    try:
        with ThreadPoolExecutor(1) as pool:
            assert not pool.submit(threads_added).result()
    finally:
        torch.set_num_threads(threads)


def test_quantized_weights_of_one_layout_are_told_apart():
    x = dpnp.ones(32, dtype="f4")
    for factor in 1, 2, 4:
        q = lp.quantize(dpnp.asarray(VALUES * factor), "int8", scale=float(factor))
        assert_same(lp.asnumpy(lp.dequantize(q)), VALUES * factor)
        assert_same(lp.asnumpy(lp.linear(x, q)), VALUES.sum(axis=1) * factor)


def test_overlap_writability_and_queues_are_looked_at_again():
    x, out, both = (dpnp.ones(n, dtype="f4") for n in (8, 8, 12))
    lp.add(x, x, out=out), lp.add(x, x, out=out)
    with pytest.raises(ValueError, match="overlaps"):
        lp.add(x, both[:8], out=both[4:])
    with pytest.raises(ValueError, match="different queues"):
        lp.add(x, x.to_device(dpctl.SyclQueue(x.sycl_context, x.sycl_device)), out=out)
    out.flags.writable = False
    with pytest.raises(ValueError, match="read-only"):
        lp.add(x, x, out=out)


def test_a_product_in_place_copies_its_input_each_time():
    x, w = dpnp.asarray(VALUES), dpnp.asarray(np.eye(32, dtype="f4")[::-1])
    for _ in range(3):
        lp.linear(x, w, out=x)
    assert_same(lp.asnumpy(x), VALUES[:, ::-1])


def test_a_result_keeps_its_inputs_sort_of_memory():
    for usm_type in ["device", "shared", "host"] * 2:
        assert lp.neg(dpnp.ones(8, dtype="f4", usm_type=usm_type)).usm_type == usm_type


def test_dpnp_reads_a_dropped_small_result_before_it_is_written_again():
    x, busy, sums = dpnp.ones(77, dtype="f4"), dpnp.ones(1 << 21, dtype="f4"), []
    for k in range(100):
        y = lp.scale(x, k)
        lp.synchronize()
        dpnp.sin(busy)
        sums.append(y + 1)
        del y
        lp.scale(x, -1), lp.asarray(np.zeros(77, "f4"))
    assert [set(lp.asnumpy(s).tolist()) for s in sums] == [{k + 1} for k in range(100)]


@pytest.mark.parametrize("size", [8, 1 << 21])
def test_a_result_owns_its_memory(size):
    """Otherwise dpnp's kernels take the GIL to let go of it, which can deadlock with oneMKL."""
    assert lp.neg(dpnp.ones(size, dtype="f4")).get_array().usm_data.reference_obj is None


def address(x):
    return x.get_array().usm_data._pointer


def test_a_large_result_takes_the_memory_of_one_that_was_dropped():
    x = dpnp.ones(1 << 18, dtype="f4")
    lp.release_memory()
    first = address(lp.neg(x))
    lp.synchronize()
    # Had it been freed, this would be likely to get it.
    other = dpnp.empty_like(x)
    assert address(lp.neg(x)) == first != address(other)
    lp.release_memory()
    assert not recycling.device_blocks


def test_what_is_kept_is_bounded_over_all_queues(monkeypatch):
    monkeypatch.setattr(recycling, "DEVICE_SIZES", range(1 << 17, (1 << 20) + 1))
    device = dpnp.ones(1).sycl_queue
    for _ in range(5):
        queue = dpctl.SyclQueue(device.sycl_context, device.sycl_device)
        assert lp.neg(dpnp.ones(1 << 18, dtype="f4", sycl_queue=queue)).sycl_queue == queue
    assert sum(block.nbytes for _, block in recycling.device_blocks) == 2 << 20


HOLDERS = {
    "a view": lambda y: y[5:],
    "an Array": lp.asarray,
    "DLPack": dpnp.from_dlpack,
    "its memory": lambda y: dpctl.memory.MemoryUSMDevice(y.get_array().usm_data),
    "its interface": lambda y: dpctl.memory.as_usm_memory(y.get_array()),
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_memory_that_anything_holds_is_not_used_again(holder):
    x = dpnp.ones(1 << 18, dtype="f4")
    y = lp.neg(x)
    first, kept = address(y), HOLDERS[holder](y)
    del y
    for _ in range(10):
        lp.synchronize()
        assert address(lp.neg(x)) != first
    del kept


def test_dpnp_reads_a_dropped_large_result_on_another_queue_before_it_is_written_again():
    x, sums = dpnp.ones(1 << 16, dtype="f4"), []
    queue = dpctl.SyclQueue(x.sycl_context, x.sycl_device)
    busy = dpnp.ones(1 << 21, dtype="f4", sycl_queue=queue)
    for k in range(30):
        y = lp.scale(x, k)
        lp.synchronize(x.sycl_queue)
        dpnp.sin(busy)
        sums.append(y.to_device(queue) + 1)
        del y
        lp.scale(x, -1)
    assert [set(lp.asnumpy(s).tolist()) for s in sums] == [{k + 1} for k in range(30)]
