"""quantize --calibrate and --statistics."""

import collections
import os
import re
from types import SimpleNamespace

import gguf
import numpy as np
import pytest
import torch
from architectures import tiny_model
from checkpoints import loaded, save_with_tokenizer, tiny_llama, values_of, write_f16
from gguf_models import MODELS, write_model
from model_files import lowp, read_tensors, refusal
from torch.testing import assert_close
from true_inputs import check_calibration

import lowp_sycl as lp
from lowp_sycl import jobs, nn
from lowp_sycl.hf import sampling, streaming
from lowp_sycl.jobs import chunks, sequential
from lowp_sycl.nn import fast_paths
from lowp_sycl.quant.spec import Spec


def divergence(model, home):
    return jobs.evaluate(model, against=home / "model", text=home / "other").kl_divergence


def codes(output):
    return {name: values_of(x) for name, x in lp.load_checkpoint(output).items()}


def spy(monkeypatch, owner, name):
    """Each call's arguments, keywords and result."""
    calls, real = [], getattr(owner, name)

    def noted(*args, **kwargs):
        calls.append((args, kwargs, real(*args, **kwargs)))
        return calls[-1][2]

    monkeypatch.setattr(owner, name, noted)
    return calls


def inputs_of(model, ids):
    """Of each linear layer and each norm."""
    seen = {}
    for name, module in model.named_modules():
        if name.endswith(("proj", "layernorm")):
            module.register_forward_pre_hook(
                lambda _, x, name=name: seen.update({name: x[0].flatten(0, 1).double()})
            )
    with torch.no_grad():
        model(ids)
    return seen


def test_each_matrix_makes_up_for_all_before_it(home, tmp_path, monkeypatch):
    monkeypatch.setattr(fast_paths, "cpu_multiplies_bfloat16", lambda: False)
    texts, calls = spy(monkeypatch, sampling, "sampled"), spy(monkeypatch, Spec, "quantize")
    out = jobs.quantize(home / "model", tmp_path / "out", "int4:32", calibrate=True, chunks=20)
    original, quantized = loaded(home / "model"), loaded(home / "model")
    quantized.load_state_dict(codes(out))
    exact, own = (inputs_of(model, texts[0][2]) for model in (original, quantized))
    layers = [name for name in own if name.endswith("proj")]
    assert len(calls) == len(layers) == 14
    for name, ((_, target, _), _, _) in zip(layers, calls, strict=True):
        w, x, z = original.get_submodule(name).weight.detach().double(), exact[name], own[name]
        error, (n, k) = (x - z) @ w.T, z.shape
        norms = {"o_proj": "input_layernorm", "down_proj": "post_attention_layernorm"}
        if norm := norms.get(name.split(".")[-1]):
            residual = f"{name.rsplit('.', 2)[0]}.{norm}"
            error += exact[residual] - own[residual]
        h = z.T @ z / n
        damping = h.diag() * (sequential.OWN_DAMPING + k / n)
        damping += sequential.MEDIAN_DAMPING * h.diag().median()
        expected = sequential.SHARE * error.T @ z / n @ (h + damping.diag()).inverse()
        assert (torch.from_numpy(target) - w - expected).norm() <= 0.01 * expected.norm() + 1e-6, (
            name
        )


@pytest.mark.parametrize("name", ["int4:32", "nvfp4"])
def test_calibration_lowers_the_divergence(home, tmp_path, name):
    def quantized(folder, *options):
        assert lowp("quantize", home / "model", tmp_path / folder, name, *options) == 0
        return divergence(tmp_path / folder, home)

    both = quantized("a", "--calibrate", home / "text", "--save-statistics", tmp_path / "saved")
    one_pass, plain = quantized("b", "--statistics", tmp_path / "saved"), quantized("plain")
    assert both < one_pass < 0.6 * plain and quantized("own", "--calibrate") < 0.6 * plain
    assert set(os.listdir(tmp_path)) == {"a", "b", "own", "plain", "saved"}
    model = loaded(home / "model")
    nn.quantize_model(model, name, calibration=nn.Statistics.load(tmp_path / "saved"))
    key = "model.layers.1.self_attn.k_proj.weight"
    assert_close(model.get_parameter(key).dequantize(), codes(tmp_path / "b")[key])


