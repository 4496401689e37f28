"""What is private to transformers, or differs between its versions. pyproject.toml caps the
version, so that each new release is tried first."""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from lowp_sycl._extras import require

OLDEST = (5, 27)
#: Its errors that only point to a logged report, by a word in each, and what they mean.
_REPORTED = {
    "`CONVERSION`": "it fails to join or split some tensors as it loads",
    "`ignore_mismatched_sizes`": "some tensors have other shapes than config.json implies",
}


def _loading() -> Any:
    return require("transformers.core_model_loading")


def config_from_json(kind: Any, content: dict[str, Any]) -> Any:
    return kind.from_dict(kind._decode_special_floats(content))


def from_config(model_class: Any, config: Any, **options: Any) -> Any:
    """`model_class` may be an Auto class."""
    make = getattr(model_class, "_from_config", None) or model_class.from_config
    return make(config, **options)


def extra_files(config_class: Any) -> list[str]:
    kinds = "extra_files", "extra_config_files"
    return [name for kind in kinds for name in getattr(config_class, kind, ())]


def remote_code(model: Any) -> list[Path]:
    """The model's own modules, which transformers has copied to one folder."""
    if not type(model).__module__.startswith("transformers_modules."):
        return []
    return list(Path(inspect.getfile(type(model))).parent.glob("*.py"))


def cause_of(error: Exception) -> str | None:
    """Of a failure to load, if the message leaves it to a report."""
    return next((cause for word, cause in _REPORTED.items() if word in str(error)), None)


def conversion_rules(model: Any) -> tuple[list[Any], list[Any]]:
    """The renamings and the converters that lead from a checkpoint's tensors to the model's."""
    rules = require("transformers.conversion_mapping").get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, _loading().WeightRenaming)]
    return renamings, [rule for rule in rules if isinstance(rule, _loading().WeightConverter)]


def in_loading_order(names: Iterable[str]) -> list[str]:
    return sorted(names, key=_loading().dot_natural_key)


def renamed(name: str, rules: Any, prefix: str, state: Mapping[str, Any]) -> tuple[str, str]:
    """The name in the model, and the pattern of the converter that matched, if one did."""
    new, pattern = _loading().rename_source_key(name, *rules, prefix, state)
    return new, pattern or ""


def operations(converter: Any) -> list[tuple[str, int | None]]:
    """The name and the axis of each of its steps."""
    return [(type(op).__name__, getattr(op, "dim", None)) for op in converter.operations]


def as_in_checkpoints(model: Any, state: dict[str, Any]) -> dict[str, Any]:
    """A state dict in the names and layouts that the architecture's checkpoints have."""
    return dict(_loading().revert_weight_conversion(model, state))


def tie(model: Any) -> None:
    """While transformers builds a model to load into, it makes `tie_weights` do nothing."""
    for target, source in model.all_tied_weights_keys.items():
        path, _, attribute = target.rpartition(".")
        setattr(model.get_submodule(path), attribute, model.get_parameter_or_buffer(source))


def wider_types(model: Any, dtype: Any) -> dict[str, Any]:
    """By a pattern of names: the modules that stay in float32, where float16 would overflow."""
    return {part.replace("*", ".*"): own for part, own in model._get_dtype_plan(dtype).items()}


def ignorable_keys(model: Any) -> list[str]:
    """Patterns for the tensors that its checkpoints may have, and that it does not use."""
    return list(getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ())


def initializers(model: Any) -> dict[str, Callable[[Any], None]]:
    """By the path of each model inside this one: what gives a module in it its first values."""
    modules = model.named_modules()
    return {path: own._init_weights for path, own in modules if hasattr(own, "_init_weights")}


def mark_loaded(parameter: Any) -> None:
    """transformers fills every parameter without this mark at random."""
    parameter._is_hf_initialized = True


def has_adapter(model: Any) -> bool:
    """Whether its own `save_pretrained` stores only an adapter."""
    return bool(getattr(model, "_hf_peft_config_loaded", False))


class LoadingStep:
    """A quantizer's operation: `function` gets each tensor with its name in the model, after any
    merging or splitting, and gives what the model is to hold."""

    def __init__(self, function: Callable[[str, Any], Any]) -> None:
        self._function = function

    def convert(self, tensors: dict[str, Any], **_: Any) -> Any:
        # transformers would only log an error raised here, and load on. So the work waits until it
        # asks for the result's items, and an error reaches the caller as it is.
        return types.SimpleNamespace(items=functools.partial(self._items, tensors))

    def _items(self, tensors: dict[str, Any]) -> Iterable[tuple[str, Any]]:
        for name in list(tensors):
            x = tensors.pop(name)
            yield name, self._function(name, x[0] if isinstance(x, list) else x)
