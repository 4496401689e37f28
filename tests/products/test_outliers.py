"""The products' NMSE of 1e-8 on activations that are far from Gaussian."""

import numpy as np
import pytest
import torch
from product_cases import GGML, nmse, normal
from transformers import AutoModelForCausalLM, AutoTokenizer

import lowp_sycl as lp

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