def test_a_seed_decides_and_one_layer_at_a_time_is_in_memory(home, tmp_path, monkeypatch):
    def quantized(**options):
        options |= {"calibrate": home / "text", "chunks": 2, "force": True}
        return (
            jobs.quantize(home / "model", tmp_path / "out", "int4:32", **options)
            .files[0]
            .read_bytes()
        )

    state, first = torch.get_rng_state(), quantized()
    assert torch.equal(torch.get_rng_state(), state)
    assert quantized(seed=1)[-9999:] != first[-9999:]
    monkeypatch.setattr(streaming, "RESIDENT_SHARE", 0)
    held, load = set(), streaming.Streamed._load

    def noted(self, groups):
        load(self, groups)
        held.add(sum(not layer.mlp.up_proj.weight.is_meta for layer in self.layers.values()))

    monkeypatch.setattr(streaming.Streamed, "_load", noted)
    assert quantized(seed=0) == first and max(held) == 1


def test_its_own_text_follows_the_models_predictions(tmp_path):
    model = tiny_llama(torch.float32, initializer_range=0.15)
    model.generation_config.update(do_sample=True, top_k=1, repetition_penalty=9.0, eos_token_id=5)
    streamed = streaming.open_streamed(save_with_tokenizer(model, tmp_path))
    ids = sampling.sampled(streamed, nn.load_tokenizer(tmp_path), [7], (96, 32), 0, lambda _: None)
    assert ids.shape == (96, 32) and ids[:, 0].eq(7).all() and len(ids[:, 1].unique()) > 40
    with torch.no_grad():
        logs = model(ids).logits[:, 1:-1, :90].log_softmax(-1)
    surprise, entropy = (
        -logs.gather(-1, ids[:, 2:, None]).mean(),
        -(logs.exp() * logs).sum(-1).mean(),
    )
    assert entropy < 3.5 and abs(surprise / entropy - 1) < 0.03


@pytest.mark.parametrize(
    ("kind", "method"),
    [
        *((kind, "sequential") for kind in ("mixtral", "mamba", "t5", "bert", "falcon", "llava")),
        ("albert", "one pass"),
        ("vit", None),
        ("wav2vec2", None),
    ],
)
def test_a_sample_of_architectures(tmp_path, monkeypatch, kind, method):
    assert check_calibration(tiny_model(kind, tmp_path / "in"), tmp_path, monkeypatch) == method


def test_layers_that_pass_more_on_than_their_output_get_one_pass(home, tmp_path, monkeypatch):
    layer = type(loaded(home / "model").model.layers[0])
    forward = layer.forward

    def with_side_channel(self, x, **named):
        named["position_embeddings"][0].mul_(0.5)
        return forward(self, x, **named)

    monkeypatch.setattr(layer, "forward", with_side_channel)
    options = {"calibrate": home / "text", "chunks": 2, "save_statistics": tmp_path / "saved"}
    found = jobs.quantize(home / "model", tmp_path / "a", "int4:32", **options)
    assert "calibrated in one pass" in found.notices[-1]
    again = jobs.quantize(home / "model", tmp_path / "b", "int4:32", statistics=tmp_path / "saved")
    assert_close(codes(found), codes(again), rtol=0, atol=0)


def test_an_expert_that_saw_no_token_is_named(tmp_path, capsys):
    model = tiny_model("mixtral", tmp_path / "in")
    model.config.max_position_embeddings = 16
    model.model.layers[0].mlp.gate.weight.data.zero_()
    command = "quantize", save_with_tokenizer(model, tmp_path / "in"), tmp_path / "out", "int4:32"
    assert lowp(*command, "--calibrate", "--chunks", 2) == 0
    found = re.search(
        r"no token reached \S+layers.0\S+experts.* and 2 more", capsys.readouterr().err
    )
    assert found


