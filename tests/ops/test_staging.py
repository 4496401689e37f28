"""Copies between layouts, in tiles and element by element."""

import itertools

import numpy as np
import pytest
from toolkit import assert_same

import lowp_sycl as lp
from lowp_sycl.ops import staging
from lowp_sycl.runtime.context import overridden


def numbers(shape, dtype):
    return np.random.default_rng(0).integers(0, np.iinfo(dtype).max, shape, dtype)


def copied(x, device=None, out=None):
    return lp.cast(x, x.dtype, out=out, device=device)


@pytest.mark.parametrize("dtype", ["u1", "u2", "u4", "u8"])
def test_transposed_matrices_of_ragged_sizes(dtype, device):
    for rows, columns in itertools.product([3, 16, 17, 130, 257], repeat=2):
        x = numbers((columns + 2, rows + 3), dtype)[1:-1, 1:-2].T
        frame = np.zeros((rows + 2, columns + 5), dtype)
        copied(x, device, frame[1:-1, 3:-2])
        assert_same(frame, np.pad(x, [(1, 1), (3, 2)]))
        assert_same(copied(x[:, ::-1], device), x[:, ::-1])


def test_every_order_of_axes_on_either_side(device):
    x = numbers((17, 3, 18, 33), "u2")
    for order in itertools.permutations(range(4)):
        turned = x.transpose(order)
        assert_same(copied(turned, device), turned)
        out = np.zeros_like(x)
        copied(turned.copy(), device, out.transpose(order))
        assert_same(out, x)


@pytest.mark.parametrize("group", [32, 64, 512])
def test_tiles_in_work_groups_of_any_size(group, pocl):
    x = numbers((3, 300, 70), "u4").transpose(0, 2, 1)
    with overridden(launch_shape="gpu", max_work_group=group):
        assert_same(copied(x), x)
        assert_same(copied(x, pocl), x)


def test_which_kernels_serve_transposed_arrays(shape, launches):
    x = np.ones((64, 48), "f4")
    lp.neg(x.T)
    lp.neg(x.T, out=x.T)
    launched = [launch.kernel.name for launch in launches]
    assert launched == [f"{stem}_{shape}" for stem in ("transpose_u32", "neg_f32", "neg_f32")]


def test_a_transposed_input_in_parts(replan):
    replan(staging, "STAGED_ELEMENTS", 1 << 12)
    x = np.random.default_rng(0).normal(size=(70, 600)).astype("f4").T
    assert_same(lp.neg(x), -x)
    rounded = [lp.cast(v, "float16", rounding="stochastic", seed=1) for v in (x, x.copy())]
    assert_same(*rounded)
