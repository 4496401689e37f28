"""PyTorch's tensors on the CPU, as a kind of array."""

import copy
import pickle

import dpnp
import numpy as np
import pytest
import torch
from toolkit import assert_same, run_python
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch_tools import as_numpy, assert_equal, normal

import lowp_sycl as lp

FLOATS = ["float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz"]
OTHERS = ["float64", "float8_e8m0fnu", "bool", "int8", "uint8", "uint16", "int32", "int64"]
VIEWS = {
    "stepped": lambda x: x[::2, ::3],
    "transposed": lambda x: x.T,
    "offset": lambda x: x[1:, 1:],
    "column": lambda x: x[:, 5],
    "scalar": lambda x: x[2, 3],
    "empty": lambda x: x[:0],
}


def test_torch_is_not_imported_and_is_asked_for_by_name():
    code = """if True:
        import sys, numpy, lowp_sycl as lp
        lp.asarray(numpy.ones(4, "f4"), numpy.float32)
        assert "torch" not in sys.modules
        sys.modules["torch"] = None
        lp.asarray([1.0])
        for attempt in "lp.to_torch([1.0])", "from lowp_sycl import nn":
            try:
                exec(attempt)
            except ImportError as error:
                print(error)
    """
    done = run_python("-c", code)
    assert done.stdout.count("pip install torch") == 2, done.stderr


@pytest.mark.parametrize("name", FLOATS)
def test_tensor_in_tensor_out(name):
    x = normal(5, 33).to(getattr(torch, name))
    assert_equal(lp.abs(x), x.float().abs().to(x.dtype))
    assert_equal(lp.cast(x, torch.float32), x.float())
    assert_equal(lp.cast(x.float(), x.dtype), x)
    assert_equal(lp.isnan(x), torch.zeros(5, 33, dtype=torch.bool))


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_views_in_and_out(view, device):
    x, out = normal(9, 41, dtype=torch.bfloat16), torch.zeros(9, 41, dtype=torch.bfloat16)
    assert_equal(lp.neg(view(x), device=device), -view(x))
    expected, target = out.clone(), view(out)
    view(expected).copy_(-view(x))
    assert lp.neg(view(x), out=target, device=device) is target
    assert_equal(out, expected)


def test_broadcast_unaligned_and_negated_inputs():
    x = normal(8)
    unaligned = torch.frombuffer(bytearray(b"\0" + x.numpy().tobytes()), dtype=x.dtype, offset=1)
    negated = torch.complex(x, x).conj().imag
    assert negated.is_neg()
    assert_equal(lp.neg(x.expand(3, 8)), -x.expand(3, 8))
    assert_equal(lp.neg(unaligned), -x)
    assert_equal(lp.neg(negated), x)
    assert_same(lp.asnumpy(negated), -x.numpy())


def test_a_large_result_and_a_subclass():
    class Tagged(torch.Tensor):
        pass

    x = torch.ones(1 << 21)
    assert_equal(lp.neg(x.as_subclass(Tagged)), -x)


def test_nothing_is_copied_on_the_cpu_device(monkeypatch):
    x = normal(4, 64, dtype=torch.bfloat16)
    for name in "upload", "download":
        monkeypatch.setattr(f"lowp_sycl.array.call.{name}", None)
    assert_equal(lp.neg(x.T), -x.T)
    assert lp.asnumpy(x).ctypes.data == lp.bitcast(x, torch.int16).data_ptr() == x.data_ptr()


def test_mixed_kinds():
    x = normal(8)
    assert_equal(lp.add(x.numpy(), x), x + x)
    assert_equal(lp.add(x, torch.tensor(2.0)), x + 2)
    assert_equal(lp.scale(x, torch.tensor(2.0)), x * 2)
    assert isinstance(lp.add(x, dpnp.asarray(x.numpy())), dpnp.ndarray)
    for result in x + lp.asarray(x), lp.asarray(x) + x:
        assert isinstance(result, lp.Array)
        assert_same(result, 2 * x.numpy())
    assert_equal(lp.neg(lp.asarray(x), out=torch.empty(8)), -x)


