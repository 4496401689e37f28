"""Tiny models of transformers' architectures, through the command and through lowp_sycl.nn.

`make test-sweep` takes every architecture that can be made small.
"""

import pytest
from architectures import (
    CLASSES,
    CannotBeSmall,
    through_a_folder,
    through_pytorch,
    through_the_command,
    tiny_model,
    while_loading,
)
from true_inputs import check_calibration, check_statistics

SAMPLE = [
    "llama",
    "mixtral",
    "qwen3_moe",
    "deepseek_v3",
    "phimoe",
    "llama4_text",
    "hunyuan_v1_moe",
    "gpt_neox",
    "gpt2",
    "ctrl",
    "falcon",
    "gpt_bigcode",
    "mamba",
    "jamba",
    "rwkv",
    "t5",
    "t5gemma",
    "bert",
    "distilbert",
    "modernbert",
    "llava",
    "mistral3",
    "gemma3",
    "qwen2_5_vl",
    "gpt_oss",
    "hrm_text",
]
#: The only reasons for which the command may refuse a model.
REASONS = ("its layers are Conv1D", "has no layer to quantize", "holds no weights to quantize")
#: transformers joins some of their float tensors as it loads, and fails to beside packed integers.
ONLY_FP8 = ("glm5_next", "glm5_next_text", "kimi_linear", "minimax_m3_vl", "olmo_hybrid", "ovis2_5")
#: Its rules for these vision models fail in any compressed-tensors checkpoint.
NEVER_PACKED = ("dinov2", "dinov2_with_registers", "tipsv2", "tipsv2_vision_model", "qianfan_ocr")
#: Why nn.save_pretrained may write our own file for a model that the command takes. The command
#: leaves such experts in floats. nn.from_pretrained does not follow a buffer that alone is renamed.
OWN_FILE = ("only as one stack of floats", "protein_encoder.model.rotary_emb.inv_freq")


def check(kind, folder, model):
    refusal = through_the_command(model, folder / "floats", folder / "packed", "int4:32")
    if kind in ONLY_FP8:
        assert "use float8_e4m3fn" in refusal
        refusal = through_the_command(model, folder / "floats", folder / "packed", "float8_e4m3fn")
    reasons = ("transformers could not use",) if kind in NEVER_PACKED else REASONS
    assert not refusal or any(reason in refusal for reason in reasons), refusal
    through_pytorch(model, folder / "ours", "q8_0")
    loaded = while_loading(model, folder / "floats", "int4:32")
    saved = through_a_folder(loaded, folder / "saved")
    if not (refusal or kind in ONLY_FP8 or any(reason in saved.reason for reason in OWN_FILE)):
        assert saved == ("compressed-tensors", "")
    return refusal


@pytest.mark.parametrize("kind", SAMPLE)
def test_a_sample(kind, tmp_path):
    refusal = check(kind, tmp_path, tiny_model(kind, tmp_path / "floats"))
    assert bool(refusal) == (kind == "gpt2")


@pytest.mark.sweep
@pytest.mark.parametrize("kind", sorted(CLASSES))
def test_calibrating_every_architecture(kind, tmp_path, monkeypatch):
    try:
        model = tiny_model(kind, tmp_path / "floats")
    except CannotBeSmall as reason:
        pytest.skip(str(reason))
    if max((x.shape[-1] for x in model.parameters() if x.ndim > 1), default=0) > 4096:
        pytest.skip("a layer could not be made narrow, and its Hessian would take gigabytes")
    check_statistics(model)
    check_calibration(model, tmp_path, monkeypatch)


@pytest.mark.sweep
@pytest.mark.parametrize("kind", sorted(CLASSES.keys() - set(SAMPLE)))
def test_every_other_architecture(kind, tmp_path):
    try:
        model = tiny_model(kind, tmp_path / "floats")
    except CannotBeSmall as reason:
        pytest.skip(str(reason))
    check(kind, tmp_path, model)
