"""Each function and layer under each of PyTorch's tracers and transforms: the right result, or an
error of ours. Never a graph that lacks the kernels, a derivative of zeros or torch's own error."""

import contextlib
import inspect

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch_tools import normal

import lowp_sycl as lp
from lowp_sycl import nn
from lowp_sycl.ops.table import OPS

X, OTHER, W, BIAS = normal(4, 64).abs(), normal(4, 64).abs(), normal(64, 64), normal(64)
Q = lp.quantize(W, "q8_0")
DECODED = lp.dequantize(Q)


def written(function):
    def call(x):
        out = torch.zeros_like(x)
        function(x, out)
        return out

    return call


def elementwise(name):
    function = getattr(lp, name)
    needed = [p for p in inspect.signature(function).parameters.values() if p.default is p.empty]
    return lambda x: function(x, *[0.5] * (len(needed) - 1))


FUNCTIONS = {
    **{name: elementwise(name) for name in (*OPS, "isnan", "isinf", "isfinite")},
    "asarray": lambda x: lp.to_torch(lp.asarray(x)),
    "asnumpy": lambda x: torch.from_numpy(lp.asnumpy(x).copy()),
    "argmax": lp.argmax,
    "attention": lambda x: lp.attention(x[None], x[None], x[None]),
    "set_rows": written(lambda x, out: lp.set_rows(out, [3, 2, 1, 0], x)),
    "bitcast": lambda x: lp.bitcast(x, "int32"),
    "cast": lambda x: lp.cast(x, "bfloat16"),
    "dequantize": lambda x: x @ lp.dequantize(Q),
    "error": lambda x: x * lp.error(X, x).signal + lp.error(X, x).noise,
    "full": lambda x: lp.to_torch(lp.full(3, x[0, 0], "float32")),
    "fuse": lp.fuse(lambda x: lp.silu(x) * 2),
    "get_rows": lambda x: lp.get_rows(x, [1, 0]),
    "layer_norm": lp.layer_norm,
    "linear": lambda x: lp.linear(x, Q),
    "matmul": lambda x: lp.matmul(x, W),
    "quantize": lambda x: lp.dequantize(lp.quantize(x, "int8")),
    "rms_norm": lp.rms_norm,
    "rope": lambda x: lp.rope(x[:, None], range(4)),
    "softmax": lp.softmax,
    "to_torch": lp.to_torch,
    "top_k": lambda x: lp.top_k(x, 3)[0],
    "out": written(lambda x, out: lp.neg(x, out=out)),
    "from_codes": lambda x: lp.dequantize(lp.Quantized.from_codes(x.char(), "int8", 1.0)),
    "from_bytes": lambda x: lp.Quantized.from_bytes(x[0, :34].byte(), "q8_0", 32).data,
    "from_packed": lambda x: lp.Quantized.from_packed(x.byte(), "int8", (4, 64), 1.0).codes(),
    "fake_quantize": lambda x: nn.fake_quantize(x, "int4"),
}
#: Each with the same in plain PyTorch. They must work under everything.
LAYERS = {
    "Linear": (nn.Linear(Q), lambda x: x @ DECODED.T),
    "Linear with a bias": (nn.Linear(Q, BIAS), lambda x: x @ DECODED.T + BIAS),
    "Embedding": (nn.Embedding(Q), lambda indices: DECODED[indices]),
}


class Module(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x) + 0


def faked(f):
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        result = f(mode.from_tensor(X))
    return torch.zeros(result.shape, dtype=result.dtype)


def in_inference_mode(f):
    with torch.inference_mode():
        return f(OTHER.clone())


def in_forward_mode(f):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(f(forward_ad.make_dual(X, OTHER)) + 0 * X.sum()).tangent


def compiled(f):
    torch.compiler.reset()
    function = torch.compile(Module(f), backend="aot_eager")
    function(X)
    return function(OTHER)