def test_a_type_that_torch_lacks_comes_in_numpy():
    x = torch.tensor([0.5, -6.0])
    assert_same(lp.cast(x, "float4_e2m1fn"), x.numpy().astype("float4_e2m1fn"))
    assert_same(lp.cast(x, torch.int4), np.array([0, -6], "int4"))
    codes = torch.zeros(2, dtype=torch.uint8)
    lp.bitcast(codes, "float8_e3m4")[0] = 1
    assert codes.tolist() == [0x30, 0]
    with pytest.raises(lp.LowpTypeError, match=r'no float4_e2m1fn.*lp.cast\(x, "float32"\)'):
        lp.to_torch(lp.zeros(2, "float4_e2m1fn"))


def test_torch_dtypes_and_devices_as_arguments():
    assert lp.zeros(2, torch.bfloat16, device=torch.device("cpu")).dtype == "bfloat16"
    assert lp.full(2, torch.tensor(1.5), torch.half).tolist() == [1.5, 1.5]
    assert lp.limits(torch.float8_e4m3fn).max == torch.finfo(torch.float8_e4m3fn).max
    assert lp.supports("quantize", torch.bfloat16, format=torch.int8)
    assert lp.quantize(normal(4), torch.float8_e5m2).format == "float8_e5m2"
    with pytest.raises(lp.LowpTypeError, match=r"torch\.complex64 is not a known type"):
        lp.zeros(2, torch.complex64)
    with pytest.raises(lp.LowpValueError, match="nothing matches 'meta'"):
        lp.zeros(2, "int8", device=torch.device("meta"))


def test_fuse():
    x, y = normal(3, 8), normal(8)
    fused = lp.fuse(lambda a, b, dtype: lp.cast(a * b, dtype))
    assert_equal(fused(x, y, torch.bfloat16), (x * y).bfloat16())


@pytest.mark.parametrize("name", FLOATS + OTHERS)
def test_to_an_array_and_back(name, pocl):
    x = (normal(4, 6).abs() + 1).to(getattr(torch, name))
    for device in None, pocl:
        array = lp.asarray(x.T, device=device)
        assert_same(array, as_numpy(x).T)
        assert_equal(lp.to_torch(array), x.T)
        assert_equal(lp.to_torch(array[1:, ::2]), x.T[1:, ::2])
        assert_same(as_numpy(lp.to_torch(array[::-1])), as_numpy(x).T[::-1])
        assert_equal(lp.to_torch(array[:0]), x.T[:0])
        assert_equal(lp.to_torch(array[1, 2]), x[2, 1])


def test_to_torch_is_a_view_where_it_can_be():
    host, array, tensor = np.zeros(3, "bfloat16"), lp.zeros(3, "bfloat16"), normal(3)
    assert lp.to_torch(tensor) is tensor
    for x in host, array:
        lp.to_torch(x)[1] = 2
        assert x.tolist() == [0, 2, 0]
    frozen = np.frombuffer(bytes(8), "f4")
    lp.to_torch(frozen)[0] = 1
    assert not frozen.any()
    assert lp.to_torch(host[::-1]).tolist() == [0, 2, 0]
    assert lp.to_torch(dpnp.arange(3)).tolist() == [0, 1, 2]


def test_to_torch_waits_and_keeps_the_memory():
    results = [lp.to_torch(lp.neg(lp.full(1 << 21, k, "float32"))) for k in range(6)]
    assert [x.unique().tolist() for x in results] == [[-k] for k in range(6)]


def test_tensors_as_indices_and_values_of_an_array():
    x = normal(4, 3, dtype=torch.bfloat16)
    array, rows = lp.asarray(x), torch.tensor([2, 0])
    for key in rows, x > 0, (slice(None), rows), torch.tensor(1):
        assert_equal(lp.to_torch(array[key]), x[key])
    value = normal(2, 3)
    array[rows], x[rows] = value, value.bfloat16()
    assert_equal(lp.to_torch(array), x)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("q4_0", {}),
        ("nvfp4", {}),
        ("mxfp4", {}),
        ("uint4", {"axis": 0, "symmetric": False}),
        ("int8:2x32", {"scale_dtype": torch.bfloat16}),
    ],
)
def test_inside_a_quantized(name, options, pocl):
    x = normal(4, 64, dtype=torch.bfloat16)
    q, reference = lp.quantize(x, name, **options), lp.quantize(as_numpy(x), name, **options)
    values = torch.from_numpy(lp.dequantize(reference))
    assert_equal(q.data, torch.from_numpy(reference.data))
    assert q.nbytes == reference.nbytes
    assert lp.error(x, q).snr_db == lp.error(as_numpy(x), reference).snr_db
    again = lp.quantize(x, name, out=lp.quantize(x * 2, name, **options), **options)
    for same in q, again, pickle.loads(pickle.dumps(q)), copy.deepcopy(q), q.to(q.device):
        assert_equal(lp.dequantize(same), values)
    assert_equal(lp.dequantize(q, torch.bfloat16), values.bfloat16())
    assert isinstance(q.to(pocl).data, lp.Array)
    assert_same(lp.dequantize(q.to(pocl)), values.numpy())


