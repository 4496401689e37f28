"""The layouts and the arithmetic of the emulator's matrix instruction, against NumPy."""

from typing import NamedTuple

import ml_dtypes
import numpy as np
import pytest
from launcher import NOT_BUILT, Launch, outcomes
from toolkit import assert_same

pytestmark = [pytest.mark.rig, pytest.mark.parametrize("width", [8, 16])]

DTYPES = np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16)
GROUPS, GROUP_SIZE, STEPS = 10, 32, 3


class Product(NamedTuple):
    """A B + C for each sub-group, with a depth of 16 for each step."""

    a: np.ndarray
    b: np.ndarray
    c: np.ndarray

    def launch(self):
        count, _, width = self.b.shape
        tiles = self.a.reshape(count, 8, STEPS, 16).swapaxes(1, 2)
        buffers = [tiles.view("u2"), self.b.swapaxes(1, 2).view("u2"), self.c.swapaxes(1, 2)]
        return Launch(f"{self.a.dtype}_product_xmx{width}", buffers, STEPS, GROUPS, GROUP_SIZE)

    def flushed(self):
        smallest = ml_dtypes.finfo(self.a.dtype).smallest_normal
        a, b = (np.where(abs(x) < smallest, x * x.dtype.type(0), x) for x in (self.a, self.b))
        return Product(a, b, self.c)

    def in_stages(self, add=np.add):
        a, b, total = self.a.astype("f4"), self.b.astype("f4"), self.c
        with np.errstate(all="ignore"):
            for k in range(0, 16 * STEPS, 2):
                total = add(total, add(*(a[:, :, j, None] * b[:, None, j] for j in (k, k + 1))))
        return total


def add_toward_zero(x, y):
    """Knuth's two-sum gives the error of the nearest sum, and so the side that it lies on."""
    nearest = x + y
    part = nearest - x
    error = (x - (nearest - part)) + (y - part)
    is_too_large = np.sign(error) * np.sign(nearest) < 0
    return np.where(is_too_large, np.nextafter(nearest, np.float32(0)), nearest)


def random_product(dtype, width, scale_a=1.0, scale_b=1.0):
    rng, count = np.random.default_rng(width), GROUPS * GROUP_SIZE // width
    a, b, c = map(
        rng.standard_normal, [(count, 8, 16 * STEPS), (count, 16 * STEPS, width), (count, 8, width)]
    )
    c *= scale_a * scale_b
    return Product((a * scale_a).astype(dtype), (b * scale_b).astype(dtype), c.astype("f4"))


def with_subnormals(dtype, width):
    """Two products: most of A is subnormal in the first, and most of B in the second."""
    tiny = float(ml_dtypes.finfo(dtype).smallest_normal)
    return [random_product(dtype, width, *scales) for scales in ((tiny, 1024), (1024, tiny))]


def results(folder, products, width, *flags, **environment):
    launches = dict(enumerate(product.launch() for product in products))
    found = outcomes(folder, launches, "--matrix-units", width, *flags, **environment)
    return [outcome.result.swapaxes(1, 2) for outcome in found.values()]


@pytest.mark.parametrize("flags", [[], ["--reversed"]])
def test_each_stage_rounds_to_nearest(sub_group_modules, width, flags):
    products = [random_product(dtype, width) for dtype in DTYPES]
    for product, d in zip(
        products, results(sub_group_modules, products, width, *flags), strict=True
    ):
        a, b, c = (x.astype("f8") for x in product)
        np.testing.assert_allclose(d, a @ b + c, atol=2e-5)
        assert_same(d, product.in_stages())


def test_truncating_units_round_toward_zero(sub_group_modules, width):
    products = [random_product(dtype, width) for dtype in DTYPES]
    found = results(sub_group_modules, products, width, "--truncating")
    for product, d in zip(products, found, strict=True):
        assert_same(d, product.in_stages(add_toward_zero))
        assert (d != product.in_stages()).any()


def test_nan_and_infinity_follow_ieee(sub_group_modules, width):
    products = [random_product(dtype, width) for dtype in DTYPES]
    for a, b, c in products:
        a[0, 1, 2], a[1, 3, 5], b[1, 5, 0], b[2, 7, 3] = np.nan, np.inf, 0, -np.inf
        c[2, :, 3], c[3, 0, 0] = np.inf, np.nan
    for product, d in zip(products, results(sub_group_modules, products, width), strict=True):
        assert_same(d, product.in_stages())
        assert np.isnan(d[1, 3, 0]) and np.isinf(d[1, 3, 1:]).all()


@pytest.mark.parametrize(
    ("dtype", "fault", "flushes"),
    [(DTYPES[0], "", False), (DTYPES[0], "flush", True), (DTYPES[1], "", True)],
)
def test_subnormal_inputs(sub_group_modules, width, dtype, fault, flushes):
    products = with_subnormals(dtype, width)
    found = results(sub_group_modules, products, width, LOWP_RIG_MATRIX_FAULT=fault)
    for product, d in zip(products, found, strict=True):
        kept, flushed = product.in_stages(), product.flushed().in_stages()
        assert_same(d, flushed if flushes else kept)
        assert (kept != flushed).any()


@pytest.mark.parametrize("flags", [[], ["--reversed"]])
def test_the_late_fault_spares_eight_groups(sub_group_modules, width, flags):
    product = random_product(DTYPES[0], width)
    (d,) = results(sub_group_modules, [product], width, *flags, LOWP_RIG_MATRIX_FAULT="late")
    right, late = product.in_stages(), 8 * GROUP_SIZE // width
    assert_same(d[:late], right[:late])
    np.testing.assert_allclose((d - right)[late:], 0.01 * (right - product.c)[late:], atol=2e-5)


def test_the_build_fault_refuses_only_products(sub_group_modules, width):
    launches = {
        "product": random_product(DTYPES[0], width).launch(),
        "block_read": Launch(f"different_pointers_xmx{width}", [np.ones(128, "u4")]),
    }
    flags = "--matrix-units", width
    found = outcomes(sub_group_modules, launches, *flags, LOWP_RIG_MATRIX_FAULT="build")
    assert found["product"].result == NOT_BUILT and (found["block_read"].result == 1).all()
