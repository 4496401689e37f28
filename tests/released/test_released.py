"""What released versions stored still opens, whole. The files beside this one are theirs."""

import json
import pickle
import shutil
from pathlib import Path

import dpnp
import numpy as np
import torch

import lowp_sycl as lp
from lowp_sycl import nn
from lowp_sycl.check import samples
from lowp_sycl.cli.main import main

HERE = Path(__file__).parent
KINDS = {"numpy": np.ndarray, "dpnp": dpnp.ndarray, "Array": lp.Array}


def test_pickles():
    """Each entry is an object with its values, under the name of its type, or format and kind."""
    stored = pickle.loads((HERE / "pickles-0.1.0.pickle").read_bytes())
    assert len(stored) == 8
    for name, (x, values) in stored.items():
        if isinstance(x, lp.Quantized):
            format, kind = name.split()
            assert (x.format, type(x.data)) == (format, KINDS[kind])
            x = lp.dequantize(x)
        else:
            assert (type(x), x.dtype) == (lp.Array, name)
        assert lp.asnumpy(x).astype("f4").tolist() == values


def test_a_run_serves_as_a_baseline_and_its_results_stand(capsys, monkeypatch):
    # That release drew the inputs of ggml's formats by NumPy's own methods.
    monkeypatch.setattr(samples, "Portable", lambda random: random)
    path = HERE / "run-0.1.0.json"
    old = json.loads(path.read_text())
    names = ",".join(case["name"] for case in old["cases"])
    assert main(["test", "-o", names, "--baseline", str(path), "--output", "json"]) == 0
    new = json.loads(capsys.readouterr().out)
    assert new.keys() >= old.keys() and new["version"] == old["version"]
    for before, after in zip(old["cases"], new["cases"], strict=True):
        assert after.keys() >= before.keys()
        assert [after[k] for k in ("name", "input_hash", "hash")] == [
            before[k] for k in ("name", "input_hash", "hash")
        ]


def test_version_1_of_the_stored_format():
    """Beside each tensor, the file holds its values in float32."""
    stored = lp.load_safetensors(HERE / "stored-1.safetensors")
    names = [name for name in stored if not name.endswith(" values")]
    assert (len(names), stored.metadata) == (7, {"purpose": "a test"})
    for name in names:
        x = stored[name]
        if isinstance(x, lp.Quantized):
            assert x.format == name.partition(":")[0]
            x = lp.dequantize(x)
        else:
            assert x.dtype == name
        assert lp.asnumpy(x).astype("f4").tolist() == lp.asnumpy(stored[f"{name} values"]).tolist()


def test_a_baseline_with_inputs_that_have_changed_since_is_no_regression(capsys):
    path = HERE / "run-0.1.0.json"
    assert main(["test", "-p", "f16,format=(q8_0|int8),", "--baseline", str(path)]) == 0
    last = capsys.readouterr().out.splitlines()[-1]
    assert last.startswith("0 regressions in the 2 cases") and "1 had other inputs" in last


def test_a_pickled_model_and_a_state_dict_of_version_1():
    """An embedding and a head share q8_0 weights, around a layer of uint4."""
    stored = torch.load(HERE / "nn-1.pt", weights_only=False)
    layers = torch.nn.Embedding(6, 32), torch.nn.Linear(32, 32), torch.nn.Linear(32, 6, bias=False)
    layers[2].weight = layers[0].weight
    loaded = nn.load_weights(torch.nn.Sequential(*layers), stored["state"])
    for model in stored["model"], loaded:
        assert model[0].weight is model[2].weight and model[1].weight.format == "uint4"
        torch.testing.assert_close(model(stored["ids"]), stored["logits"], rtol=1e-3, atol=1e-3)
        # The usual keys of quantized weights are there too now, and are empty.
        state = {key: x for key, x in model.state_dict().items() if x.numel()}
        torch.testing.assert_close(state, stored["state"], rtol=0, atol=0)
    stored["model"].load_state_dict(stored["state"])


def test_a_folder_of_save_pretrained(tmp_path):
    """It can be saved over, too. The logits are those of transformers on its decoded weights."""
    expected = [1.45031, -1.09559, -0.41137, 0.67005, 3.10279, 0.21167, 1.75002, 0.54677]
    folder = shutil.copytree(HERE / "folder-0.1.0", tmp_path / "model")
    for _ in range(2):
        model = nn.from_pretrained(folder)
        formats = {x.format for x in model.parameters() if x.ndim == 2}
        assert formats == {"q8_0", "uint4", "nvfp4"} and model.generation_config.num_beams == 3
        assert model.lm_head.weight is model.model.embed_tokens.weight
        logits = model(torch.tensor([[3, 0, 7]])).logits[0, -1]
        torch.testing.assert_close(logits, torch.tensor(expected), rtol=0, atol=1e-3)
        nn.save_pretrained(model, folder)


def test_pickled_weights():
    stored = torch.load(HERE / "weights-1.pt", weights_only=False)
    assert len(stored) == 4
    for name, (weight, values) in stored.items():
        assert isinstance(weight, torch.nn.Parameter) == (name == "parameter")
        assert weight.is_transposed == (name in ("transposed", "stack"))
        torch.testing.assert_close(weight.dequantize(), values, rtol=0, atol=0)
