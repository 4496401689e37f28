"""A quantized weight acts as a float tensor would, or raises."""

import copy
import operator
import pickle
import random
import warnings

import dpnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch_tools import assert_equal, normal

import lowp_sycl as lp
from lowp_sycl import nn

#: One of each family of formats, and of each way to share scales between rows.
FAMILIES = {
    "q8_0": {},
    "q4_k": {},
    "mxfp4": {},
    "nvfp4": {},
    "int8": {},
    "float8_e4m3fn": {"axis": 0},
    "float8_e4m3fn:2x32": {},
    "uint4:32": {"symmetric": False, "scale_dtype": "bfloat16"},
}
IN_FLOATS = "now holds floats"


def weight(name="q8_0", shape=(6, 256), is_transposed=False):
    q = lp.quantize(normal(*shape), name, **FAMILIES.get(name, {}))
    made = nn.QuantizedWeight.of(q, torch.float32, is_transposed)
    return torch.nn.Parameter(made, requires_grad=False)


def values_for(x, n):
    return torch.randn(x.shape, generator=torch.Generator().manual_seed(n)).to(x.dtype)


def set_data(x, values):
    x.data = values


# A step takes a tensor, another from the same side, and a random number. It may give a new tensor.
VIEWS = {
    "data": lambda x, y, n: x.data,
    "detach": lambda x, y, n: x.detach(),
    "mT": lambda x, y, n: x.mT,
    "permute": lambda x, y, n: x.permute(*reversed(range(x.ndim))),
    "index": lambda x, y, n: x[n % len(x)],
    "rows": lambda x, y, n: x[n % 3 : 2 + n % 5],
    "every other row": lambda x, y, n: x[::2],
    "columns": lambda x, y, n: x[..., n % 2 * 32 : 64],
    "narrow": lambda x, y, n: x.narrow(0, 0, 2),
    "new axis": lambda x, y, n: x[None],
    "squeeze": lambda x, y, n: x.squeeze(),
    "view": lambda x, y, n: x.view(-1, 32),
    "view of bits": lambda x, y, n: x.view(torch.int32).view(x.dtype),
    "reshape": lambda x, y, n: x.reshape(2, -1),
    "flatten": lambda x, y, n: x.flatten(),
    "expand": lambda x, y, n: x.expand(2, *x.shape)[1],
    "chunk": lambda x, y, n: x.chunk(2, n % x.ndim)[-1],
    "unbind": lambda x, y, n: x.unbind()[-1],
    "diagonal": lambda x, y, n: x.diagonal(),
    "unfold": lambda x, y, n: x.unfold(-1, 2, 3),
    "as_strided": lambda x, y, n: x.as_strided((2, 3), (100, 2), n % 40),
    "contiguous": lambda x, y, n: x.contiguous(),
    "to its own type": lambda x, y, n: x.to(x.dtype),
    "parameter": lambda x, y, n: torch.nn.Parameter(x, requires_grad=False),
    "shallow copy": lambda x, y, n: copy.copy(x),
    "set_": lambda x, y, n: torch.empty(0, dtype=x.dtype).set_(x),
    "numpy": lambda x, y, n: x.numpy().fill(1),
    "dlpack": lambda x, y, n: torch.from_dlpack(x).numpy().fill(2),
}
COPIES = {
    "clone": lambda x, y, n: x.clone(),
    "to": lambda x, y, n: x.to(copy=True),
    "double": lambda x, y, n: x.double(),
    "float": lambda x, y, n: x.float(),
    "deepcopy": lambda x, y, n: copy.deepcopy(x).contiguous().clone(),
    "pickle": lambda x, y, n: pickle.loads(pickle.dumps(x.contiguous())),
    "gather": lambda x, y, n: x[torch.tensor([n % len(x), 0])],
    "sum": lambda x, y, n: x + 1,
}
WRITES = {
    "zero_": lambda x, y, n: x.zero_(),
    "add_": lambda x, y, n: x.add_(values_for(x, n), alpha=0.5),
    "-=": lambda x, y, n: operator.isub(x, values_for(x, n)),
    ".data +=": lambda x, y, n: set_data(x, operator.iadd(x.data, values_for(x, n))),
    "mul_": lambda x, y, n: x.mul_([0, 1, 2, 0.25, -2, 3][n % 6]),
    "/=": lambda x, y, n: operator.itruediv(x, 4),
    "clamp_": lambda x, y, n: x.clamp_(-0.5, 0.5),
    "assignment": lambda x, y, n: operator.setitem(x, n % len(x), 7.0),
    "masked assignment": lambda x, y, n: operator.setitem(x, values_for(x, n) > 0, 3.0),
    "copy_ of floats": lambda x, y, n: x.copy_(values_for(x, n)),
    "copy_ of another": lambda x, y, n: x.copy_(y.clone()),
    "copy_ of itself": lambda x, y, n: x.copy_(x.clone()),
    "init": lambda x, y, n: torch.nn.init.constant_(x, 2),
    "t_": lambda x, y, n: x.t_(),
    "out=": lambda x, y, n: torch.neg(values_for(x, n), out=x),
    "function": lambda x, y, n: torch.relu_(x),
    "foreach": lambda x, y, n: torch._foreach_mul_([x], 3)[0],
    "our out=": lambda x, y, n: lp.neg(values_for(x, n), out=x),
    ".data = floats": lambda x, y, n: set_data(x, values_for(x, n)),
    ".data = another": lambda x, y, n: set_data(x, y.data),
    ".data = cast": lambda x, y, n: set_data(x, x.data.double()),
    "requires_grad_": lambda x, y, n: x.requires_grad_().requires_grad_(False),
}
NARROWING = {
    "bfloat16": lambda x, y, n: x.bfloat16(),
    ".data = half": lambda x, y, n: set_data(x, x.data.half()),
}


