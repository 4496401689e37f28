"""Large batches of bfloat16, which go to the GEMM of torch on a processor that has that type."""

import pytest
import torch

import lowp_sycl as lp
from lowp_sycl import nn
from lowp_sycl.nn import gemm
from lowp_sycl.runtime.context import overridden

FORMATS = [
    ("q4_k", {}),
    ("int4", {"axis": 1, "block_size": 64, "scale_dtype": "bfloat16"}),
    ("uint8", {"axis": 0, "symmetric": False}),
    ("float8_e4m3fn", {"block_size": (16, 128)}),
    ("nvfp4", {}),
]


@pytest.fixture(autouse=True)
def has_bfloat16(monkeypatch):
    monkeypatch.setattr(gemm, "cpu_multiplies_bfloat16", lambda: True)


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).bfloat16()


def nmse(found, exact):
    return ((found.double() - exact).square().sum() / exact.square().sum()).item()


@pytest.mark.parametrize(("format", "options"), FORMATS)
def test_it_gives_the_bits_of_a_float_layer_with_the_same_values(format, options, launches):
    layer = nn.Linear(lp.quantize(normal(70, 256), format, **options), normal(70))
    weight, gradient = layer.weight.dequantize(), normal(2, 150, 70)
    x, twin = (normal(2, 150, 256).requires_grad_() for _ in range(2))
    expected = torch.nn.functional.linear(twin, weight, layer.bias)
    expected.backward(gradient)
    launches.clear()
    with torch.no_grad():
        assert torch.equal(layer(x), expected)
    layer(x).backward(gradient)
    assert torch.equal(x.grad, twin.grad)
    assert launches
    assert not any("linear" in launch.kernel.name for launch in launches)


@pytest.mark.parametrize(("format", "options"), FORMATS)
def test_a_large_matrix_is_decoded_in_parts(format, options, monkeypatch):
    monkeypatch.setattr(gemm, "TILE_ELEMENTS", 20 * 256)
    layer = nn.Linear(lp.quantize(normal(70, 256), format, **options), normal(70))
    weight, gradient = layer.weight.dequantize().double(), normal(300, 70)
    y = layer(x := normal(300, 256).requires_grad_())
    y.backward(gradient)
    # Rounding to bfloat16 leaves 2.7e-6. Each part of a gradient is rounded, and then their sum.
    assert nmse(y, x.double() @ weight.T + layer.bias) < 3.5e-6
    assert nmse(x.grad, gradient.double() @ weight) < 7e-6
    assert y.dtype == x.grad.dtype == torch.bfloat16


def test_other_calls_keep_the_exact_weights(monkeypatch):
    layer, x = nn.Linear(q := lp.quantize(normal(70, 256), "q4_k")), normal(300, 256)
    assert not torch.equal(layer(x), lp.linear(x, q))
    for other in x[:255], x.float(), x.half():
        assert torch.equal(layer(other), lp.linear(other, q))
    with overridden(deterministic=True):
        assert torch.equal(layer(x)[:3], layer(x[:3]))
    monkeypatch.setattr(gemm, "cpu_multiplies_bfloat16", lambda: False)
    assert torch.equal(layer(x), lp.linear(x, q))


def test_a_wrong_shape_is_named():
    with pytest.raises(lp.LowpValueError, match="last axes must be equal"):
        nn.Linear(lp.quantize(normal(70, 256), "q4_k"))(normal(600, 128))
