"""Builds the model that a GGUF describes, with its generation config."""

from __future__ import annotations

from typing import Any

from lowp_sycl._extras import require
from lowp_sycl.hf import skeleton
from lowp_sycl.hf.gguf.families import FAMILIES
from lowp_sycl.hf.gguf.keys import Keys, quoted
from lowp_sycl.hf.gguf.settings import Settings
from lowp_sycl.hf.gguf.vocabulary import Vocabulary
from lowp_sycl.hf.gguf.weights import Weights
from lowp_sycl.models.gguf.file import GgufModel
from lowp_sycl.nn.notes import Notes

#: From the keys under general.sampling to the names and types in a generation config.
_SAMPLING = {
    "temp": ("temperature", float),
    "top_k": ("top_k", int),
    "top_p": ("top_p", float),
    "min_p": ("min_p", float),
}


def build(file: GgufModel, dtype: Any, model_class: Any = None) -> tuple[Any, Weights]:
    """The model, with its parameters on the meta device, and the values for them."""
    general = Keys(file, "general.")
    if general.get("type", str, "model") != "model":
        raise general.refusal("type", "but only a whole model can be run")
    if (architecture := general.get("architecture", str)) not in FAMILIES:
        raise general.refusal("architecture", f"but only these can be run: {', '.join(FAMILIES)}")
    family, settings = FAMILIES[architecture], Settings(file, architecture)
    config = {
        "model_type": family.model_type,
        "vocab_size": settings.vocabulary,
        "hidden_size": settings.width,
        "num_hidden_layers": settings.layers,
        "max_position_embeddings": settings.context,
        "tie_word_embeddings": "output.weight" not in file.tensors,
        # Or else each class has the ids of some other vocabulary.
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
        **family.config(settings),
    }
    settings.check_all_read()
    model = skeleton.build(config, file.path, model_class, dtype)
    if not isinstance(model.config, model.config_class):
        raise general.error(f"it is a {config['model_type']}, and no {type(model).__name__}")
    return model, Weights(model, settings, family)


def set_generation(model: Any, file: GgufModel, notes: Notes) -> None:
    """Give the model the file's special tokens, and its advice on sampling."""
    vocabulary, keys = Vocabulary(file), Keys(file, "general.sampling.")
    ids = {f"{role}_token_id": vocabulary.ids.get(role) for role in ("bos", "eos", "pad")}
    model.config.update(ids)
    if not model.can_generate():
        return
    stated = {name: keys.get(key, kind, None) for key, (name, kind) in _SAMPLING.items()}
    # The file has float32, in which 0.6 is 0.60000002. A top_k of -1 means all, as 0 does here.
    sampling = {name: max(round(x, 6), 0) for name, x in stated.items() if x is not None}
    is_greedy = not sampling or sampling.get("temperature") == 0
    sampling = {} if is_greedy else {**sampling, "do_sample": True}
    if penalty := keys.get("penalty_repeat", float, None):
        sampling["repetition_penalty"] = round(penalty, 6)
    unread = [quoted(key) for key in sorted(keys.unread) if file.header.value(key)]
    notes["not applied, since transformers has no such sampler"] = unread
    ids["pad_token_id"] = vocabulary.ids.get("pad", ids["eos_token_id"])
    ends = {"eos_token_id": vocabulary.ends() or None}
    model.generation_config = require("transformers").GenerationConfig(**ids | ends | sampling)
