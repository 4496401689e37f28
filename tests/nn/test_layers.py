"""nn.Linear, nn.Embedding and nn.fake_quantize, against torch on the decoded weights."""

import copy
import gc
import io
import re

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from toolkit import ROOT
from torch.testing import assert_close
from torch_tools import assert_equal, normal

import lowp_sycl as lp
from lowp_sycl import nn
from lowp_sycl.products import planners

FORMATS = {
    "q4_0": {},
    "nvfp4": {},
    "uint4:32": {"symmetric": False, "scale_dtype": "bfloat16"},
    "float8_e4m3fn:4x32": {},
}
#: lp.linear keeps 15 bits of the activations.
CLOSE = {"rtol": 1e-3, "atol": 2e-3}
IDS = torch.tensor([[3, 0, 9], [1, 1, 2]])


def weight(name="q4_0"):
    return lp.quantize(normal(10, 64), name, **FORMATS.get(name, {}))


def tied(q):
    model = torch.nn.Sequential(nn.Embedding(q), nn.Linear(q, normal(10)))
    model[1].weight = model[0].weight
    return model


@pytest.mark.parametrize("name", FORMATS)
def test_values_and_gradients(name, replan):
    replan(planners, "DECODED_WEIGHTS", 3 * 64)
    q, bias = weight(name), normal(10).requires_grad_()
    layer, x, gradient = nn.Linear(q, bias), normal(2, 3, 64).requires_grad_(), normal(2, 3, 10)
    y, expected = layer(x), F.linear(x, lp.dequantize(q), bias)
    assert_close(y, expected, **CLOSE)
    assert_close(
        torch.autograd.grad(y, [x, layer.bias], gradient),
        torch.autograd.grad(expected, [x, bias], gradient),
    )
    with torch.no_grad():
        assert_equal(layer(x), y.detach())
    assert_equal(nn.Embedding(q)(IDS), lp.dequantize(q)[IDS])


@pytest.mark.parametrize("shape", [(64,), (0, 64), (20, 64)])
@pytest.mark.parametrize("has_bias", [False, True])
def test_any_batch_in_bfloat16(shape, has_bias):
    q, x = weight(), normal(*shape, dtype=torch.bfloat16).requires_grad_()
    layer = nn.Linear(q, torch.zeros(10) if has_bias else None).bfloat16()
    y = layer(x)
    assert_close(y, (x.float() @ lp.dequantize(q).T).bfloat16(), rtol=0.02, atol=0.1)
    y.mul_(2).sum().backward()
    assert_close(x.grad, (2 * lp.dequantize(q).sum(0)).bfloat16().expand(shape))
    if has_bias:
        assert layer.bias.grad.tolist() == [2 * x.numel() // 64] * 10


def test_second_derivatives():
    q, x = weight(), normal(2, 64).requires_grad_()

    def curvature(function):
        (slope,) = torch.autograd.grad(function(x).square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.sum(), x)[0]

    expected = curvature(lambda x: F.linear(x, lp.dequantize(q)))
    assert_close(curvature(nn.Linear(q)), expected, rtol=1e-3, atol=1e-2)


def test_an_adapter_trains_beneath_a_layer():
    layer, adapter, x = nn.Linear(weight()), torch.nn.Linear(4, 64), normal(3, 4)
    optimizer = torch.optim.SGD(adapter.parameters(), 0.005)
    losses = []
    for _ in range(30):
        optimizer.zero_grad()
        losses.append(layer(adapter(x)).square().mean())
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] / 3


def test_a_weight_of_any_kind(pocl):
    q, x = weight("uint4:32"), normal(64)
    on_numpy = lp.quantize(lp.dequantize(q).numpy(), "q4_0")
    for source in on_numpy, q.to(pocl), q[2:]:
        layer = nn.Linear(source, lp.zeros(source.shape[0], "bfloat16"))
        values = lp.to_torch(lp.dequantize(source))
        assert_equal(lp.dequantize(layer.weight), values)
        assert_close(layer(x), values @ x, **CLOSE)
    assert nn.Linear(q).weight.quantized().data.data_ptr() == q.data.data_ptr()


@pytest.mark.parametrize("name", FORMATS)
def test_state_dict_and_copies(name):
    model = tied(weight(name))
    expected, file = model(IDS).detach(), io.BytesIO()
    torch.save(model.state_dict(), file)
    stored = safetensors.torch.save({k: x.clone() for k, x in model.state_dict().items()})
    copies = [copy.deepcopy(model), tied(weight(name)), tied(weight("q8_0")), tied(weight())]
    copies[1].load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    copies[2].load_state_dict(safetensors.torch.load(stored))
    copies[3].to("meta").load_state_dict(safetensors.torch.load(stored), assign=True)
    torch.save(model, whole := io.BytesIO())
    copies.append(torch.load(io.BytesIO(whole.getvalue()), weights_only=False))
    model[0].weight.quantized().data.zero_()
    for other in copies:
        assert other[0].weight is other[1].weight
        assert_equal(other(IDS).detach(), expected)


def test_a_format_of_the_same_size_is_not_misread():
    source, target = nn.Linear(weight("iq4_nl")), nn.Linear(weight("q4_0"))
    target.load_state_dict(source.state_dict())
    assert target.weight.format == "iq4_nl"
    assert_equal(lp.dequantize(target.weight), lp.dequantize(source.weight))


