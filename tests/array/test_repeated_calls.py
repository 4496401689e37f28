"""A call that has been made before: its plan is reused, but not what may have changed."""

import dpctl
import dpnp
import numpy as np
import pytest
from toolkit import assert_same

import lowp_sycl as lp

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