def attempt(step, pool, i, j, n):
    try:
        return step(pool[i], pool[j], n), None
    except Exception as error:
        return None, error


def run_program(w, seed):
    """Returns the names of the steps that ran, after checking every tensor after each of them."""
    choose = random.Random(seed)
    ours, twins, ran = [w], [torch.nn.Parameter(lp.dequantize(w).contiguous(), False)], []
    # After a cast to 16 bits and back, the twin has been rounded, and the codes have not.
    narrows = seed % 4 == 0
    tables = [VIEWS] * 4 + [COPIES] * 2 + [WRITES] * 2 + [NARROWING] * narrows
    for _ in range(12):
        name, step = choose.choice(list(choose.choice(tables).items()))
        arguments = choose.randrange(len(ours)), choose.randrange(len(ours)), choose.getrandbits(16)
        result, error = attempt(step, ours, *arguments)
        if not isinstance(error, lp.LowpError) and "read-only" not in str(error):
            expected, twins_error = attempt(step, twins, *arguments)
            assert type(error) is type(twins_error), (ran, name, error, twins_error)
            ran += [name] * (error is None)
            if result is not None and not any(result is x for x in ours):
                ours.append(result)
                twins.append(expected)
        for x, twin in zip(ours, twins, strict=True):
            assert (x.shape, x.dtype) == (twin.shape, twin.dtype), (ran, name)
            assert torch.allclose(x, twin, rtol=0.01 * narrows, atol=0.05 * narrows), (ran, name)
    for x, twin in zip(ours, twins, strict=True):
        if x.ndim == 2 and x.numel() and not narrows:
            a = normal(3, x.shape[1], dtype=x.dtype)
            assert_close(F.linear(a, x), F.linear(a, twin), rtol=1e-3, atol=0.05)
    return ran