def test_a_stored_state_goes_on_loading():
    description = (
        b'{"version": 1, "format": "int8", "shape": [1, 2], "axis": null, "block_size": null, '
        b'"scale_dtype": null, "zero_point": false}'
    )
    state = {
        "packed.data": torch.tensor([[3, 255]], dtype=torch.uint8),
        "packed.scale": torch.tensor(0x3F000000, dtype=torch.int32),
        "packed._extra_state": torch.tensor(list(description), dtype=torch.uint8),
    }
    layer = nn.Embedding(lp.quantize(normal(1, 2), "mxfp4"))
    layer.load_state_dict(state)
    assert layer(torch.tensor(0)).tolist() == [1.5, -0.5]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda state: state.pop("packed._extra_state"), "_extra_state' is missing"),
        (lambda state: state.pop("packed.scale"), "scale' is missing"),
        (lambda state: state.update({"packed.data": torch.ones(10, 32)}), "must be torch.uint8"),
        (lambda state: state.update(nn.Linear(weight()[:2]).state_dict()), r"is \(2, 64\)"),
    ],
)
def test_a_damaged_state_changes_nothing(spoil, message):
    layer, state = nn.Linear(weight()), nn.Linear(weight("nvfp4")).state_dict()
    before = lp.dequantize(layer.weight)
    spoil(state)
    with pytest.raises(RuntimeError, match=message):
        layer.load_state_dict(state, strict=False)
    assert_equal(lp.dequantize(layer.weight), before)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize("method", ["to", "type"])
def test_a_change_of_dtype_spares_the_weight(dtype, method):
    q = weight("nvfp4")
    model, values = getattr(tied(q), method)(dtype), lp.dequantize(q)
    assert_equal(lp.dequantize(model[1].weight), values)
    assert_equal(model[0](IDS), values[IDS].to(dtype))
    assert model(IDS).dtype == model[1].bias.dtype == dtype


@pytest.mark.parametrize("view", [lambda w: w, lambda w: w.T.T, lambda w: w[:]])
@pytest.mark.parametrize("target", ["cpu", torch.bfloat16])
def test_a_model_moves_while_a_graph_holds_its_weight(view, target):
    model, values = tied(q := weight()), lp.dequantize(q)
    x = torch.ones(2, len(values), requires_grad=True)
    loss = (x @ view(model[1].weight)).sum()
    model.to(target)
    gc.collect()
    loss.backward()
    assert_close(x.grad, values.sum(1).expand(2, -1), **CLOSE)
    assert_equal(lp.dequantize(model[1].weight), values)
    assert model(IDS).dtype == (torch.float32 if target == "cpu" else target)


def test_autocast_meta_and_shared_memory():
    model = tied(weight("uint4:32"))
    before = lp.dequantize(model[0].weight)
    with torch.autocast("cpu", torch.bfloat16):
        assert model(IDS).dtype == torch.bfloat16
    assert_equal(lp.dequantize(model.share_memory()[0].weight), before)
    assert model.to("meta")(IDS.to("meta")).shape == (2, 3, 10)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_compile_in_one_graph(backend):
    model = tied(weight("nvfp4"))
    model.insert(1, torch.nn.LayerNorm(64))
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    for ids in IDS, IDS[:, :2]:
        y, expected = compiled(ids), model(ids)
        assert_close(y, expected, **CLOSE)
        gradients = [
            torch.autograd.grad(z.sum(), [p for p in model.parameters() if p.requires_grad])
            for z in (y, expected)
        ]
        assert_close(*gradients, **CLOSE)
    model[2].weight = weight("q4_0")
    with torch.no_grad():
        assert_close(compiled(IDS), model(IDS), **CLOSE)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda q: nn.Linear(normal(4, 4)), "must be an lp.Quantized"),
        (lambda q: nn.Linear(q[0]), "must be a matrix"),
        (lambda q: nn.Linear(q, normal(3)), r"bias has shape \(3,\)"),
        (lambda q: nn.Linear(q, torch.arange(10)), "bias must hold floats"),
        (lambda q: nn.Linear(q)(normal(3)), "last axes must be equal"),
        (lambda q: nn.Linear(q)(normal(64).numpy()), "input must be a tensor"),
        (lambda q: setattr(nn.Linear(q), "weight", q[1:]), r"weight has shape \(9, 64\)"),
        (lambda q: nn.Embedding(q, dtype="int8"), "dtype must be a float"),
        (lambda q: nn.Embedding(q)(torch.tensor([10])), "has 10 rows"),
        (lambda q: nn.Embedding(q)(normal(2)), "must be integers"),
        (lambda q: nn.fake_quantize([1.0], "int8"), "x must be a tensor"),
        (
            lambda q: nn.fake_quantize(normal(2), "int8", scale=normal().requires_grad_()),
            "only x gets one",
        ),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(lp.LowpError, match=message):
        call(weight())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_fake_quantize(dtype):
    x, gradient = (normal(4, 32, dtype=dtype) * 4).requires_grad_(), normal(4, 32, dtype=dtype)
    y = nn.fake_quantize(x, "int4", scale=0.5)
    assert_equal(y.detach(), (x.detach() * 2).round().clip(-8, 7) / 2)
    y.backward(gradient)
    assert_equal(x.grad, gradient)
    compiled = torch.compile(lambda x: nn.fake_quantize(x, "int4", scale=0.5) * 2, backend="eager")
    assert_equal(compiled(x).detach(), y.detach() * 2)


def test_the_manuals_code_runs():
    names = {}
    exec(
        "\n".join(re.findall(r"(?s)```python\n(.*?)```", (ROOT / "docs/pytorch.md").read_text())),
        names,
    )
    assert names["logits"].shape == (3, 10) and names["w"].grad is not None
