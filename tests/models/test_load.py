"""lp.load_safetensors and lp.load_gguf."""

import json
import pickle
import struct
from collections.abc import Mapping

import gguf
import ml_dtypes
import numpy as np
import pytest
from model_files import Type, lowp, tiny_llama, weights, write_gguf
from safetensors.numpy import save_file
from toolkit import assert_same, run_python

import lowp_sycl as lp


def write_raw(path, tensors, padding=0):
    """Each tensor is (dtype, shape, bytes): the package cannot write these types from NumPy."""
    header, data = {}, b""
    for name, (dtype, shape, content) in tensors.items():
        span = [len(data), len(data) + len(content)]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": span}
        data += content
    text = json.dumps(header).encode() + b" " * padding
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)
    return path


def test_safetensors_types_and_shapes(tmp_path, device):
    names = "bool uint8 int8 uint16 int16 uint32 int32 uint64 int64 float16 float32 float64"
    tensors = {name: (1000 * weights(3, 5)).astype(name) for name in names.split()}
    tensors |= {"bf16": weights(2, 3, 4, dtype=ml_dtypes.bfloat16)}
    tensors |= {"scalar": np.array(2.5, "f4"), "empty": np.zeros((0, 4), "f2")}
    save_file(tensors, tmp_path / "m.safetensors", {"format": "pt"})
    model = lp.load_safetensors(str(tmp_path / "m.safetensors"), device=device)
    assert isinstance(model, Mapping) and set(model) == set(tensors)
    assert model.metadata == {"format": "pt"}
    for name, x in model.items():
        assert isinstance(x, lp.Array)
        assert lp.capabilities(x.device) == lp.capabilities(device)
        assert_same(lp.asnumpy(x), tensors[name])


@pytest.mark.parametrize("padding", [0, 1])
def test_narrow_floats_at_any_offset(tmp_path, padding):
    tensors = {
        "e4m3": ("F8_E4M3", [3], b"\x38\x7e\xc0"),
        "e5m2": ("F8_E5M2", [2], b"\x3c\x7b"),
        "e8m0": ("F8_E8M0", [2], b"\x7f\x82"),
        "fp4": ("F4", [2, 2], b"\x72\x1c"),
        "bf16": ("BF16", [1], b"\xc0\x3f"),
        "complex": ("C64", [1], bytes(8)),
    }
    model = lp.load_safetensors(write_raw(tmp_path / "m.safetensors", tensors, padding))
    for name, dtype, expected in [
        ("e4m3", "float8_e4m3fn", [1, 448, -2]),
        ("e5m2", "float8_e5m2", [1, 57344]),
        ("e8m0", "float8_e8m0fnu", [1, 8]),
        ("fp4", "float4_e2m1fn", [[1, 6], [-2, 0.5]]),
        ("bf16", "bfloat16", [1.5]),
    ]:
        assert_same(lp.asnumpy(model[name]), np.array(expected, "f4").astype(dtype))
    # Nothing is read until it is asked for.
    assert "complex" in model
    with pytest.raises(lp.LowpValueError, match="'complex' is C64"):
        model["complex"]


def test_lookups(tmp_path):
    path = write_gguf(tmp_path / "m.gguf", tiny_llama())
    model, before = lp.load_gguf(path), path.read_bytes()
    assert list(model) == list(tiny_llama()) and len(model) == 7
    assert model.get("absent") is None
    with pytest.raises(KeyError, match="no tensor 'absent'"):
        model["absent"]
    x = model["output.weight"]
    lp.neg(x, out=x)
    assert_same(lp.asnumpy(model["output.weight"]), tiny_llama()["output.weight"])
    assert path.read_bytes() == before


def test_wrong_paths(tmp_path):
    for load in lp.load_gguf, lp.load_safetensors:
        with pytest.raises(FileNotFoundError, match="absent") as caught:
            load(tmp_path / "absent")
        assert isinstance(caught.value, lp.LowpError)
        with pytest.raises(lp.LowpTypeError, match="path must be"):
            load(3)
    with pytest.raises(lp.LowpValueError, match=r"lp\.load_gguf"):
        lp.load_safetensors(write_gguf(tmp_path / "m.gguf", tiny_llama()))
    with pytest.raises(lp.LowpValueError, match=r"no \.safetensors file"):
        lp.load_safetensors(tmp_path)


