"""lp.quantize with importance= and hessian=, against searches and error feedback in float64."""

import numpy as np
import pytest
from quant_checks import assert_equal

import lowp_sycl as lp
from lowp_sycl.dtypes.formats import DTYPES
from lowp_sycl.ops.operand import Operand, dense_strides, upload
from lowp_sycl.ops.plan import Plan
from lowp_sycl.quant import api, feedback, hessian
from lowp_sycl.quant.format import Options
from lowp_sycl.quant.formats import FORMATS
from lowp_sycl.runtime.context import context_for

CODED = ["int4:32", "uint4:32", "int8", "int16", "float8_e4m3fn:8x64", "float4_e2m1fn:32"]
CODED += ["nvfp4", "mxfp4", "mxfp6_e3m2", "mxfp8_e5m2", "mxint8"]
GGML = [name for name, fmt in FORMATS.items() if fmt.ggml_type]


def problem(rows=20, columns=512, samples=2000):
    """Weights, and the Hessian of correlated activations whose columns differ in size."""
    random = np.random.default_rng(1)
    mixing = random.normal(size=(24, columns))
    a = random.normal(size=(samples, 24)) @ mixing + random.normal(size=(samples, columns))
    a *= np.exp(random.normal(size=columns) / 2)
    return random.normal(size=(rows, columns)).astype("f4"), (a.T @ a / samples).astype("f4")


def cost(w, q, h):
    e = lp.dequantize(q).astype("f8") - w
    return np.sum(e @ h * e)


@pytest.mark.parametrize("name", CODED)
def test_no_row_is_worse_with_importance(name, shape):
    w, h = problem(24, 128)
    weights = np.diag(h)
    signed = {"scale_mode": "signed"} if name.startswith("int") else {}
    plain, found = lp.quantize(w, name, **signed), lp.quantize(w, name, importance=weights)
    before, after = (((lp.dequantize(q) - w) ** 2 * weights).sum(1) for q in (plain, found))
    if ":32" in name or "mx" in name or "nv" in name:
        assert (after <= before * (1 + 1e-5)).all()
    assert after.sum() <= before.sum() * (0.9 if name in ("int4:32", "uint4:32", "nvfp4") else 1)


@pytest.mark.parametrize(
    "layout",
    [
        {},
        {"axis": 0},
        {"axis": 1},
        {"axis": 2},
        {"axis": 1, "block_size": 4},
        {"axis": 2, "block_size": 8},
        {"block_size": (4, 8)},
    ],
)
def test_each_scale_is_the_best_trial(layout, device):
    random = np.random.default_rng(2)
    x = random.normal(size=(3, 10, 21)).astype("f4")
    weights = random.random((3, 21)).astype("f4")
    weights /= weights.max(1, keepdims=True)
    q = lp.quantize(x, "int4", importance=weights, device=device, **layout)
    numbers = np.arange(1, q.scale.size + 1, dtype="f4").reshape(q.scale.shape)
    owners = lp.dequantize(
        lp.Quantized.from_codes(np.ones(x.shape, "i1"), "int4", numbers, **layout)
    )
    errors, each = (lp.dequantize(q) - x) ** 2, np.broadcast_to(weights[:, None], x.shape)
    for number in numbers.flat:
        own = owners == number
        values = x[own].astype("f8")
        stretches = [1, *np.geomspace(0.4 if own.sum() > 256 else 0.66, 1.25, 30)]
        signed = values[np.abs(values).argmax()] / -8 * np.array(stretches)
        scales = np.array([np.abs(values).max() / 7, *signed])[:, None]
        trials = (np.clip(np.rint(values / scales), -8, 7) * scales - values) ** 2 @ each[own]
        assert errors[own] @ each[own] == pytest.approx(trials.min(), rel=1e-3, abs=1e-9)


