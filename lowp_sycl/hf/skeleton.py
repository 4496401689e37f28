"""A model of transformers without its weights, and the way from a file's names to its own.

Nothing here runs a model's remote code.
"""

from __future__ import annotations

import contextlib
import copy
import logging
import re
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from lowp_sycl._extras import require
from lowp_sycl.errors import LowpValueError
from lowp_sycl.hf import interop
from lowp_sycl.models.rules.modules import tied_places

#: The keys of a config that describe its files, or that could name code on the hub to run.
_UNUSED_KEYS = (
    *("quantization_config", "compression_config", "auto_map"),
    *(f"{prefix}{kind}_implementation" for prefix in ("", "_") for kind in ("attn", "experts")),
)


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Without transformers' advice and progress bars, which are about models that will run."""
    settings = require("transformers.utils.logging")
    level, had_bars = logging.root.manager.disable, settings.is_progress_bar_enabled()
    logging.disable(logging.ERROR)
    settings.disable_progress_bar()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(level)
        if had_bars:
            settings.enable_progress_bar()


def first_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


def _cleaned(content: Any) -> Any:
    if not isinstance(content, dict):
        return copy.deepcopy(content)
    return {key: _cleaned(value) for key, value in content.items() if key not in _UNUSED_KEYS}


def is_known(config: Mapping[str, Any]) -> bool:
    """Whether transformers has the architecture that this content of a config.json names."""
    kind = config.get("model_type")
    if not isinstance(kind, str):
        return False
    require("torch")
    transformers = require("transformers")
    named = config.get("architectures") or []
    is_remote = "auto_map" in config and not any(hasattr(transformers, str(n)) for n in named)
    return kind in transformers.CONFIG_MAPPING and not is_remote


def extra_files(config: Mapping[str, Any]) -> list[str]:
    """The names of the files that transformers loads for this architecture alone."""
    if not is_known(config):
        return []
    return interop.extra_files(require("transformers").CONFIG_MAPPING[config["model_type"]])


def parsed_config(config: Mapping[str, Any]) -> Any:
    """transformers' object for it, as for a model in floats."""
    kind = require("transformers").CONFIG_MAPPING[config["model_type"]]
    return interop.config_from_json(kind, _cleaned(config))


def class_of(config: Any) -> Any:
    transformers = require("transformers")
    for name in config.architectures or ():
        if isinstance(found := getattr(transformers, name, None), type):
            return found
    for kind in "FOR_CAUSAL_LM_", "FOR_SEQ_TO_SEQ_CAUSAL_LM_", "":
        if type(config) in (mapping := getattr(transformers, f"MODEL_{kind}MAPPING")):
            found = mapping[type(config)]
            return found[0] if isinstance(found, tuple | list) else found
    raise LookupError(f"it has no model for {config.model_type}")


def has_masked_lm(config: Any) -> bool:
    return type(config) in require("transformers").MODEL_FOR_MASKED_LM_MAPPING


def is_text_encoder(model: Any) -> bool:
    return has_masked_lm(model.config) and not model.can_generate()


@contextlib.contextmanager
def _only_parameters_on_meta() -> Iterator[None]:
    torch = require("torch")

    def emptied(module: Any, name: str, held: Any) -> Any:
        return held if held.is_meta else torch.nn.Parameter(held.to("meta"), held.requires_grad)

    with torch.nn.modules.module.register_module_parameter_registration_hook(emptied):
        yield


def build(
    config: Mapping[str, Any], where: object, model_class: Any = None, dtype: Any = None
) -> Any:
    """The model, with its parameters on the meta device. `where` names the config in an error.
    One that is to run has a `dtype`, and its buffers are computed."""
    if not is_known(config):
        raise LowpValueError(
            f"{where}: transformers has no model_type {config.get('model_type')!r}, and a model's "
            "own code is never run"
        )
    try:
        with quietly(), _only_parameters_on_meta() if dtype else require("torch").device("meta"):
            parsed = parsed_config(config)
            options = {"dtype": dtype} if dtype else {}
            return interop.from_config(model_class or class_of(parsed), parsed, **options).eval()
    except Exception as error:
        raise LowpValueError(
            f"{where}: transformers cannot build this model ({first_line(error)})"
        ) from error


class Destination(NamedTuple):
    #: In the model's state dict. A converter with several results is known by its first.
    name: str
    #: transformers' WeightConverter, if the tensor is merged, split or changed on its way there.
    converter: Any = None
    #: The converter's pattern that matched.
    pattern: str = ""


class Renamer:
    """transformers' own rules for the names in a model's checkpoints."""

    def __init__(self, model: Any) -> None:
        self._renamings, self.converters = interop.conversion_rules(model)
        self._by_pattern = {p: c for c in self.converters for p in c.source_patterns}
        self._prefix, self._state = (
            model.base_model_prefix,
            {place.name: place for places in tied_places(model) for place in places},
        )

    def destinations(self, names: Any) -> dict[str, Destination]:
        """Of those that the model has a place for, in the order in which they are merged."""
        found = {}
        for name in interop.in_loading_order(names):
            for rules in (self._renamings, self.converters), ([], []):
                new, pattern = interop.renamed(name, rules, self._prefix, self._state)
                if new in self._state:
                    found[name] = Destination(new, self._by_pattern.get(pattern), pattern)
                    break
        return found


def stacks_experts(converter: Any) -> bool:
    """Whether it only stacks its matrices, and perhaps puts the rows of several stacks together."""
    steps = interop.operations(converter)
    return steps in ([("MergeModulelist", 0)], [("MergeModulelist", 0), ("Concatenate", 1)])


def target_names(converter: Any, name: str) -> list[str]:
    """The names of all its results, where `name` is that of the first."""
    first, *_ = ends = [re.sub(r"[\\$^]", "", end) for end in converter.target_patterns]
    return [name.replace(first, end) for end in ends]


def cuts_rows(converter: Any) -> bool:
    """Whether it only deals the rows of one matrix out to several."""
    return interop.operations(converter) in ([("Chunk", 0)], [("Split", 0)])
