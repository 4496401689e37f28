"""With importance= or hessian=, the loss that was asked for is never above plain rounding's."""

import zlib

import numpy as np
import pytest

import lowp_sycl as lp
from lowp_sycl.quant.formats import FORMATS

#: (format, options) in which each row has its own scales, and in which rows share theirs.
BY_ROW = [(name, {}) for name, fmt in FORMATS.items() if fmt.element and fmt.block_size]
BY_ROW += [(f"{name}:32", {}) for name, fmt in FORMATS.items() if not fmt.block_size]
BY_ROW += [
    ("int4:32", {"scale_mode": "signed"}),
    ("uint4:32", {"symmetric": False}),
    ("int8:48", {"symmetric": False, "scale_dtype": "bfloat16"}),
    ("int8", {"axis": 0, "scale_dtype": "float16"}),
    ("mxfp4", {"scale_mode": "rceil"}),
]
SHARED = [("int4", {}), ("int8", {"axis": 1}), ("int4:5x32", {}), ("mxfp4", {"axis": 0})]
GGML = [(name, {}) for name, f in FORMATS.items() if f.ggml_type and not f.needs_importance]


def awkward_weights(random, columns, plain):
    """Rows of each kind. `plain` gives the values of plain rounding."""
    w = random.normal(size=(12, columns)).astype("f4")
    w[2:4] *= 1e-6
    w[2:5, 32:64] = 0
    w[5] *= random.random(columns) < 0.05
    w[6] = np.round(w[6])
    w[7] = w[7, 0]
    w[8] *= np.repeat(10 ** random.uniform(-6, 0, columns // 16), 16)
    w[9, random.integers(columns)] = 300
    w[10] = np.abs(w[10]) + 5
    w[11, 5] = 0
    # On the grid, and nearly so.
    w[:2] = plain(w)[:2]
    w[1] *= 1 + 1e-5 * random.normal(size=columns)
    return w


def awkward_hessians(random, columns):
    """Of correlated activations, of fewer samples than columns, with dead columns and with a
    huge one."""
    a = random.normal(size=(600, 8)) @ random.normal(size=(8, columns))
    a = (a + random.normal(size=a.shape)) * np.exp(random.normal(size=columns))
    huge = np.where(np.arange(columns) == 5, 1e6, 1)
    for x in a, a[:3], a * (random.random(columns) < 0.5), a * huge:
        yield (x.T @ x / len(x)).astype("f4")


def losses(w, q, h):
    e = lp.dequantize(q).astype("f8") - w
    return np.sum(e @ h.astype("f8") * e, axis=-1)


def assert_never_worse(w, name, options, argument, h, by_row, device=None):
    given, h = (h, h) if argument == "hessian" else (h.diagonal(), np.diag(h.diagonal()))
    plain = lp.quantize(w, name, device=device, **options)
    found = lp.quantize(w, name, device=device, **options, **{argument: given})
    # The kernels compare sums in float32, whose errors follow the size of the terms.
    most = losses(w, plain, h) + 1e-4 * losses(w, plain, np.diag(h.diagonal()))
    excess = losses(w, found, h) - most
    assert (excess if by_row else excess.sum()).max() <= 0


def cases(formats, argument):
    return [pytest.param(*f, argument, id=f"{f[0]}-{f[1]}-{argument}") for f in formats]


# With importance, ggml's formats have ggml's bytes, whatever their loss.
@pytest.mark.parametrize(
    ("name", "options", "argument"),
    cases(BY_ROW + SHARED, "importance") + cases(BY_ROW + SHARED + GGML, "hessian"),
)
def test_awkward_weights(name, options, argument):
    random = np.random.default_rng(zlib.crc32(name.encode()))
    columns, by_row = 512 if (name, options) in GGML else 96, (name, options) not in SHARED

    def plain(w):
        return lp.dequantize(lp.quantize(w, name, **options))

    for h in awkward_hessians(random, columns):
        w = awkward_weights(random, columns, plain)
        for weights in w, plain(w), w * np.float32(1e-25):
            assert_never_worse(weights, name, options, argument, h, by_row)


@pytest.mark.parametrize("name", ["iq1_s", "iq2_xxs"])
def test_a_format_that_needs_importance_is_no_worse_than_with_that(name):
    random = np.random.default_rng(3)
    h = np.eye(512, dtype="f4") + 1
    options = {"importance": h.diagonal()}
    w = awkward_weights(random, 512, lambda w: lp.dequantize(lp.quantize(w, name, **options)))
    plain, fed = lp.quantize(w, name, **options), lp.quantize(w, name, hessian=h)
    assert (losses(w, fed, h) <= losses(w, plain, h) * (1 + 1e-4)).all()


@pytest.mark.parametrize(
    ("shape", "name", "options"),
    [
        ((2, 7, 40), "uint4:16", {"symmetric": False}),
        ((2, 7, 40), "int4:3x16", {}),
        ((2, 7, 40), "int4", {"axis": 1, "block_size": 3}),
        ((2, 7, 40), "int4", {"axis": 0}),
        ((2, 7, 40), "int4", {"axis": 0, "block_size": 1}),
        ((2, 7, 40), "int8", {"scale": 0.25}),
    ],
)
def test_rows_that_share_scales_fall_back_together(shape, name, options, device):
    """The first matrix lies on the grid. Feedback still improves the second."""
    random = np.random.default_rng(4)
    w, h = random.normal(size=shape).astype("f4"), next(awkward_hessians(random, shape[-1]))
    w[0] = lp.dequantize(lp.quantize(w, name, **options))[0]
    plain = lp.quantize(w, name, **options)
    fed = lp.quantize(w, name, hessian=h, device=device, **options)
    before, after = (losses(w, q, h).sum(1) for q in (plain, fed))
    assert after[0] <= before[0] * (1 + 1e-4) and after[1] < 0.9 * before[1]


@pytest.mark.parametrize("shape", [(5, 33), (33,)])
def test_rows_that_end_inside_a_byte(shape, device):
    random = np.random.default_rng(5)
    w = lp.dequantize(lp.quantize(random.normal(size=shape).astype("f4"), "int4:16"))
    h = next(awkward_hessians(random, 33))
    assert_never_worse(w, "int4:16", {}, "hessian", h, by_row=False, device=device)


def test_a_block_of_zeros_does_not_cost_tiny_weights_their_gain(device):
    random = np.random.default_rng(6)
    w, h = random.normal(size=(8, 128)).astype("f4") * 1e-6, next(awkward_hessians(random, 128))
    w[:, 32:64] = 0
    plain, fed = lp.quantize(w, "int8:32"), lp.quantize(w, "int8:32", hessian=h, device=device)
    assert losses(w, fed, h).sum() < 0.5 * losses(w, plain, h).sum()
