"""NVFP4 in a GGUF, whose tensor scale is in NAME.scale."""

import json

import gguf
import numpy as np
import pytest
from model_files import Type, assert_same_file, layered, lowp, read_tensors, types_in, write_gguf

import lowp_sycl as lp
from lowp_sycl.models import values

EXPERTS, PLAIN = "blk.0.ffn_up_exps", "blk.0.attn_q"


def as_llama_cpp_reads(path, name):
    tensors = read_tensors(path)
    weight, scale = tensors[f"{name}.weight"], tensors[f"{name}.scale"].data
    blocks = gguf.dequantize(weight.data, weight.tensor_type)
    return (blocks.reshape(scale.size, -1) * scale[:, None]).reshape(blocks.shape)


@pytest.mark.parametrize("size", [0.1, 1e5])
def test_weights_of_any_size_keep_their_precision(tmp_path, capsys, monkeypatch, size):
    monkeypatch.setattr(values, "CHUNK_ELEMENTS", 256)
    tensors = {name: x.astype("f4") * size for name, x in layered(1, experts=3).items()}
    source, target = write_gguf(tmp_path / "in.gguf", tensors), tmp_path / "out.gguf"
    assert lowp("quantize", source, target, "NVFP4") == 0
    types, loaded = types_in(target), lp.load_gguf(target)
    # llama.cpp reads no scale for the embeddings.
    assert (types[f"{PLAIN}.weight"], types["token_embd.weight"]) == ("NVFP4", "Q4_0")
    assert set(loaded) == set(tensors)
    for name in PLAIN, EXPERTS:
        decoded, original = as_llama_cpp_reads(target, name), tensors[f"{name}.weight"]
        assert np.square(decoded - original).sum() < 0.012 * np.square(original).sum()
        np.testing.assert_array_equal(lp.asnumpy(lp.dequantize(loaded[f"{name}.weight"])), decoded)
    capsys.readouterr()
    options = "--against", source, "--formats", "ggml_nvfp4", "--output", "json"
    assert lowp("compare", target, *options) == 0
    finished, foretold = json.loads(capsys.readouterr().out)["formats"]
    assert finished["bytes"] == foretold["bytes"]
    assert finished["snr_db"] == pytest.approx(foretold["snr_db"], abs=1e-3)


def test_a_file_of_another_program(tmp_path, device):
    random, tensors = np.random.default_rng(0), {}
    for name, shape, scale in (PLAIN, (2,), [5e-5]), (EXPERTS, (3, 2), [5e-5, 7e-5, 1e-4]):
        blocks = random.integers(0, 256, (*shape, 4, 36), np.uint8)
        blocks[..., :4] &= 0x7F
        tensors[f"{name}.weight"] = blocks.reshape(*shape, -1), Type.NVFP4
        tensors[f"{name}.scale"] = tensors[f"{name}.input_scale"] = np.array(scale, "f4")
    source = write_gguf(tmp_path / "in.gguf", tensors)
    copy, again, wide = (tmp_path / name for name in ("copy", "again", "wide"))
    assert lowp("quantize", source, copy, "COPY") == lowp("quantize", copy, again, "COPY") == 0
    assert_same_file(copy, again)
    assert set(read_tensors(copy)) == set(tensors)
    assert lowp("quantize", source, wide, "F32", "--allow-requantize") == 0
    assert set(read_tensors(wide)) == {f"{PLAIN}.weight", f"{EXPERTS}.weight"}
    for name in PLAIN, EXPERTS:
        q, expected = (
            lp.load_gguf(copy, device=device)[f"{name}.weight"],
            as_llama_cpp_reads(source, name),
        )
        np.testing.assert_allclose(lp.asnumpy(lp.dequantize(q)), expected, rtol=2e-7)
        np.testing.assert_allclose(read_tensors(wide)[f"{name}.weight"].data, expected, rtol=2e-7)