def test_a_gguf(home, tmp_path, capsys):
    source = write_f16(home / "model", tmp_path / "f16.gguf")
    assert divergence(source, home) < 1e-6

    def quantized(name, *options):
        assert lowp("quantize", source, tmp_path / name, *options) == 0
        return divergence(tmp_path / name, home)

    calibrating = "--calibrate", home / "text", "--original", home / "model"
    plain = quantized("plain", "Q4_0", "--pure")
    ours = quantized(
        "ours", "Q4_0", "--pure", *calibrating, "--save-statistics", tmp_path / "saved"
    )
    one_pass = quantized("one", "Q4_0", "--pure", "--statistics", tmp_path / "saved")
    assert ours < one_pass < 0.8 * plain
    assert quantized("bits", "--bits", "4.6", *calibrating) < 0.8 * plain
    assert quantized("fp4", "NVFP4", *calibrating) < 0.8 * quantized("plain fp4", "NVFP4")
    assert "no token reached" not in capsys.readouterr().err
    command = "quantize", source, tmp_path / "out.gguf", "Q4_0", *calibrating[:2]
    tiny_llama(num_hidden_layers=2, hidden_size=64).save_pretrained(tmp_path / "else")
    line = refusal(capsys, *command, "--original", tmp_path / "else")
    assert "the model that it was converted from" in line


def test_a_size_leaves_room_for_the_record(home, tmp_path):
    source = write_f16(home / "model", tmp_path / "f16.gguf")
    options = {"calibrate": True, "chunks": 1, "original": home / "model", "force": True}
    least = jobs.quantize(source, tmp_path / "out", bits=4.6, **options).bytes
    out = jobs.quantize(source, tmp_path / "out", size=least - 1, **options)
    assert out.path.stat().st_size == out.bytes < least and out.rules