def test_codes_scales_and_bytes_as_tensors():
    codes, scale = torch.tensor([[1, -2], [3, 4]], dtype=torch.int8), torch.tensor([0.5, 2.0])
    q = lp.Quantized.from_codes(codes, torch.int8, torch.nn.Parameter(scale), axis=0)
    assert_equal(lp.dequantize(q), codes * scale[:, None])
    assert_equal(lp.quantize(lp.dequantize(q), "int8", axis=0, scale=scale).codes(), codes)
    packed = lp.Quantized.from_packed(q.data, "int8", (2, 2), torch.nn.Parameter(scale), axis=0)
    assert packed.data.data_ptr() == q.data.data_ptr()
    assert_equal(lp.dequantize(packed), codes * scale[:, None])
    data = lp.quantize(normal(2, 32), "q8_0").data
    assert lp.Quantized.from_bytes(data, "q8_0", (2, 32)).data.data_ptr() == data.data_ptr()


def test_a_parameter_is_data_where_nothing_is_computed_from_it():
    w = torch.nn.Parameter(normal(2, 32))
    q = lp.quantize(w, "q8_0")
    assert lp.error(w, q).snr_db == lp.error(w.detach(), q).snr_db
    assert not lp.dequantize(q).requires_grad
    assert_same(lp.asarray(w), w.detach().numpy())
    assert_same(lp.asnumpy(w), w.detach().numpy())


@pytest.mark.parametrize(
    "op",
    [
        lp.silu,
        lambda w: lp.add(np.ones(4, "f4"), w),
        lambda w: lp.cast(w, "float16"),
        lambda w: lp.bitcast(w, "int32"),
        lambda w: lp.neg(torch.ones(4), out=w),
        lambda w: lp.scale(torch.ones(4), w[0]),
        lp.fuse(lambda w: w * w),
        lambda w: lp.linear(torch.ones(4), w[None]),
        lambda w: lp.matmul(w, w),
        lambda w: lp.get_rows(w[None], [0]),
    ],
)
def test_a_graph_is_never_cut_silently(op):
    w = torch.nn.Parameter(torch.ones(4))
    with pytest.raises(lp.LowpValueError, match=r"requires a gradient.*detach.*no_grad"):
        op(w)
    with forward_ad.dual_level(), pytest.raises(lp.LowpValueError, match="requires a gradient"):
        op(forward_ad.make_dual(torch.ones(4), torch.ones(4)))
    expected = op(w.detach().clone())
    for mode in torch.no_grad, torch.inference_mode:
        with mode():
            assert_equal(op(torch.nn.Parameter(torch.ones(4))).detach(), expected)


@pytest.mark.parametrize("view", [lambda x: x, lambda x: x[1:], lambda x: lp.bitcast(x, "f4")])
def test_autograd_sees_a_write(view):
    x, w = torch.ones(4), torch.ones(4, requires_grad=True)
    loss = (x * w).sum()
    with pytest.raises(ValueError, match="shape"):
        lp.neg(torch.ones(9), out=view(x))
    loss.backward(retain_graph=True)
    lp.neg(view(x), out=view(x))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: lp.neg(x.to("meta")), "x is on the meta device"),
        (lambda x: lp.scale(x, torch.ones((), device="meta")), "scale must be a real"),
        (lambda x: lp.scale(x, torch.tensor(1j)), "scale must be a real"),
        (lambda x: lp.neg(x.to_sparse()), r"x has the layout.*to_dense"),
        (lambda x: lp.neg(x.to_sparse_csr()), r"x has the layout.*to_dense"),
        (lambda x: lp.neg(torch.nested.nested_tensor([x, x])), "x is a nested"),
        (lambda x: lp.neg(x.cfloat().conj()), r"complex64.*\.real"),
        (lambda x: lp.neg(x.byte().view(torch.float4_e2m1fn_x2)), "from_packed"),
        (lambda x: lp.neg(torch.ones([1] * 65)), "65 axes; the limit is 64"),
        (lambda x: lp.zeros([1] * 65, "float32"), "65 axes; the limit is 64"),
        (lambda x: lp.neg(x.double()), r"lp\.cast"),
        (lambda x: torch.vmap(lp.neg)(x), "under torch.vmap"),
        (lambda x: lp.neg(x, out=x.cfloat().conj().imag), "out is a view that negates"),
        (lambda x: lp.bitcast(x.cfloat().conj().imag, "int32"), "resolve_neg"),
        (lambda x: lp.neg(x, out=torch.ones(2).expand(2, 2)), "out overlaps itself"),
        (lambda x: lp.neg(x, out=x.T), "out overlaps x"),
        (lambda x: lp.neg(x.view(4)[:2], out=x.view(4)[1:3]), "out overlaps x"),
        (lambda x: lp.neg(x.numpy(), out=x.T), "out overlaps x"),
        (lambda x: lp.neg(x, out=x.half()), "out has dtype float16"),
    ],
)
def test_unusual_tensors_get_our_own_errors(call, message):
    with pytest.raises(lp.LowpError, match=message):
        call(torch.ones(2, 2))