def test_damaged_safetensors(tmp_path):
    path = tmp_path / "m.safetensors"
    whole = write_raw(path, {"a": ("F16", [4], bytes(8))}).read_bytes()
    claims = [struct.pack("<Q", 1 << 60) + whole[8:], whole.replace(b"[4]", b"[9]")]
    for content in [*(whole[:n] for n in range(len(whole))), *claims, b"PK\3\4" + bytes(99)]:
        path.write_bytes(content)
        with pytest.raises(lp.LowpValueError, match=r"m\.safetensors cannot be read"):
            lp.load_safetensors(path)


def test_extra_bytes_are_named(tmp_path):
    path = write_raw(tmp_path / "m.safetensors", {"a": ("F16", [4], bytes(8))})
    path.write_bytes(path.read_bytes() + bytes(14))
    with pytest.raises(lp.LowpValueError, match=r"has 14 extra bytes after .*truncate -s -14"):
        lp.load_safetensors(path)


@pytest.fixture
def index(tmp_path):
    """The index of a folder with two shards."""
    names = {"a": "model-00001-of-00002.safetensors", "b": "model-00002-of-00002.safetensors"}
    for value, (name, shard) in enumerate(names.items()):
        save_file({name: np.full(2, value, "f4")}, tmp_path / shard)
    path = tmp_path / "model.safetensors.index.json"
    path.write_text(json.dumps({"metadata": {}, "weight_map": names}, indent=1))
    return path


def contents(path):
    return {name: lp.asnumpy(x).tolist() for name, x in lp.load_safetensors(path).items()}


def test_shards(index):
    expected, folder = {"a": [0, 0], "b": [1, 1]}, index.parent
    save_file({"a": np.ones(9, "f4")}, folder / "consolidated.safetensors")
    assert contents(folder) == contents(index) == expected
    index.write_text(index.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert contents(folder) == expected
    index.unlink()
    with pytest.raises(lp.LowpValueError, match="'a' is there twice"):
        contents(folder)
    (folder / "consolidated.safetensors").rename(folder / "._model.safetensors")
    assert contents(folder) == expected
    (folder / "model-00002-of-00002.safetensors").unlink()
    with pytest.raises(lp.LowpValueError, match="one of 2 shards"):
        contents(folder)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("00002-of", "00003-of", "00003-of-00002.safetensors is missing"),
        ('"b"', '"c"', "lacks tensor 'c'"),
        ('"model-00002', '"../model-00002', "outside its folder"),
        ("weight_map", "weights", 'no "weight_map"'),
        ("}", "", "is not valid JSON"),
    ],
)
def test_bad_indexes(index, old, new, words):
    index.write_text(index.read_text().replace(old, new))
    with pytest.raises(lp.LowpValueError, match=words):
        lp.load_safetensors(index.parent)


def test_a_stale_index_is_named(index):
    index.write_text(index.read_text().replace("of-00002", "of-00005"))
    with pytest.raises(lp.LowpValueError, match=r"index\.json is stale.*move the index away"):
        contents(index.parent)
    index.unlink()
    assert contents(index.parent) == {"a": [0, 0], "b": [1, 1]}


def test_gguf_arrays_and_metadata(tmp_path, device):
    tensors = {name: weights(2, 3, dtype=name) for name in ("f2", "f4", "f8", "bfloat16")}
    tensors |= {name: np.arange(5, dtype=name) for name in ("i1", "i2", "i4", "i8")}

    def extra(writer):
        writer.add_array("nested", [[1, 2], [3]])
        writer.add_bool("flag", True)

    model = lp.load_gguf(write_gguf(tmp_path / "m.gguf", tensors, extra), device=device)
    for name, expected in tensors.items():
        assert_same(lp.asnumpy(model[name]), expected)
    metadata = model.metadata
    assert (metadata["general.architecture"], metadata["llama.block_count"]) == ("llama", 11)
    assert metadata["tokenizer.ggml.tokens"] == ["a", "", "\N{SNOWMAN}", "\udcff"]
    assert metadata["tokenizer.ggml.scores"] == [0.5, -1, 2, 0]
    assert metadata["nested"] == [[1, 2], [3]] and metadata["flag"] is True


@pytest.mark.parametrize("kind", gguf.quants._type_traits, ids=lambda kind: kind.name)
def test_every_type_that_the_gguf_package_decodes(tmp_path, kind):
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    # With bit 6 clear in every byte, no half scale is NaN or infinite.
    data = np.random.default_rng(0).integers(0, 256, (3, 2 * block_bytes), "u1") & 0xBB
    x = lp.load_gguf(write_gguf(tmp_path / "m.gguf", {"t": (data, kind)}))["t"]
    assert x.shape == (3, 2 * block_size)
    assert isinstance(x, lp.Array if kind == Type.BF16 else lp.Quantized)
    got = lp.cast(x, "float32") if kind == Type.BF16 else lp.dequantize(x)
    assert isinstance(got, lp.Array)
    np.testing.assert_array_equal(lp.asnumpy(got), gguf.dequantize(data, kind))