#: A graph is made from X, and run on OTHER.
VALUES = {
    "jit.trace": lambda f: torch.jit.trace(Module(f), X, check_trace=False)(OTHER),
    "make_fx": lambda f: make_fx(Module(f))(X)(OTHER),
    "make_fx before dispatch": lambda f: make_fx(Module(f), pre_dispatch=True)(X)(OTHER),
    "export": lambda f: torch.export.export(Module(f), (X,)).module()(OTHER),
    "compile": compiled,
    "vmap": lambda f: torch.vmap(f, in_dims=1)(torch.stack([X, OTHER], 1))[1],
    "functionalize": lambda f: torch.func.functionalize(f)(OTHER),
    "inference mode": in_inference_mode,
}
DERIVATIVES = {
    "grad": lambda f: torch.func.grad(lambda x: f(x).float().square().sum())(X),
    "jvp": lambda f: torch.func.jvp(f, (X,), (OTHER,))[1],
    "forward mode": in_forward_mode,
    "hessian": lambda f: torch.func.hessian(lambda x: f(x * X).float().square().sum())(X[0]),
    "grad of each sample": lambda f: torch.vmap(torch.func.grad(lambda x: f(x).square().sum()))(
        torch.stack([X, OTHER])
    ),
}


def close(actual, expected):
    scale = float(expected.detach().float().abs().max())
    torch.testing.assert_close(actual, expected, rtol=0, atol=2e-4 * scale)


def test_the_table_has_every_function_that_takes_an_array():
    takes_none = {"capabilities", "devices", "empty", "get_include", "limits", "release_memory"}
    takes_none |= {"next_seed", "record", "supports", "synchronize", "zeros", "save_safetensors"}
    functions = {name for name in lp.__all__ if name.islower() and not name.startswith("load_")}
    assert functions - takes_none <= FUNCTIONS.keys()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("transform", VALUES)
@pytest.mark.slow
def test_a_function_gives_its_values_or_our_error(transform):
    for name, function in FUNCTIONS.items():
        try:
            actual = VALUES[transform](function)
        except lp.LowpError:
            assert transform not in ("compile", "inference mode"), name
        else:
            assert torch.equal(actual, function(OTHER)), name


@pytest.mark.parametrize("transform", DERIVATIVES)
def test_a_function_gives_its_derivative_or_our_error(transform):
    def straight_through(x):
        return x + (nn.fake_quantize(x.detach(), "int4") - x.detach())

    derivative = DERIVATIVES[transform]
    close(derivative(FUNCTIONS["fake_quantize"]), derivative(straight_through))
    # These only store or measure values, or have none that depend on `x` in a smooth way.
    as_data = {"asarray", "asnumpy", "error", "full", "quantize", "dequantize"}
    as_data |= {"from_codes", "from_bytes", "from_packed"}
    passed_over = {"fake_quantize", "to_torch", *(as_data if transform == "forward mode" else ())}
    for name in FUNCTIONS.keys() - passed_over:
        with pytest.raises(lp.LowpError):
            derivative(FUNCTIONS[name])


def test_a_function_gives_its_shape_or_our_error_for_fake_tensors():
    for name, function in FUNCTIONS.items():
        with contextlib.suppress(lp.LowpError):
            assert faked(function).shape == function(X).shape, name


def as_function(layer, name):
    if name != "Embedding":
        return layer
    return lambda x: layer((x[..., 0] * 9).long()) * x


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("transform", [*VALUES, *DERIVATIVES, "fake tensors"])
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_works_under_everything(name, transform):
    apply = {**VALUES, **DERIVATIVES, "fake tensors": faked}[transform]
    layer, plain = LAYERS[name]
    close(apply(as_function(layer, name)), apply(as_function(plain, name)))


def test_batched_gradients():
    layer, functional = LAYERS["Linear with a bias"][0], torch.autograd.functional
    close(functional.jacobian(layer, X[0], vectorize=True), DECODED)
    hessian = functional.hessian(lambda x: layer(x).square().sum(), X[0], vectorize=True)
    close(hessian, 2 * DECODED.T @ DECODED)


def test_the_derivatives_of_a_bias_and_a_batch_of_weights():
    layers = [nn.Linear(lp.quantize(W * k, "int8"), BIAS * k) for k in (1, 2)]
    first = layers[0]

    def with_bias(bias):
        return torch.func.functional_call(first, {"bias": bias}, X)

    close(torch.func.jvp(with_bias, (BIAS,), (OTHER[0],))[1], OTHER[0].expand(4, 64))
    close(torch.func.grad(lambda bias: with_bias(bias).sum())(BIAS), torch.full((64,), 4.0))
    together = torch.vmap(lambda state: torch.func.functional_call(first, state, X))
    state = {k: v for part in torch.func.stack_module_state(layers) for k, v in part.items()}
    close(together(state), torch.stack([layer(X) for layer in layers]))
