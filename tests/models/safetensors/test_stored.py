"""lp.save_safetensors, and reading its files back."""

import json
import os

import numpy as np
import pytest
import quant_reference as ref
import torch
from quant_checks import assert_equal
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import lowp_sycl as lp
from lowp_sycl.array.storage import OnHost
from lowp_sycl.dtypes.formats import DTYPES


@pytest.fixture
def path(tmp_path):
    return tmp_path / "m.safetensors"


def test_every_type_comes_back_bit_for_bit(path):
    random, tensors = np.random.default_rng(0), {}
    for name, dtype in DTYPES.items():
        bits = random.integers(0, 1 << dtype.width, (3, 5), dtype=dtype.bits)
        tensors[name] = bits.view(dtype.numpy)
    x = tensors["float32"]
    tensors |= {"view": x.T[::-2], "scalar": x[0, 0], "empty": x[:0], "\N{SNOWMAN}": lp.asarray(x)}
    lp.save_safetensors(path, tensors, {"author": "me"})
    back = lp.load_safetensors(path)
    assert (list(back), back.metadata) == (list(tensors), {"author": "me"})
    for name, x in tensors.items():
        got = lp.asnumpy(back[name])
        assert (got.dtype, got.shape) == (x.dtype, x.shape)
        assert got.tobytes() == lp.asnumpy(x).tobytes()


def test_ordinary_arrays_make_an_ordinary_file(path):
    lp.save_safetensors(path, {"a": np.uint8([1, 2, 3]), "b": np.float64([0.5])})
    assert {k: x.tolist() for k, x in load_file(path).items()} == {"a": [1, 2, 3], "b": [0.5]}
    with safe_open(path, "numpy") as file:
        assert file.metadata() is None
    lp.save_safetensors(path, {})
    assert len(lp.load_safetensors(path)) == 0


def test_a_modules_parameters_and_tensors_packed_again(path):
    layer = torch.nn.Linear(32, 3).bfloat16()
    q = lp.quantize(layer.weight, "int4:16", scale_dtype=torch.bfloat16)
    again = lp.Quantized.from_packed(q.data, "int4:16", q.shape, q.scale)
    assert (type(again.data), type(again.scale)) == (torch.Tensor, torch.Tensor)
    lp.save_safetensors(path, {"q": again, "bias": layer.bias, "transposed": layer.weight.T})
    back = lp.load_safetensors(path)
    assert_equal(back["q"], q)
    assert torch.equal(lp.to_torch(back["bias"]), layer.bias)
    assert torch.equal(lp.to_torch(back["transposed"]), layer.weight.T)


def test_every_layout_comes_back(path):
    x = ref.weights((2, 5, 64))
    tensors = {
        "tensor": lp.quantize(x[0, :3, :3], "int4"),
        "rows": lp.quantize(lp.asarray(x), "uint16", axis=1),
        "groups": lp.quantize(x, "int4:32", symmetric=False, scale_dtype="float16"),
        "tiles": lp.quantize(x, "float8_e4m3fn:4x48", scale_dtype="bfloat16"),
        "empty": lp.quantize(x[:0], "int8", axis=1),
        "nan": lp.quantize(np.float32([np.nan]), "int8", check=False),
        **{name: lp.quantize(x, name) for name in ("mxfp6_e3m2", "nvfp4", "q8_0")},
    }
    lp.save_safetensors(path, tensors)
    assert load_file(path)["nvfp4:scale"].tobytes() == tensors["nvfp4"].scale.tobytes()
    # A file that is still mapped can be saved over.
    lp.save_safetensors(path, lp.load_safetensors(path))
    for back in lp.load_safetensors(path), lp.load_checkpoint(path.parent):
        assert list(back) == list(tensors)
        for name, q in tensors.items():
            assert_equal(back[name], q)
            assert back[name]._layout == q._layout


@pytest.mark.parametrize(
    ("tensors", "metadata", "message"),
    [
        ([1], None, "must be a dict"),
        ({1: 1.0}, None, "name must be a string"),
        ({"a": "text"}, None, r"tensors\['a'\]"),
        ({"__metadata__": 1.0}, None, "rename"),
        ({"\ud800": 1.0}, None, "not text"),
        ({"a": 1.0}, {"step": 3}, "only strings"),
        ({"a": 1.0}, {"lowp_sycl": ""}, "reserved"),
    ],
)
def test_bad_arguments_leave_the_old_file(path, tensors, metadata, message):
    path.write_bytes(b"old")
    with pytest.raises(lp.LowpError, match=message):
        lp.save_safetensors(path, tensors, metadata)
    assert (path.read_bytes(), os.listdir(path.parent)) == (b"old", [path.name])


def test_a_name_that_a_part_needs_is_refused(path):
    with pytest.raises(ValueError, match="'a:scale' twice"):
        lp.save_safetensors(path, {"a": lp.quantize(np.float32([1]), "int8"), "a:scale": 1.0})


def test_an_interrupted_save_leaves_the_old_file(path, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    path.write_bytes(b"old")
    monkeypatch.setattr(OnHost, "to_numpy", interrupt)
    with pytest.raises(KeyboardInterrupt):
        lp.save_safetensors(path, {"a": np.ones(3)})
    assert (path.read_bytes(), os.listdir(path.parent)) == (b"old", [path.name])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 2', "version 2 .* upgrade"),
        ("[2, 8]", "[2, 16]", "tensor 'a' .* do not fit"),
        ('"int8"', '"int9"', "'int9' is unknown"),
        ('"scale"', '"zero_point"', "'a:zero_point' is missing"),
        ("{", "", "its metadata is not as"),
    ],
)
def test_a_note_that_cannot_be_followed(path, old, new, message):
    lp.save_safetensors(path, {"a": lp.quantize(ref.weights((2, 8)), "int8")})
    with safe_open(path, "numpy") as file:
        note = file.metadata()["lowp_sycl"]
    assert json.loads(note)["tensors"]["a"]["format"] == "int8"
    save_file(load_file(path), other := path.with_stem("b"), {"lowp_sycl": note.replace(old, new)})
    with pytest.raises(lp.LowpValueError, match=message):
        lp.load_safetensors(other)
