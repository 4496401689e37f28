"""What an output tells of how it was made. It holds none of the user's data or paths."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterable
from typing import Any

import lowp_sycl
from lowp_sycl._extras import require
from lowp_sycl.hf.hub import origin_of
from lowp_sycl.models.mapped import Model
from lowp_sycl.models.recipe import Override

#: In a GGUF's metadata, and in that of each safetensors file, this holds the record as JSON.
KEY, VERSION = "lowp_sycl.record", 1
_SAMPLE_BYTES = 4096
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\r?\n(.*?\n)??---[ \t]*(\r?\n|\Z)", re.DOTALL)


def _source(model: Model) -> dict[str, str | None]:
    """A local model's name would be its path, so it has only a digest of its tensors' starts."""
    if origin := origin_of(model.path if model.path.is_dir() else model.path.parent):
        return {"source": origin[0], "revision": origin[1]}
    digest = hashlib.sha256()
    for _, tensor in sorted(model.tensors.items()):
        digest.update(tensor.data[:_SAMPLE_BYTES].tobytes())
    return {"source": None, "revision": f"sample-{digest.hexdigest()[:16]}"}


def record_of(
    model: Model, format: str, rules: Iterable[Override], calibration: dict[str, Any] | None
) -> dict[str, Any]:
    return {
        "version": VERSION,
        "lowp_sycl": lowp_sycl.__version__,
        **_source(model),
        "format": format,
        "rules": [f"{rule.pattern.pattern}={rule.spec or 'keep'}" for rule in rules],
        "calibration": calibration,
    }


def _in_words(record: dict[str, Any]) -> str:
    source, calibration = record["source"] or "a local model", record["calibration"]
    text = f"It is {source} (revision `{record['revision']}`) in `{record['format']}`"
    text += " and other formats" * bool(record["rules"])
    text += f", made with lowp_sycl {record['lowp_sycl']}, "
    if calibration is None:
        return f"{text}without calibration."
    own = calibration.get("own_tokens")
    own = f", of which the model wrote {own:,} itself" if own else ""
    return f"{text}and calibrated on {calibration['tokens']:,} tokens{own}."


def _front_matter(record: dict[str, Any], given: str) -> str | None:
    """The card's YAML with our tags, or None if it is no mapping. It is edited as nodes, since
    reading its values would turn the language "no" into false."""
    yaml = require("yaml")
    try:
        root = yaml.compose(given, yaml.SafeLoader)
    except yaml.YAMLError:
        return None
    if not isinstance(root, yaml.MappingNode):
        return None
    old = [x for key, x in root.value if key.value == "tags" and x.value]
    old = [tag.value for x in old for tag in (x.value if isinstance(x, yaml.SequenceNode) else [x])]
    new: dict[str, Any] = {"tags": [*map(str, old), "quantized", "compressed-tensors"]}
    if record["source"]:
        new |= {"base_model": record["source"], "base_model_relation": "quantized"}
    # The scores of "model-index" are the original's.
    root.value = [(key, x) for key, x in root.value if key.value not in (*new, "model-index")]
    root.value += yaml.compose(yaml.safe_dump(new), yaml.SafeLoader).value
    root.flow_style = False
    return str(yaml.serialize(root, allow_unicode=True))


def model_card(record: dict[str, Any], original: bytes) -> bytes:
    """The original's card, which may be empty, under a note and tags that say what this is."""
    # Bytes that are no UTF-8 pass through.
    text = original.decode("utf-8-sig", "surrogateescape")
    if (front := _FRONT_MATTER.match(text)) and (head := _front_matter(record, front[1] or "{}")):
        text = text[front.end() :]
    else:
        head = _front_matter(record, "{}")
    note = f"> **This model is quantized.** {_in_words(record)}\n"
    if text:
        note += "> What follows is the original's card, and its figures are the original's.\n\n"
    return f"---\n{head}---\n\n{note}{text}".encode("utf-8", "surrogateescape")