@pytest.mark.parametrize(
    "name", list({name.split()[0]: name for name in reversed(MODELS)}.values())
)
def test_each_family_of_gguf_calibrates_itself(name, tmp_path, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_TOKENS", 16)
    source = write_model(tmp_path / "in.gguf", name, decoded=True)
    texts, rows = spy(monkeypatch, sampling, "sampled"), spy(monkeypatch, sequential, "rows_in")
    ours = jobs.quantize(source, tmp_path / "ours.gguf", "Q4_0", calibrate=True, chunks=32)
    assert all(found for *_, found in rows) and not ours.notices
    plain = jobs.quantize(source, tmp_path / "plain.gguf", "Q4_0")
    with torch.no_grad():
        exact, *others = (nn.from_pretrained(x)(texts[0][2]).logits for x in (source, ours, plain))
    errors = [(x - exact).square().sum(-1).median() for x in others]
    assert errors[0] < errors[1]


def test_columns_that_the_converter_reordered(home, tmp_path, capsys):
    """The order within an MLP does not change the model, so it must not change the result."""
    same, other = (write_f16(home / "model", tmp_path / name) for name in ("same", "other"))
    order = np.random.default_rng(0).permutation(256)
    for tensor in gguf.GGUFReader(other, "r+").tensors:
        if re.search(r"ffn_(up|gate|down)", tensor.name):
            tensor.data[:] = tensor.data.take(order, axis=int("down" in tensor.name))
    original = "--original", home / "model", "--force"
    for options in (
        ("--calibrate", home / "text", "--save-statistics", tmp_path / "saved"),
        ("--statistics", tmp_path / "saved"),
    ):
        found = []
        for source in same, other:
            assert lowp("quantize", source, tmp_path / "out", "Q4_0", *options, *original) == 0
            found.append(divergence(tmp_path / "out", home))
        assert found[1] == pytest.approx(found[0], rel=0.2)
        assert "no token reached" not in capsys.readouterr().err
    assert read_tensors(tmp_path / "out")["blk.0.ffn_down.weight"].tensor_type.name.startswith("Q4")


def test_a_gguf_that_cannot_be_run_needs_its_original(tmp_path, capsys):
    source = write_model(tmp_path / "in.gguf", keys={"unknown_setting": 3}, decoded=True)
    assert "give --original" in refusal(
        capsys, "quantize", source, tmp_path / "out", "Q4_0", "--calibrate"
    )


def test_refusals(home, tmp_path, capsys):
    def fails(*options, model=home / "model"):
        return refusal(capsys, "quantize", model, tmp_path / "out", "int8", *options)

    text = tmp_path / "text"
    for content, words in (
        (b"", "0 tokens, and 64 are needed"),
        (b"w1 w2", "has 2 tokens"),
        (b"\xe9", "UTF-8"),
    ):
        text.write_bytes(content)
        assert words in fails("--calibrate", text)
    assert "only one of" in fails("--calibrate", text, "--statistics", text)
    assert "is the input" in fails("--calibrate", text, "--save-statistics", text, "--force")
    assert "no calibration statistics" in fails(
        "--statistics", home / "model" / "model.safetensors"
    )
    tiny_llama(hidden_size=64).save_pretrained(small := tmp_path / "small")
    assert "has no tokenizer" in fails("--calibrate", home / "text", model=small)
    nn.calibrate(loaded(small), torch.tensor([[1, 2]])).save(tmp_path / "saved")
    assert "calibrate this model" in fails("--statistics", tmp_path / "saved")
    stranger = loaded(home / "model")
    stranger.apply(lambda m: isinstance(m, torch.nn.Linear) and m.reset_parameters())
    nn.calibrate(stranger, torch.tensor([[1, 2]])).save(tmp_path / "saved")
    assert "from another model" in fails("--statistics", tmp_path / "saved")
    encoder = save_with_tokenizer(tiny_model("bert", tmp_path / "bert"), tmp_path / "bert")
    assert "give --calibrate some data" in fails("--calibrate", model=encoder)
    assert not (tmp_path / "out").exists()


def test_statistics_in_an_empty_output_fail_first_or_are_kept(home, tmp_path, monkeypatch):
    (out := tmp_path / "out").mkdir()
    options, texts = {"calibrate": True, "chunks": 1}, spy(monkeypatch, sampling, "sampled")
    with pytest.raises(lp.LowpValueError, match="inside the output"):
        jobs.quantize(home / "model", out, "int8", **options, save_statistics=out / "stats")
    assert not texts
    jobs.quantize(home / "model", out, "int8", **options, save_statistics=out / "stats", force=True)
    assert nn.Statistics.load(out / "stats").tokens == 2 * 64


def test_torch_gets_the_gpu_that_is_named_and_the_cpu_takes_over(monkeypatch):
    def queue(selector, name="Arc"):
        return SimpleNamespace(
            sycl_device=SimpleNamespace(is_gpu=True, name=name, filter_string=selector)
        )

    monkeypatch.setattr(torch.xpu, "device_count", lambda: 2)
    monkeypatch.setattr(streaming, "queue_for", lambda own: queue(f"level_zero:gpu:{own.index}"))
    for backend in "level_zero", "opencl":
        assert streaming.torch_device(queue(f"{backend}:gpu:1")) == torch.device("xpu", 1)
    assert streaming.torch_device(queue("opencl:gpu:1", "another make")).type == "cpu"
    tried, notices = collections.Counter(), []

    def work(device):
        tried[str(device)] += 1
        if device.type == "xpu":
            raise torch.OutOfMemoryError
        return "done"

    assert streaming.on_best_device(work, queue("level_zero:gpu:1"), notices) == "done"
    assert tried == {"xpu:1": 1, "cpu": 1} and "too little memory" in notices[0]
