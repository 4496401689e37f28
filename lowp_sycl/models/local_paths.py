"""Removes the paths that libraries record in a config, since an output may be published."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from typing import Any

_PATH = re.compile(r"(~|\.\.?|[A-Za-z]:)?[/\\][^\n]+")
#: Where the model was loaded from: a path, or its name on the hub.
_ORIGIN_KEY = re.compile(r"_?name_or_path")
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_PATH_KEY = re.compile(r"(.*_)?(path|file|dir|directory|folder)s?")
#: These hold tokens, labels and prompts, which may look like paths. The last is a model that
#: transformers loads along with this one.
_KEPT_KEY = re.compile(
    r"id2label|.*(token|template|prompt)s?|added_tokens_decoder|audio_tokenizer_name_or_path"
)


def _is_path(key: str, value: Any, has_code: bool) -> bool:
    if isinstance(value, list):
        return any(_is_path(key, item, has_code) for item in value)
    if not isinstance(value, str) or not value:
        return False
    if _ORIGIN_KEY.fullmatch(key):
        return not _HUB_NAME.fullmatch(value) or os.path.exists(value.partition("/")[0])
    if not _PATH.fullmatch(value) or (has_code and os.path.exists(value)):
        return False
    return bool(_PATH_KEY.fullmatch(key)) or len(re.findall(r"[/\\]\w", value)) > 1


def without_paths(config: Mapping[str, Any]) -> dict[str, Any]:
    """`config` without the keys that hold paths. A model with code of its own may load a part from
    any path, so it keeps those that exist."""

    def cleaned(content: Any) -> Any:
        if isinstance(content, list):
            return [cleaned(item) for item in content]
        if not isinstance(content, Mapping):
            return content
        return {
            key: value if _KEPT_KEY.fullmatch(key) else cleaned(value)
            for key, value in content.items()
            if _KEPT_KEY.fullmatch(key) or not _is_path(key, value, "auto_map" in config)
        }

    return dict(cleaned(config))