def test_a_compiled_function_may_call_ours():
    def function(x):
        return lp.dequantize(lp.quantize(lp.silu(x * 2), "q8_0")) + lp.add(
            lp.cast(x, torch.half), 1
        )

    compiled = torch.compile(function, backend="eager")
    for x in normal(2, 32), normal(2, 32):
        assert_equal(compiled(x), function(x))


def test_products_and_rows():
    x, w, bias = normal(3, 32).round(), normal(5, 32).round(), normal(5).round()
    q, rows = lp.quantize(w, "int8", scale=1.0), torch.tensor([[4, 0]])
    on_device = lp.quantize(lp.asarray(w), "int8", scale=1.0)
    for weight in w, w.numpy(), w.to(torch.float8_e4m3fn), q, on_device:
        assert_equal(lp.linear(x, weight, bias), x @ w.T + bias)
        assert_equal(lp.get_rows(weight, rows, torch.bfloat16), w[rows].bfloat16())
    assert_equal(lp.matmul(x, w.T), x @ w.T)
    assert_equal(lp.to_torch(x @ lp.asarray(w).T), x @ w.T)
    assert_equal(lp.dequantize(q[rows[0, 0]]), w[4])
    assert_equal(lp.dequantize(lp.quantize(w[:, :3], "int4", scale=1.0)[1:3]), w[1:3, :3])


def test_importance_and_files(tmp_path):
    w, importance = torch.nn.Parameter(normal(2, 32)), torch.nn.Parameter(normal(32).abs())
    on_host = w.detach().numpy(), importance.detach().numpy()
    q = lp.quantize(w, "q4_0", importance=importance)
    assert_same(q.data, lp.quantize(on_host[0], "q4_0", importance=on_host[1]).data)
    expected = lp.error(on_host[0], q, importance=on_host[1])
    assert lp.error(w, q, importance=importance).noise == expected.noise
    lp.save_safetensors(tmp_path / "saved", {"q": q, "w": w, "t": w.bfloat16().T})
    loaded = lp.load_safetensors(tmp_path / "saved")
    assert_equal(lp.to_torch(loaded["q"].data), q.data)
    assert_equal(lp.to_torch(loaded["w"]), w.detach())
    assert_equal(lp.to_torch(loaded["t"]), w.detach().bfloat16().T)


def test_row_ops():
    x, weight, functional = normal(3, 2, 8), torch.nn.Parameter(normal(8)), torch.nn.functional
    with pytest.raises(lp.LowpValueError, match="weight requires a gradient"):
        lp.rms_norm(x, weight)
    with torch.no_grad():
        assert_close(lp.rms_norm(x, weight), functional.rms_norm(x, [8], weight, 1e-6))
        assert_close(
            lp.layer_norm(x, weight, weight), functional.layer_norm(x, [8], weight, weight)
        )
        assert_close(lp.softmax(x, mask=weight), (x + weight).softmax(-1))
    angles = torch.arange(3)[:, None, None] * 10000 ** -(torch.arange(4) / 4)
    turned = torch.view_as_complex(x.view(3, 2, 4, 2)) * torch.exp(1j * angles)
    assert_close(lp.rope(x, torch.arange(3)), torch.view_as_real(turned).flatten(2))
