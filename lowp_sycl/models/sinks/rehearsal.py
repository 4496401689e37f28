"""Has transformers load a checkpoint before it is written, with tensors that take no memory."""

from __future__ import annotations

import contextlib
import io
from collections.abc import Mapping, Sequence
from typing import Any

from lowp_sycl._extras import require
from lowp_sycl.models import skeleton
from lowp_sycl.models.recipe import FileStep
from lowp_sycl.models.safetensors.header import Entries
from lowp_sycl.models.sinks.checkpoint_config import Unloadable
from lowp_sycl.models.survey import Survey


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


def rehearse(
    survey: Survey, steps: Sequence[FileStep], entries: Entries, config: Mapping[str, Any]
) -> None:
    """Raises Unloadable if loading fails, or leaves a key over that the original would not."""
    require("compressed_tensors")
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
        raise Unloadable(f"loading it fails with {skeleton.first_line(error)}") from error
    finally:
        log.enable("compressed_tensors")
    filled = {
        place.name for d in survey.destinations.values() for place in survey.places[d.name][0]
    }
    absent = survey.places.keys() - filled
    unplaced = {t.name.rpartition(".")[2] for t in survey.roles if t not in survey.destinations}
    if missing := sorted(set(report["missing_keys"]) - absent):
        raise Unloadable(f"it would find no values for '{missing[0]}'")
    if unexpected := [k for k in report["unexpected_keys"] if k.rpartition(".")[2] not in unplaced]:
        raise Unloadable(f"it would have no place for '{min(unexpected)}'")