def test_signed_scales_use_the_lowest_code(device):
    x = np.array([[8, -3, 1, 7], [-4, 2, 3.5, 0], [0, 0, 0, 0]], "f4")
    q = lp.quantize(x, "int4", axis=0, scale_mode="signed", device=device)
    assert q.scale.tolist() == [-1, 0.5, 1]
    assert lp.dequantize(q).tolist() == x.tolist()
    assert lp.linear(np.ones(4, "f4"), q).tolist() == x.sum(1).tolist()


def test_the_codes_are_those_of_gptq_under_the_same_scales(device, replan):
    replan(feedback, "_BAND_WEIGHTS", {"cpu": 16 * 150, "gpu": 16 * 150})
    w, h = problem(37, 150)
    q = lp.quantize(w, "int4", axis=0, hessian=h, device=device)
    h = h.astype("f8")
    h += np.diag(hessian.OWN_DAMPING * np.diag(h) + hessian.MEAN_DAMPING * np.diag(h).mean())
    rest, inverse, codes = w.astype("f8"), np.linalg.inv(h), np.zeros(w.shape)
    for column in np.argsort(-np.diag(h)):
        codes[:, column] = np.clip(np.rint(rest[:, column] / q.scale), -8, 7)
        share = inverse[column] / inverse[column, column]
        rest -= np.outer(rest[:, column] - codes[:, column] * q.scale, share)
        inverse -= np.outer(inverse[:, column], share)
    # One value within rounding of a midpoint would change the rest of its row.
    assert (q.codes().astype("i1") == codes).all(axis=1).sum() >= 36


def test_scales_are_chosen_for_what_feedback_cannot_make_up_for(device):
    w, h = problem(40, 150)
    q, h = lp.quantize(w, "int4:30", hessian=h, device=device), h.astype("f8")
    h += np.diag(hessian.OWN_DAMPING * np.diag(h) + hessian.MEAN_DAMPING * np.diag(h).mean())
    order, costs = np.argsort(-np.diag(h)), np.zeros(150)
    for turn, column in enumerate(order):
        costs[column] = 1 / np.linalg.inv(h[np.ix_(order[turn:], order[turn:])])[0, 0]
    assert (q.scale == lp.quantize(w, "int4:30", importance=costs).scale).mean() > 0.98
    assert (q.scale == lp.quantize(w, "int4:30", importance=np.diag(h)).scale).mean() < 0.9


@pytest.mark.parametrize("name", CODED + GGML)
def test_feedback_lowers_the_error_of_the_product(name):
    w, h = problem()
    weighted, fed = lp.quantize(w, name, importance=np.diag(h)), lp.quantize(w, name, hessian=h)
    assert (fed.format, fed.nbytes) == (weighted.format, weighted.nbytes)
    assert cost(w, fed, h) < (0.5 if FORMATS[fed.format].has_levels else 0.8) * cost(w, weighted, h)


@pytest.mark.parametrize("name", ["uint4:32", "nvfp4", "q3_k", "tq1_0"])
def test_every_device_and_shape_gives_the_same(name, device):
    w, h = problem()
    w = w.astype("f2").reshape(2, 10, 512)[:, ::-1]
    assert_equal(
        lp.quantize(w, name, hessian=h, device=device),
        lp.quantize(w.astype("f4"), name, hessian=h.astype("f8"), device="pocl"),
    )


@pytest.mark.parametrize("name", ["int4:32", "q4_k"])
def test_awkward_matrices_give_a_good_result(name):
    w, h = problem(columns=256)
    expected = cost(w, lp.quantize(w, name, hessian=h), h)
    for factor in 2.0**-100, 2.0**100:
        assert cost(w, lp.quantize(w, name, hessian=h * factor), h) == pytest.approx(expected, 0.05)
    dead, outlier = h.copy(), h.copy()
    dead[:70] = dead[:, :70] = 0
    outlier[5] *= 1e6
    outlier[:, 5] *= 1e6
    singular = problem(columns=256, samples=3)[1]
    for matrix in dead, outlier, singular, singular.astype("f2"), h.astype("bfloat16"):
        q, matrix = lp.quantize(w, name, hessian=matrix), matrix.astype("f8")
        assert cost(w, q, matrix) < cost(w, lp.quantize(w, name), matrix)
        assert lp.error(w, q).snr_db > 12
    assert lp.error(w, lp.quantize(w, name, hessian=h * 0)).snr_db > 20


