"""The products' NMSE of 1e-8 on activations that are far from Gaussian."""

import numpy as np
import pytest
import torch
from product_cases import GGML, nmse, normal
from transformers import AutoModelForCausalLM, AutoTokenizer

import lowp_sycl as lp
from lowp_sycl.runtime.context import overridden

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
#: Those that round the activations, in each of their kernels' ways.
ROUNDING = ["q8_0", "q4_0", "q4_1", "q4_k", "q6_k", "iq4_nl", "int8:32", "int4:128", "nvfp4"]


def assert_each_row_is_exact(x, w):
    exact = x.astype("f8") @ lp.dequantize(w).T.astype("f8")
    for y, wanted in zip(lp.linear(x, w), exact, strict=True):
        assert nmse(y, wanted) <= 1e-8


@pytest.mark.parametrize("name", ROUNDING)
@pytest.mark.parametrize(("weight", "outlier"), [(0.02, 1000), (0, 30), (0, 3e6), (1e-4, -7e5)])
def test_outliers_that_meet_small_weights(name, weight, outlier, shape):
    values, x = normal((64, 2048)), normal((5, 2048), seed=1)
    values[:, 7::256] *= weight
    x[:, 7::256] = outlier
    assert_each_row_is_exact(x, lp.quantize(values, name))


@pytest.mark.parametrize("name", ROUNDING)
def test_outliers_in_every_few_columns(name, shape):
    values, x = normal((48, 1024)), normal((3, 1024), seed=1)
    values[:, ::4], x[:, ::4] = 0, 1e5
    assert_each_row_is_exact(x, lp.quantize(values, name))


@pytest.mark.parametrize("name", ROUNDING)
@pytest.mark.parametrize("variant", ["gemv", "tiles"])
def test_rounding_errors_that_all_have_one_sign(name, variant):
    """The small values are all rounded one way, and positive weights add those errors up."""
    x = np.geomspace(1e-7, 1e-2, 40, dtype="f4")[:, None].repeat(4096, axis=1)
    x[:, ::64], x[:, 32::64] = 1, -1
    with overridden(launch_shape="cpu", variant=variant):
        assert_each_row_is_exact(x, lp.quantize(abs(normal((64, 4096))), name))


@pytest.mark.parametrize("weights", ["one large row", "equal rows", "few rows"])
@pytest.mark.parametrize("variant", ["gemv", "tiles"])
def test_results_whose_errors_do_not_average_out(weights, variant):
    """Among so many rows of x, some have sums that nearly cancel by chance."""
    values, x = normal((8 if weights == "few rows" else 64, 1024)), normal((3000, 1024), seed=1)
    if weights == "few rows":
        x = np.random.default_rng(1).standard_cauchy(x.shape).astype("f4")
    elif weights == "equal rows":
        values[:] = 1
        # A sum that is smaller still is not accurate in float32 either.
        x = x[abs(x.sum(axis=1)) > 0.5]
    else:
        values[7] *= 100
    with overridden(launch_shape="cpu", variant=variant):
        assert_each_row_is_exact(x, lp.quantize(values, "q8_0"))


@pytest.mark.parametrize("name", GGML)
@pytest.mark.slow
def test_heavy_tails(name, shape):
    x = np.random.default_rng(3).standard_cauchy((3, 512)).astype("f4") ** 3
    w = lp.quantize(normal((32, 512)), name, importance=np.ones(512, "f4"))
    assert_each_row_is_exact(x, w)


@pytest.fixture(scope="module")
def real_layers():
    """The weights of each of the model's projections, and their activations for 13 tokens."""
    model, layers = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32), []

    def note(module, inputs, _):
        layers.append((module.weight.detach().numpy(), inputs[0][0].numpy()))

    for module in model.model.layers.modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_hook(note)
    with torch.no_grad():
        model(
            **AutoTokenizer.from_pretrained(MODEL)(
                "The capital of France is Paris, and that of Italy is Rome", return_tensors="pt"
            )
        )
    assert len(layers) == 210
    return layers


@pytest.mark.parametrize("name", ["q8_0", "q4_0"])
@pytest.mark.slow
def test_every_layer_of_a_real_model(real_layers, name, shape):
    for values, x in real_layers:
        w = lp.quantize(values, name)
        for rows in x[:6], x:
            assert_each_row_is_exact(rows, w)
