"""nn.calibrate, and its statistics."""

import copy
import json

import numpy as np
import pytest
import safetensors.numpy
import torch
from architectures import tiny_model
from checkpoints import tiny_llama
from torch.testing import assert_close
from true_inputs import check_statistics, hessian

import lowp_sycl as lp
from lowp_sycl import nn

LAYER = "model.layers.1."


def test_the_statistics_are_means_over_the_tokens_that_count(tmp_path):
    model, seen = tiny_llama(torch.float32, num_hidden_layers=2), []
    ids, mask = torch.randint(90, (2, 9)), torch.ones(2, 9, dtype=torch.long)
    mask[1, 4:] = 0
    layer = model.get_submodule(f"{LAYER}mlp.down_proj")
    with layer.register_forward_pre_hook(lambda _, x: seen.append(x[0].detach())):
        model(ids), model(ids, mask)
    x = torch.cat([*seen[0], seen[1][mask > 0]])
    for padded in {"input_ids": ids, "attention_mask": mask}, (ids, mask):
        nn.calibrate(model.train(), [ids, padded]).save(tmp_path / "file")
        statistics = nn.Statistics.load(tmp_path / "file")
        assert statistics.tokens == len(x) == 31 and model.training
        assert_close(hessian(statistics, f"{LAYER}mlp.down_proj.weight"), x.T @ x / 31)
    assert len({statistics.slots[f"{LAYER}self_attn.{p}_proj.weight"][0] for p in "qkv"}) == 1
    assert "lm_head.weight" in statistics.slots and len(statistics.matrices) == 9


@pytest.mark.parametrize(
    "kind", ["mixtral", "llama4_text", "mamba", "t5", "bert", "gpt2", "t5gemma2"]
)
def test_a_sample_of_architectures(tmp_path, kind):
    check_statistics(tiny_model(kind, tmp_path))


@pytest.mark.parametrize("implementation", ["eager", "grouped_mm", "batched_mm"])
def test_each_expert_has_its_own_tokens(tmp_path, implementation):
    model, seen = tiny_model("mixtral", tmp_path), []
    model.config._experts_implementation = implementation
    model.model.layers[0].mlp.experts.register_forward_pre_hook(lambda _, x: seen.append(x))
    statistics = nn.calibrate(model, [torch.tensor([[5]])])
    (x, chosen, _), name = seen[0], "model.layers.0.mlp.experts.gate_up_proj"
    used = [k for k, slot in enumerate(statistics.slots[name]) if slot is not None]
    assert used == sorted(chosen[0].tolist())
    assert_close(hessian(statistics, name, used[0]), x.T @ x)
    unused, plain = min({0, 1, 2, 3} - set(used)), nn.quantize_model(copy.deepcopy(model), "nvfp4")
    with pytest.warns(UserWarning, match=rf"no token reached it.*{name}\[{unused}\]"):
        nn.quantize_model(model, "nvfp4", calibration=statistics)
    ours, theirs = (m.get_parameter(name).dequantize() for m in (model, plain))
    assert torch.equal(ours[unused], theirs[unused]) and not torch.equal(ours, theirs)


class Odd(torch.nn.Module):
    def __init__(self, product):
        super().__init__()
        self.layer, self.product = torch.nn.Linear(8, 6), product

    def forward(self, x):
        return self.product(self.layer.weight, x)


@pytest.mark.parametrize(
    "product",
    [
        lambda w, x: w @ x.mT,
        lambda w, x: w @ x.flatten(0, 1).T,
        lambda w, x: torch.einsum("oi,bti->bto", w, x),
        lambda w, x: x.double() @ w.double().T.contiguous(),
        lambda w, x: torch.baddbmm(torch.zeros(6), x, w.T.expand(3, 8, 6)),
        lambda w, x: [w @ row for row in x.flatten(0, 1)],
        lambda w, x: [x @ part.T for part in w.chunk(2)],
    ],
)
def test_however_torch_computes_the_product(product):
    x = torch.randn(3, 5, 8, generator=torch.Generator().manual_seed(0))
    rows = x.flatten(0, 1)
    assert_close(hessian(nn.calibrate(Odd(product), [x]), "layer.weight"), rows.T @ rows / 15)


