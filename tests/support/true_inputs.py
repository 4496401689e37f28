"""Checks calibration on any model of transformers, against what hooks and gradients show."""

import collections
import copy

import numpy as np
import torch
import transformers
from architectures import inputs_for, output_of
from checkpoints import save_with_tokenizer, write_text
from transformers.pytorch_utils import Conv1D

import lowp_sycl as lp
from lowp_sycl import jobs, nn
from lowp_sycl.jobs import chunks
from lowp_sycl.nn.watching import weights_of


def hessian(statistics, name, expert=0):
    return torch.from_numpy(np.array(statistics.matrices[statistics.slots[name][expert]]))


def _assert_near(actual, expected, name):
    assert (actual - expected).norm() <= 1e-3 * expected.norm(), name


def _check_hooks(model, inputs, statistics):
    """A layer that is called as a module has just the inputs of those calls."""
    seen, hooks = collections.defaultdict(list), []
    names = {id(places[0].held): places[0].name for places in weights_of(model)}

    def note(module, given):
        seen[names[id(module.weight)]] += [x.reshape(-1, x.shape[-1]).clone() for x in given[:1]]

    for module in model.modules():
        if type(module) in (torch.nn.Linear, Conv1D) and id(module.weight) in names:
            hooks.append(module.register_forward_pre_hook(note))
    torch.manual_seed(0)
    with torch.no_grad():
        model(**inputs)
    for hook in hooks:
        hook.remove()
    for name, each in seen.items():
        if each and (x := torch.cat(each).float()).any():
            _assert_near(hessian(statistics, name), x.T @ x / len(x), name)


def _check_gradients(model, inputs, statistics):
    """However a product is computed, the rows of its weight's gradient are sums of its inputs."""
    torch.manual_seed(0)
    output = next(x for x in model(**inputs).values() if torch.is_tensor(x) and x.ndim)
    weights = [p[0] for p in weights_of(model) if p[0].held.requires_grad]
    weights = [p for p in weights if not isinstance(p.module, torch.nn.Embedding)]
    if not (weights and output.requires_grad):
        return
    tied = {id(m.weight) for m in model.modules() if isinstance(m, torch.nn.Embedding)}
    loss = (output.nan_to_num(0, 0, 0) * torch.randn_like(output)).sum()
    gradients = torch.autograd.grad(loss, [p.held for p in weights], allow_unused=True)
    for place, gradient in zip(weights, gradients, strict=True):
        # These have a second use, in which their rows are the inputs.
        if gradient is None or id(place.held) in tied or "embedding_projection" in place.name:
            continue
        gradient = gradient.mT if place.is_transposed else gradient
        for expert, rows in enumerate(gradient if gradient.ndim == 3 else [gradient]):
            if rows.any():
                assert statistics.slots.get(place.name, [None] * 99)[expert] is not None, place.name
                # That holds for any of the columns too, and all of a wide layer's would be slow.
                matrix, rows = hessian(statistics, place.name, expert)[:256, :256], rows[:, :256]
                sizes, axes = torch.linalg.eigh(matrix.double())
                outside = rows.double() @ axes[:, sizes < 1e-9 * sizes[-1]]
                # A deep random model may leave inputs whose squares are subnormal in float32.
                assert outside.norm() <= 0.02 * rows.norm() or sizes[-1] < 1e-36, place.name


def _check_padding(model, inputs):
    """A padded batch gives what its sequences give one by one."""
    names = [name for name in inputs if name.endswith("input_ids")]
    short = inputs | {name: inputs[name][:, : 5 + k] + 1 for k, name in enumerate(names)}
    batch = dict(inputs)
    for name in names:
        padded = torch.nn.functional.pad(short[name], (0, 8 - short[name].shape[1]), value=2)
        batch[name] = torch.cat([inputs[name], padded])
        batch[name.replace("input_ids", "attention_mask")] = (batch[name] != 2).long()
    torch.manual_seed(0)
    found = nn.calibrate(model, [batch])
    torch.manual_seed(0)
    expected = nn.calibrate(model, [short, inputs])
    assert found.slots == expected.slots and found.samples == expected.samples
    for slot, (own, other) in enumerate(zip(found.matrices, expected.matrices, strict=True)):
        _assert_near(torch.from_numpy(own), torch.from_numpy(other), slot)


def check_statistics(model):
    inputs = inputs_for(model)
    torch.manual_seed(0)
    statistics = nn.calibrate(model, [inputs])
    _check_hooks(model, inputs, statistics)
    _check_gradients(model, inputs, statistics)
    # The default config of this one lacks a setting that it needs for a mask.
    if "input_ids" in inputs and model.config.model_type != "qwen2_5_omni_thinker":
        _check_padding(model, inputs)


def check_calibration(model, folder, monkeypatch):
    """Returns the method of `quantize --calibrate`, or None after a refusal that is right."""
    monkeypatch.setattr(chunks, "CHUNK_TOKENS", 32)
    # For some architectures, transformers would take its own class of tokenizer.
    monkeypatch.setattr(
        chunks, "load_tokenizer", transformers.PreTrainedTokenizerFast.from_pretrained
    )
    source = save_with_tokenizer(copy.deepcopy(model), folder / "source")
    write_text(folder / "text", 32 * 4)
    try:
        jobs.quantize(source, folder / "out", "int8", dry_run=True)
    except lp.LowpValueError:
        return None
    try:
        found = jobs.quantize(source, folder / "out", "int8", calibrate=folder / "text", chunks=4)
    except lp.LowpValueError as error:
        assert model.main_input_name != "input_ids" and "nn.calibrate" in str(error), error
        return None
    actual, expected = output_of(nn.from_pretrained(found.path)), output_of(model)
    finite = expected.abs() < 1e30
    # The length of speech depends on the weights.
    if "speech" not in model.config.model_type or actual.shape == expected.shape:
        assert (actual - expected)[finite].norm() < 0.2 * expected[finite].norm()
    return found.record["calibration"]["method"]