def test_a_given_scale_stays():
    w, h = problem(4, 32)
    q = lp.quantize(w, "int8", scale=0.25, hessian=h)
    assert q.scale == 0.25 and cost(w, q, h) < cost(w, lp.quantize(w, "int8", scale=0.25), h)
    assert lp.quantize(w, "nvfp4", tensor_scale=0.5, hessian=h).tensor_scale == 0.5
    assert lp.quantize(w[:0], "int8", hessian=h).shape == (0, 32)


@pytest.mark.parametrize("name", ["int4:32", "mxfp4", "nvfp4", "q4_0", "tq1_0"])
def test_a_bad_value_is_named(name):
    w, h = problem(4)
    w[2, 300] = np.nan
    with pytest.raises(lp.LowpValueError, match=r"x\[2, 300\] is (nan|NaN)"):
        lp.quantize(w, name, hessian=h)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"hessian": np.full((4, 4), np.nan)}, r"hessian\[0, 0\] is nan"),
        ({"hessian": np.eye(3)}, "a row and a column for each column"),
        ({"hessian": np.ones(4)}, "square matrix"),
        ({"hessian": -np.eye(4)}, r"hessian\[0, 0\] is -1"),
        ({"hessian": 100 - 99 * np.eye(4)}, "negative eigenvalues"),
        ({"hessian": np.eye(4, dtype=int)}, "must hold floats"),
        ({"hessian": np.eye(4), "importance": np.ones(4)}, "serves as it"),
        ({"hessian": np.eye(4), "rounding": "stochastic", "seed": 1}, "decides how"),
        ({"importance": np.ones(4), "scale": 1}, "scale is given"),
        ({"scale_mode": "signed", "symmetric": False}, "symmetric scales"),
        ({"tensor_scale": 1}, "is for nvfp4"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(lp.LowpError, match=message):
        lp.quantize(np.ones((2, 4), "f4"), "int8", **options)


def planned_launches(planner, *options, **operands):
    """(module, items) of each launch. The operands are (shape, dtype), and take no memory."""
    context = context_for(None)
    memory = upload(context, np.zeros(1, "f4")).memory
    given = {
        name: Operand(memory, 0, shape, dense_strides(shape), DTYPES[dtype])
        for name, (shape, dtype) in operands.items()
    }
    plan = Plan(context, given)
    launches, launch = [], plan.launch

    def note(stem, items, **arguments):
        launches.append((stem, items))
        launch(stem, items, **arguments)

    plan.launch = note
    planner(plan, *options)
    return launches


@pytest.mark.parametrize("rows", [585, 4096])
def test_a_gpus_launches_of_error_feedback_fill_it(rows, in_gpu_shape):
    """585 rows are one chunk of a model's file."""
    k, vector = 14336, ((14336,), "float32")
    launches = planned_launches(
        api._plan_quantize,
        FORMATS["q4_0"].layout((rows, k)),
        Options(),
        True,
        x=((rows, k), "float32"),
        importance=((1, k), "float32"),
        factor=((k, k), "float32"),
        columns=((k,), "uint32"),
        units=vector,
        diagonal=vector,
    )
    items = [n for stem, n in launches if stem in ("feedback_round", "feedback_spread")]
    assert min(items) >= 4096 and np.median(items) >= 32768


def test_a_gpu_factors_a_hessian_with_an_item_for_each_column(in_gpu_shape):
    k = 14336
    launches = planned_launches(
        hessian._plan_factor,
        hessian=((k, k), "float32"),
        columns=((k,), "uint32"),
        units=((k,), "float32"),
    )
    items = np.array([n for _, n in launches])
    # Only the last bands are narrow, since few columns are left there.
    assert len(items) < 460 and items.min() >= 64 and (items[:-130] >= 4096).all()
