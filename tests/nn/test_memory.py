"""Who owns a tensor's memory, and who else can change it."""

import numpy as np
import pytest
import torch
from torch_tools import assert_equal, normal

import lowp_sycl as lp
from lowp_sycl import nn


@pytest.mark.parametrize("format", ["q8_0", "int8:32", "uint4:32", "nvfp4"])
def test_views_follow_a_tensor_that_moves(format):
    q, x = lp.quantize(normal(16, 4096), format), normal(4096)
    parent, part = nn.Linear(q), nn.Linear(q[:8])
    views, expected = [q[2:4], parent.weight[2:4]], part(x)
    values = lp.dequantize(views[0])
    parent.share_memory()
    assert part.weight.quantized().data.data_ptr() == views[0].data.data_ptr() - q[:2].data.numel()
    assert part.weight.quantized().data.data_ptr() == q.data.data_ptr()
    assert_equal(part(x), expected)
    for view in views:
        assert_equal(lp.dequantize(view), values)


def test_wrapped_bytes_follow_their_tensor():
    data = lp.quantize(normal(4, 64), "q8_0").data.reshape(-1)
    wrapped = [
        lp.Quantized.from_bytes(data, "q8_0", (4, 64)),
        lp.Quantized.from_packed(data, "int8", (4, 68), 1.0),
    ]
    data.share_memory_()
    assert [q.data.data_ptr() for q in wrapped] == [data.data_ptr()] * 2


@pytest.mark.parametrize("size", [8, 1 << 22])
def test_torch_allocates_a_result(size):
    assert lp.neg(torch.ones(size)).untyped_storage().resizable()


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_model_shares_nothing_with_the_state_that_it_loaded(device):
    def model():
        return torch.nn.Sequential(torch.nn.Linear(64, 8), torch.nn.LayerNorm(8))

    a, other = (nn.quantize_model(model(), "q8_0") for _ in range(2))
    x = normal(64)
    with torch.device(device):
        b = model()
    before = a(x)
    nn.load_weights(b, a.state_dict()).load_state_dict(other.state_dict())
    assert_equal(b(x), other(x))
    assert_equal(a(x), before)


WRITES = {
    "an op": lambda a, x: lp.add(x, x, out=a),
    "a view's op": lambda a, x: lp.add(x[1:], x[1:], out=a[1:]),
    "an assignment": lambda a, x: a.__setitem__(..., x + x),
}


@pytest.mark.parametrize("write", WRITES)
def test_torch_sees_the_finished_values_of_an_array_that_it_views(write):
    x, a = lp.zeros(1 << 22, "float32"), lp.zeros(1 << 22, "float32")
    viewed = lp.to_torch(a)[-4:]
    for k in range(1, 6):
        lp.sin(lp.sin(x))
        x += 1
        WRITES[write](a, x)
        assert viewed.tolist() == [2 * k] * 4


def test_an_op_has_read_an_array_before_torch_changes_it():
    a = lp.full(1 << 22, 1, "float32")
    viewed = lp.to_torch(a)
    results = []
    for read in lp.abs, lp.Array.copy, lp.Array.max:
        viewed.fill_(1)
        results.append(read(a))
        viewed[-1] = 2
    assert [np.asarray(result).max() for result in results] == [1, 1, 1]


@pytest.mark.parametrize("format", ["bfloat16", torch.float16, "float8_e4m3"])
def test_fake_quantize_rounds_to_a_float_type(format):
    x = normal(4, 32).requires_grad_()
    y, name = nn.fake_quantize(x, format), str(format).removeprefix("torch.")
    assert y.tolist() == x.detach().numpy().astype(name).astype("f4").tolist()
    y.sum().backward()
    assert_equal(x.grad, torch.ones(4, 32))
