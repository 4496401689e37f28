"""Has transformers load a checkpoint before it is written, with tensors that take no memory."""

from __future__ import annotations

import collections
import contextlib
import io
import re
from collections.abc import Mapping, Sequence
from typing import Any

from lowp_sycl._extras import require
from lowp_sycl._text import listed
from lowp_sycl.errors import LowpValueError
from lowp_sycl.hf import interop, skeleton
from lowp_sycl.hf.checkpoint_config import Unloadable
from lowp_sycl.hf.survey import Survey
from lowp_sycl.models.recipe import FileStep
from lowp_sycl.models.safetensors.header import Entries

#: Ordinary checkpoints lack these, which only some tasks, or only training, use.
_OPTIONAL = re.compile(r"(\A|\.)(pooler\..*|masked_spec_embed|mask_token)\Z")


def _stand_ins(steps: Sequence[FileStep], entries: Entries) -> dict[str, Any]:
    torch = require("torch")
    state = {
        name: torch.empty(shape, dtype=getattr(torch, dtype.name), device="meta")
        for name, (shape, dtype) in entries.items()
    }
    for step in steps:
        if step.target and (name := f"{step.tensor.name}_shape") in state:
            state[name] = torch.tensor(step.tensor.shape)
    return state


def _incomplete(survey: Survey, what: str) -> LowpValueError:
    return LowpValueError(
        f"{survey.model.path} lacks {what}, which {type(survey.skeleton).__name__} needs; fetch or "
        "save the model again, or correct its config.json"
    )


def _check_stacks(survey: Survey) -> None:
    """In a quantized checkpoint, transformers does not count the experts that it stacks."""
    sizes: collections.Counter[str] = collections.Counter()
    for tensor, destination in survey.destinations.items():
        if destination.converter and skeleton.stacks_experts(destination.converter):
            sizes[destination.name] += tensor.size
    for name, size in sizes.items():
        if size < survey.places[name][0][0].held.numel():
            raise _incomplete(survey, f"part of '{name}'")


def _is_needed(survey: Survey, name: str) -> bool:
    """Whether an input must have this tensor. Buffers and frozen tables are computed."""
    model, prefix = survey.skeleton, f"{survey.skeleton.base_model_prefix}."
    if _OPTIONAL.search(name) or not survey.places[name][0][0].held.requires_grad:
        return False
    if model.base_model is model or name.startswith(prefix):
        return True
    # A base model has no head, though its config may still name the class that it was cut from.
    is_named = type(model).__name__ in (model.config.architectures or ())
    return is_named and any(own.startswith(prefix) for own in survey.model.tensors)


def rehearse(
    survey: Survey, steps: Sequence[FileStep], entries: Entries, config: Mapping[str, Any]
) -> None:
    """Raises Unloadable if loading fails, or leaves a key over that the original would not, and
    LowpValueError if the original lacks weights itself."""
    require("compressed_tensors")
    _check_stacks(survey)
    parsed = skeleton.parsed_config(config)
    parsed.quantization_config = dict(config["quantization_config"])
    # compressed-tensors has a log and progress bars of its own.
    log = require("loguru").logger
    log.disable("compressed_tensors")
    try:
        with skeleton.quietly(), contextlib.redirect_stderr(io.StringIO()):
            _, report = type(survey.skeleton).from_pretrained(
                None,
                config=parsed,
                state_dict=_stand_ins(steps, entries),
                device_map="meta",
                use_kernels=False,
                output_loading_info=True,
            )
    except Exception as error:
        cause = interop.cause_of(error) or f"loading it fails with {skeleton.first_line(error)}"
        raise Unloadable(cause) from error
    finally:
        log.enable("compressed_tensors")
    filled = {
        place.name for d in survey.destinations.values() for place in survey.places[d.name][0]
    }
    absent = survey.places.keys() - filled
    unplaced = {t.name.rpartition(".")[2] for t in survey.roles if t not in survey.destinations}
    if lacking := sorted(k for k in absent & set(report["missing_keys"]) if _is_needed(survey, k)):
        raise _incomplete(survey, listed((f"'{name}'" for name in lacking), 1))
    if missing := sorted(set(report["missing_keys"]) - absent):
        raise Unloadable(f"it would find no values for '{missing[0]}'")
    if unexpected := [k for k in report["unexpected_keys"] if k.rpartition(".")[2] not in unplaced]:
        raise Unloadable(f"it would have no place for '{min(unexpected)}'")
