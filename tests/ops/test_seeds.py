"""Seeds in arrays, and lp.next_seed."""

import dpctl
import dpnp
import numpy as np
import pytest
import torch
from row_checks import normal
from toolkit import assert_same

import lowp_sycl as lp


def cast(x, seed):
    return lp.cast(x, "float8_e5m2", rounding="stochastic", seed=seed)


def quantize(x, seed, name):
    return lp.dequantize(lp.quantize(x, name, rounding="stochastic", seed=seed))


ROUNDERS = {
    "cast": cast,
    "a cast of float64": lambda x, seed: cast(lp.cast(x.T, "float64"), seed),
    "int4": lambda x, seed: quantize(x, seed, "int4:32"),
    "mxfp4": lambda x, seed: quantize(x, seed, "mxfp4"),
    "fused, as an argument": lp.fuse(lambda x, seed: cast(x * 3, seed)),
    "fused, from outside": lambda x, seed: lp.fuse(lambda a: cast(a * 3, seed))(x),
}
X = normal((5, 64), "f4")


@pytest.mark.parametrize("name", ROUNDERS)
def test_a_number_gives_the_same_bits_in_an_array(name, shape):
    x, rounded = lp.asarray(X), ROUNDERS[name]
    large = 0xFEDCBA9876543210
    for number, dtype in (
        (large, "u8"),
        (large, "i8"),
        (7, "i4"),
        (2**32 - 1, "u4"),
        (2**64 - 1, "i1"),
    ):
        seeds = lp.asarray(np.array([0, number], "u8").astype(dtype))
        assert_same(lp.asnumpy(rounded(x, seeds[1:])), lp.asnumpy(rounded(x, number)))


def test_a_seed_may_be_of_any_kind_and_does_not_change_the_kind_of_the_result():
    kinds = np.array(7), np.array([7]), torch.tensor([7]), dpnp.asarray(7), lp.full(1, 7, "int32")
    for seed in kinds:
        assert type(cast(X, seed)) is np.ndarray
        assert_same(cast(X, seed), cast(X, 7))


@pytest.mark.parametrize("name", ROUNDERS)
def test_each_replay_has_fresh_noise(name, shape):
    x, seed, rounded = lp.asarray(X), lp.full(1, 7, "int64"), ROUNDERS[name]
    with lp.record() as step:
        y = rounded(x, lp.next_seed(seed))
    for number in 9, 10:
        step()
        assert_same(lp.asnumpy(y), lp.asnumpy(rounded(x, number)))
    assert lp.asnumpy(y).tobytes() != lp.asnumpy(rounded(x, 9)).tobytes()


def test_replayed_updates_below_half_a_step_add_up():
    w, seed = lp.full(4096, 1, "bfloat16"), lp.zeros((), "uint64")
    with lp.record() as step:
        exact = lp.cast(w, "float32") + 2.0**-12
        lp.cast(exact, "bfloat16", rounding="stochastic", seed=lp.next_seed(seed), out=w)
    for _ in range(199):
        step()
    assert float(w.mean()) == pytest.approx(1 + 200 * 2.0**-12, abs=1e-3)
    assert float((w == 1).sum()) < 0.01 * w.size


@pytest.mark.parametrize("dtype", ["u1", "i2", "i4", "u8"])
def test_next_seed_carries_and_wraps_around_within_its_element(dtype, device):
    for start in 0, 255, 2**32 - 1, 2**64 - 1:
        host = np.array([5, start, 5], "u8").astype(dtype)
        seeds = lp.asarray(host, device=device)
        lp.next_seed(seeds[1])
        assert_same(lp.asnumpy(seeds), host + np.array([0, 1, 0], dtype))
    assert lp.next_seed(np.array([3], dtype)).tolist() == [4]


@pytest.mark.parametrize("name", ["cast", "int4", "fused, as an argument", "fused, from outside"])
def test_a_bad_seed_is_refused(name):
    x = lp.asarray(X)
    for seed in lp.zeros(1, "float32"), lp.zeros(2, "int32"), lp.zeros(0, "int64"):
        for call in lambda s: ROUNDERS[name](x, s), lp.next_seed:
            with pytest.raises(
                lp.LowpTypeError, match="seed must be an integer or an array of one"
            ):
                call(seed)
    queue = dpctl.SyclQueue(x.device.sycl_context, x.device.sycl_device)
    with pytest.raises(lp.LowpValueError, match="different queues"):
        ROUNDERS[name](x, lp.zeros(1, "int32", device=queue))


def test_a_fused_function_cannot_compute_its_seed():
    with pytest.raises(lp.LowpTypeError, match="computed in the fused function"):
        lp.fuse(lambda x: cast(x, lp.cast(x, "int16")))(X)