@pytest.mark.parametrize(("type_id", "name"), [(15, "q8_k"), (153, "type 153")])
def test_an_unreadable_type_spoils_only_its_tensor(tmp_path, capsys, type_id, name):
    tensors = {"k": (np.full((1, 292), 7, "u1"), Type.Q8_K), "x.weight": weights(4, 32)}
    path, target = write_gguf(tmp_path / "m.gguf", tensors), tmp_path / "out.gguf"
    old, new = (struct.pack("<QQI", 256, 1, number) for number in (15, type_id))
    path.write_bytes(path.read_bytes().replace(old, new))
    model = lp.load_gguf(path)
    assert_same(lp.asnumpy(model["x.weight"]), tensors["x.weight"])
    with pytest.raises(lp.LowpValueError, match=f"'k' is {name}, a type that"):
        model["k"]
    assert lowp("quantize", path, target, "Q8_0") == 0
    assert new in target.read_bytes() and bytes([7] * 292) in target.read_bytes()


def test_split_gguf(tmp_path):
    write_gguf(tmp_path / "m.gguf", tiny_llama(), split_max_tensors=3)
    model = lp.load_gguf(tmp_path / "m-00002-of-00003.gguf")
    assert model.metadata["llama.block_count"] == 11
    for name, expected in tiny_llama().items():
        assert_same(lp.asnumpy(model[name]), expected)


def test_gguf_needs_no_package_and_a_missing_one_is_named(tmp_path):
    script = """
import sys
sys.modules.update(gguf=None, safetensors=None)
import lowp_sycl as lp, lowp_sycl.jobs.comparison
from lowp_sycl.cli.main import main
main(["quantize", *sys.argv[1:], "Q8_0"])
print(lp.load_gguf(sys.argv[2])["output.weight"].format)
try:
    lp.load_safetensors("m")
except lp.LowpError as error:
    print(str(error).partition(": ")[2])
"""
    source = write_gguf(tmp_path / "in.gguf", tiny_llama())
    lines = run_python("-c", script, source, tmp_path / "out.gguf").stdout.splitlines()
    assert lines[-2:] == ["q8_0", "pip install safetensors"]


def test_a_tensor_of_too_many_axes(tmp_path):
    entry = {"dtype": "F32", "shape": [1] * 65, "data_offsets": [0, 4]}
    header = json.dumps({"x": entry}).encode()
    (tmp_path / "x").write_bytes(len(header).to_bytes(8, "little") + header + bytes(4))
    with pytest.raises(lp.LowpValueError, match="'x' has 65 axes"):
        lp.load_safetensors(tmp_path / "x")["x"]


@pytest.mark.parametrize("shape", [(48, 48), (16, 16, 3, 3), (3, 768)])
def test_comfyuis_tensors_have_their_recorded_shape(tmp_path, shape, device):
    x = weights(9, 256, dtype="float32")
    coded = gguf.quantize(x, Type.Q8_0)

    def recorded(writer):
        for name in "qf":
            writer.add_array(f"comfy.gguf.orig_shape.{name}", list(shape))
        writer.add_array("comfy.gguf.orig_shape.wrong", [5, 5])

    tensors = {"q": (coded, Type.Q8_0), "f": x, "wrong": x}
    model = lp.load_gguf(write_gguf(tmp_path / "a.gguf", tensors, recorded), device=device)
    q, values = model["q"], gguf.dequantize(coded, Type.Q8_0).reshape(shape)
    assert_same(lp.asnumpy(model["f"]), x.reshape(shape))
    lp.save_safetensors(tmp_path / "saved", {"q": q})
    for same in q, pickle.loads(pickle.dumps(q)), lp.load_safetensors(tmp_path / "saved")["q"]:
        assert_same(lp.asnumpy(lp.dequantize(same)), values)
    assert lp.error(values, q, axis=0).noise.max() == 0
    if shape == (48, 48):
        for refused in lambda: q[1:], lambda: lp.linear(np.ones(48, "f4"), q):
            with pytest.raises(lp.LowpValueError, match="run across its rows"):
                refused()
    with pytest.raises(lp.LowpValueError, match=r"orig_shape.wrong is \[5, 5\]"):
        model["wrong"]