@pytest.mark.filterwarnings(f"ignore:.*{IN_FLOATS}")
@pytest.mark.parametrize("programs", [16, pytest.param(80, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", FAMILIES)
def test_any_program_agrees_with_a_float_twin_or_raises(name, programs):
    kinds = [((6, 256), False), ((6, 256), True), ((3, 4, 256), False), ((3, 4, 256), True)]
    ran, first = [], 1000 * list(FAMILIES).index(name) + programs
    for seed in range(first, first + programs):
        with torch.inference_mode(False):
            w = weight(name, *kinds[seed // 4 % 4])
        with torch.inference_mode(seed % 7 == 0):
            ran += run_program(w, seed)
    # Refusing everything would agree too.
    assert len(ran) > 8 * programs and len(set(ran) & WRITES.keys()) > 8


def test_torchs_in_place_functions_raise():
    functions = [getattr(torch, n) for n in dir(torch) if n.endswith("_") and n[0] != "_"]
    w, tried = weight(), 0
    before = w.dequantize()
    for function in functions:
        try:
            is_changed = not torch.equal(function(before.clone()), before)
        except (TypeError, RuntimeError):
            continue
        if not is_changed:
            continue
        tried += 1
        with pytest.raises(lp.LowpValueError, match=r"weight\.data = weight\.dequantize"):
            function(w[:, :32])
    assert tried > 30
    assert_equal(w.dequantize(), before)


def test_a_write_through_a_view_turns_the_parameter_into_floats():
    layer = nn.Linear(weight("nvfp4"))
    parameter, expected, earlier = layer.weight, layer.weight.dequantize(), layer.weight.T
    with pytest.warns(UserWarning, match=f"nvfp4 {IN_FLOATS}") as caught:
        layer.weight.data[:2].mul_(0)
    expected[:2] = 0
    assert [w.filename for w in caught] == [__file__]
    assert layer.weight is parameter and type(parameter) is torch.nn.Parameter
    assert not parameter.requires_grad
    assert_equal(layer.state_dict()["weight"], expected)
    assert_equal(earlier + 0, expected.T)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["q8_0", "nvfp4", "mxfp4", "uint4:32"])
def test_what_the_codes_can_hold_leaves_it_quantized(name):
    w, other = weight(name), weight("int8")
    values = w.dequantize()
    w.data = w.data.bfloat16()
    assert w.dtype == torch.bfloat16
    w.data = w.data.float()
    w.div_(4).copy_(values / 4)
    assert w.format == name.partition(":")[0] and isinstance(w, torch.nn.Parameter)
    assert_equal(w.dequantize(), values / 4)
    w.data.copy_(other)
    assert w.format == "int8"
    assert_equal(w.dequantize(), other.dequantize())


@pytest.mark.parametrize("kind", [torch.asarray, np.asarray, dpnp.asarray])
@pytest.mark.parametrize("name", ["nvfp4", "int8"])
def test_layers_on_slices_of_one_quantized_keep_their_own_scales(name, kind):
    q = lp.quantize(kind(normal(8, 64).numpy()), name)
    top, bottom, values = nn.Linear(q[:4]), nn.Linear(q[4:]), lp.to_torch(lp.dequantize(q))
    top.weight.mul_(2)
    assert_equal(top.weight.dequantize(), 2 * values[:4])
    nn.Linear(q[:4]).load_state_dict(nn.Linear(lp.quantize(9 * values[:4], name)).state_dict())
    assert_equal(bottom.weight.dequantize(), values[4:])


@pytest.mark.parametrize("key", [[2, 0], 1])
def test_gathered_experts_are_a_copy(key):
    stack = weight("nvfp4", (3, 4, 256))
    values = stack.dequantize()
    gathered = torch.ops.aten.index(stack, [torch.tensor(key)]).mul_(2)
    assert gathered.format == "nvfp4"
    assert_equal(gathered.dequantize(), 2 * values[key])
    assert_equal(stack.dequantize(), values)


def test_a_view_that_was_saved_with_its_base_leaves_the_other_rows_alone(tmp_path):
    w = weight("nvfp4")
    torch.save([w, w[:2]], tmp_path / "both.pt")
    base, view = torch.load(tmp_path / "both.pt", weights_only=False)
    assert_equal(view.mul_(2).dequantize(), 2 * w.dequantize()[:2])
    assert_equal(base.dequantize()[2:], w.dequantize()[2:])


def test_rows_and_experts_stay_quantized():
    w, stack = weight("q4_k"), weight("uint4:32", (3, 4, 256))
    for view, source in (w[2:4], w), (w.T[:, 2:4].T, w), (stack[1], stack), (stack[1, 2:], stack):
        assert view.quantized().shape == view.shape and view.nbytes < source.nbytes
    with pytest.raises(lp.LowpTypeError, match="no codes of its own"):
        w[:, :32].quantized()


def test_a_view_reads_as_a_tensor_does():
    w = weight()
    values = w.dequantize()
    assert w[1, :3].tolist() == values[1, :3].tolist() and w[1, 2].item() == values[1, 2].item()
    assert repr(w[0, :3]) == repr(values[0, :3])
    assert np.array_equal(np.asarray(w[:, 1]), values[:, 1].numpy())
    assert_equal(lp.neg(w[:, :8]), -values[:, :8])
    assert_equal(lp.linear(values[:, :8], w[:, :8]), lp.linear(values[:, :8], values[:, :8]))


def test_a_plain_tensor_cannot_take_it_as_its_data():
    plain = torch.nn.Parameter(torch.ones(6, 256))
    with pytest.raises(lp.LowpTypeError, match="dequantize"):
        plain.data = weight().data
    assert plain.sum() == 6 * 256


@pytest.mark.parametrize(
    "how", [lambda w: w.requires_grad_(), lambda w: setattr(w, "requires_grad", True)]
)
def test_a_weight_that_requires_a_gradient_trains(how):
    layer, x = nn.Linear(weight()), normal(3, 256)
    optimizer, before = torch.optim.SGD(layer.parameters(), 0.1), layer.weight.dequantize()
    with pytest.warns(UserWarning, match="to be trained"):
        how(layer.weight)
    layer(x).sum().backward()
    optimizer.step()
    assert_close(layer.weight.data, before - 0.1 * x.sum(0))


def test_a_trainable_parameter_of_a_copy_trains_and_one_of_a_view_gets_its_gradient():
    w, x = weight(), normal(3, 256)
    with pytest.warns(UserWarning, match="to be trained"):
        untied = torch.nn.Parameter(w.clone())
    view = torch.nn.Parameter(w.data)
    assert type(untied) is torch.nn.Parameter and w.format == "q8_0"
    for own in untied, view:
        (nn.Linear(own) if own is view else lambda x: F.linear(x, untied))(x).sum().backward()
        assert_close(own.grad, x.sum(0).expand(6, 256))
    with pytest.raises(lp.LowpValueError, match="cannot be trained"):
        torch.optim.SGD([view], 0.1).step()


def test_a_gradient_passes_through_a_copy_of_its_own_values():
    w = weight().clone()
    source = w.dequantize().requires_grad_()
    with pytest.warns(UserWarning, match=IN_FLOATS):
        w.copy_(source).sum().backward()
    assert (source.grad == 1).all()


@pytest.mark.filterwarnings("ignore")
def test_a_trace_misses_no_change():
    layer = nn.Linear(weight())
    torch.jit.trace(layer, normal(3, 256))
    torch.compiler.reset()
    view = torch.compile(lambda w: w[:3], backend="aot_eager")(weight())
    for w in layer.weight, view:
        with pytest.raises(lp.LowpValueError, match="a traced graph would miss"):
            w.add_(1)


def test_a_backward_pass_notices_a_change():
    w, x = weight(), normal(3, 256).requires_grad_()
    y = F.linear(x, w)
    with pytest.warns(UserWarning, match=IN_FLOATS):
        w.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_a_tangent_is_not_dropped():
    layer, x, tangent = nn.Linear(weight()), normal(3, 256), normal(6, 256)
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(layer.weight, tangent)
        y = torch.func.functional_call(layer, {"weight": dual}, x)
        assert_close(forward_ad.unpack_dual(y).tangent, x @ tangent.T)


@pytest.mark.parametrize("write", [lambda w: w.add_(1), lambda w: w[0].zero_()])
def test_a_compiled_write_happens_or_raises(write):
    w = weight()
    twin = w.dequantize()
    torch.compiler.reset()
    with pytest.raises(Exception, match="a traced graph would miss"):
        torch.compile(lambda w: write(w).sum(), backend="aot_eager")(w)
    assert_equal(w.dequantize(), twin)


def test_compiled_code_reads_views_and_sees_a_later_change():
    layer, x = nn.Linear(weight()), normal(3, 256)

    def function(x):
        return layer(x) + x[:, :6] @ layer.weight[:, : x.shape[0] * 2].T[:1].expand(6, 6)

    torch.compiler.reset()
    compiled = torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=True)
    assert_close(compiled(x), function(x))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        layer.weight.data.add_(1)
    assert_close(compiled(x), function(x))