def test_torchs_fused_transformer_layer():
    model = torch.nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    statistics = nn.calibrate(model, [torch.ones(2, 3, 16)])
    assert statistics.slots.keys() >= {"linear1.weight", "self_attn.out_proj.weight"}
    assert torch.backends.mha.get_fastpath_enabled()


def test_a_buffer_that_is_refilled_and_batches_of_inference_mode():
    rows, buffer = (
        np.random.default_rng(0).normal(size=(10, 4, 8)).astype("f4"),
        np.empty((4, 8), "f4"),
    )

    def refilled():
        for batch in rows:
            buffer[:] = batch
            yield torch.from_numpy(buffer)

    with torch.inference_mode():
        made = [torch.tensor(batch) for batch in rows]
    x = torch.from_numpy(rows).flatten(0, 1)
    for batches in refilled(), made:
        statistics = nn.calibrate(torch.nn.Sequential(torch.nn.Linear(8, 2)), batches)
        assert_close(hessian(statistics, "0.weight"), x.T @ x / 40)


def test_labels_are_the_decoders_tokens(tmp_path):
    model, ids = tiny_model("t5", tmp_path), torch.arange(3, 15).view(2, 6)
    model.config.decoder_start_token_id = 0
    labels, mask = ids.clone(), torch.ones_like(ids)
    labels[0, 2:], mask[1, 3:] = -100, 0
    found = nn.calibrate(model, [{"input_ids": ids, "attention_mask": mask, "labels": labels}])
    pairs = (ids[:1], ids[:1, :2]), (ids[1:, :3], ids[1:])
    expected = nn.calibrate(model, [{"input_ids": a, "labels": b} for a, b in pairs])
    for name in expected.slots:
        assert_close(hessian(found, name), hessian(expected, name))


def test_padding_that_cannot_be_cut_out(tmp_path):
    ids, mask = torch.arange(12).view(2, 6), torch.tensor([[1] * 6, [1] * 2 + [0] * 4])
    batch = {"input_ids": ids, "attention_mask": mask, "patches": torch.ones(7, 3)}
    assert set(nn.calibrate(tiny_llama(), [batch]).samples) == {8}
    with pytest.raises(lp.LowpValueError, match="batches of one sequence"):
        nn.calibrate(tiny_model("mixtral", tmp_path), [batch])
    with pytest.raises(lp.LowpValueError, match="batches is empty"):
        nn.calibrate(tiny_llama(), [])


def test_statistics_serve_a_fine_tune_and_no_stranger(tmp_path):
    model = tiny_llama(torch.float32)
    nn.calibrate(model, [torch.arange(64).view(2, 32)]).save(tmp_path / "new")
    tuned, stranger = copy.deepcopy(model), copy.deepcopy(model)
    for own, other in zip(tuned.parameters(), stranger.parameters(), strict=True):
        own.data += 0.01 * torch.randn_like(own)
        other.data.normal_(std=0.02)
    tuned.model.layers[0].self_attn.q_proj.reset_parameters()
    options = {"calibration": nn.Statistics.load(tmp_path / "new")}
    nn.quantize_model(tuned, "int4:32", **options)
    with pytest.raises(lp.LowpValueError, match="from another model"):
        nn.quantize_model(stranger, "int4:32", **options)
    stranger.save_pretrained(tmp_path / "stranger")
    with pytest.raises(lp.LowpValueError, match="from another model"):
        config = nn.LowpConfig("int4:32", **options)
        type(model).from_pretrained(tmp_path / "stranger", quantization_config=config)


def test_a_file_without_signs_opens(tmp_path):
    content = {"version": 1, "tokens": 9, "samples": [9], "weights": {"0.weight": [0]}}
    matrix, path = np.eye(64, dtype="f4") + 1, tmp_path / "old"
    safetensors.numpy.save_file({"0": matrix}, path, {"lowp_sycl.statistics": json.dumps(content)})
    statistics, model = nn.Statistics.load(path), torch.nn.Sequential(torch.nn.Linear(64, 64))
    plain = nn.quantize_model(copy.deepcopy(model), "int4:32")[0].weight.dequantize()
    nn.quantize_model(model, "int4:32", calibration=statistics)
    assert statistics.tokens == 9 and not torch.equal(model[0].weight.dequantize(), plain)
