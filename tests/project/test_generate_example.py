"""examples/generate.py against a Llama forward pass in NumPy, with no cache."""

import runpy
import shutil

import gguf
import numpy as np
import pytest
from model_files import quantized_smollm2
from toolkit import ROOT

import lowp_sycl as lp


@pytest.fixture(scope="module")
def example():
    return runpy.run_path(str(ROOT / "examples/generate.py"))


def in_float16(x):
    return x.astype("f2").astype("f4")


def reference_logits(weights, tokens, heads, base, eps, cached=in_float16):
    """The logits after each token. `weights` has float32 arrays under the file's names."""
    n, x = len(tokens), weights["token_embd.weight"][tokens]
    size = x.shape[1] // heads
    frequencies = base ** (-np.arange(0, size, 2) / size) / weights.get("rope_freqs.weight", 1)
    turns = np.exp(1j * np.outer(np.arange(n), frequencies)).astype("c8")[:, None]

    def norm(v, name):
        return v / np.sqrt((v * v).mean(-1, keepdims=True) + eps) * weights[f"{name}.weight"]

    def project(v, name):
        return v @ weights[f"{name}.weight"].T

    for layer in range(sum(name.endswith("attn_q.weight") for name in weights)):
        at = f"blk.{layer}."
        h = norm(x, at + "attn_norm")
        q, k, v = (project(h, f"{at}attn_{c}").reshape(n, -1, size) for c in "qkv")
        q, k = ((a.view("c8") * turns).view("f4") for a in (q, k))
        k, v = (cached(a.reshape(n, -1)).reshape(a.shape) for a in (k, v))
        k, v = (a.repeat(heads // a.shape[1], axis=1) for a in (k, v))
        scores = np.where(np.tri(n), np.einsum("ihd,jhd->hij", q, k) / size**0.5, -np.inf)
        shares = np.exp(scores - scores.max(-1, keepdims=True))
        mixed = np.einsum("hij,jhd->ihd", shares / shares.sum(-1, keepdims=True), v)
        x = x + project(mixed.reshape(n, -1), at + "attn_output")
        h = norm(x, at + "ffn_norm")
        gate = project(h, at + "ffn_gate")
        silu = gate * (1 + np.tanh(gate / 2)) / 2
        x = x + project(silu * project(h, at + "ffn_up"), at + "ffn_down")
    return project(norm(x, "output_norm"), "output" if "output.weight" in weights else "token_embd")


def decoded(tensors):
    return {t.name: gguf.dequantize(t.data, t.tensor_type) for t in tensors}


@pytest.fixture(scope="module")
def smollm2(tmp_path_factory):
    """The files in F16 and in Q4_K_M."""
    folder = tmp_path_factory.mktemp("smollm2")
    yield quantized_smollm2(folder)
    shutil.rmtree(folder)


@pytest.mark.slow
def test_smollm2_gives_the_references_greedy_tokens(example, smollm2, capsys):
    path = smollm2[0]
    tensors = lp.load_gguf(path)
    tokenizer = example["tokenizer_of"](tensors.metadata)
    prompt = tokenizer.encode("Once upon a time, in a small village by the sea,").ids
    steps = example["Llama"](tensors, 40).generate(prompt)
    made = [next(steps) for _ in range(24)]
    weights = {name: lp.asnumpy(x).astype("f4") for name, x in tensors.items()}
    logits = reference_logits(weights, prompt + made[:-1], heads=9, base=1e5, eps=1e-5)
    assert list(logits[len(prompt) - 1 :].argmax(-1)) == made

    example["main"]([str(path), "--tokens", "1"])
    assert capsys.readouterr().out == "The capital of France is Paris\n"


def test_a_cache_in_q8_0_gives_the_same_text(example, smollm2, capsys):
    example["main"]([str(smollm2[0]), "--tokens", "1", "--cache", "q8_0"])
    assert capsys.readouterr().out == "The capital of France is Paris\n"


@pytest.mark.slow
def test_smollm2_in_q4_k_m_gives_the_references_text(example, smollm2, shape):
    path = smollm2[1]
    tensors = lp.load_gguf(path)
    tokenizer = example["tokenizer_of"](tensors.metadata)
    prompt = tokenizer.encode("The capital of France is").ids
    steps = example["Llama"](tensors, 16).generate(prompt)
    made = [next(steps) for _ in range(8)]
    weights = decoded(gguf.GGUFReader(path).tensors)
    logits = reference_logits(weights, prompt + made[:-1], heads=9, base=1e5, eps=1e-5)
    assert list(logits[len(prompt) - 1 :].argmax(-1)) == made
    assert tokenizer.decode(made).startswith(" Paris")


def write_quantized(path, architecture="llama", factor=None):
    """Two layers in several formats, with rope_freqs and an output matrix of its own."""
    random, kinds = np.random.default_rng(0), gguf.GGMLQuantizationType
    writer = gguf.GGUFWriter(path, architecture)
    if factor:
        writer.add_rope_scaling_factor(factor)
    writer.add_block_count(2)
    writer.add_embedding_length(64)
    writer.add_head_count(4)
    writer.add_head_count_kv(2)
    writer.add_layer_norm_rms_eps(1e-5)
    shapes = {"token_embd": (50, 64), "output": (50, 64), "output_norm": (64,), "rope_freqs": (8,)}
    for at in "blk.0.", "blk.1.":
        rows = {"attn_q": 64, "attn_k": 32, "attn_v": 32, "attn_output": 64}
        rows |= {"ffn_gate": 96, "ffn_up": 96}
        shapes |= {at + name: (count, 64) for name, count in rows.items()}
        shapes |= {at + "ffn_down": (64, 96), at + "attn_norm": (64,), at + "ffn_norm": (64,)}
    for k, (name, shape) in enumerate(shapes.items()):
        values = random.uniform(0.5, 2, shape) if len(shape) == 1 else random.normal(0, 0.1, shape)
        kind = kinds.F32 if len(shape) == 1 else (kinds.Q8_0, kinds.Q4_0)[k // 2 % 2]
        writer.add_tensor(
            f"{name}.weight", gguf.quantize(values.astype("f4"), kind), raw_dtype=kind
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.mark.parametrize("factor", [None, 4.0])
def test_a_quantized_model_gives_the_references_logits(example, tmp_path, shape, factor):
    """A factor with no type of scaling is linear, as in llama.cpp."""
    write_quantized(path := tmp_path / "tiny.gguf", factor=factor)
    tokens, weights = list(range(37)), decoded(gguf.GGUFReader(path).tensors)
    weights["rope_freqs.weight"] = weights["rope_freqs.weight"] * (factor or 1)
    expected = reference_logits(weights, tokens, 4, 1e4, 1e-5)
    model = example["Llama"](lp.load_gguf(path), 37)
    for start, end in (0, 30), (30, 31), (31, 32), (32, 33), (33, 37):
        np.testing.assert_allclose(model.logits(tokens[start:end]), expected[end - 1], atol=2e-3)
    with pytest.raises(ValueError, match="room for 37 tokens"):
        model.logits([0])


@pytest.mark.parametrize(
    ("architecture", "arguments", "message"),
    [
        ("gpt2", ["--ids", "1"], "runs the llama architecture, not 'gpt2'"),
        ("llama", [], "pass the prompt as --ids"),
        ("llama", ["--ids", "1", "50"], "is 50"),
        ("llama", ["--ids", "50"], "is 50"),
    ],
)
def test_what_it_cannot_run_is_named(example, tmp_path, capsys, architecture, arguments, message):
    write_quantized(path := tmp_path / "tiny.gguf", architecture)
    with pytest.raises(SystemExit):
        example["main"]([str(path), *arguments])
    assert message in capsys.readouterr().err
