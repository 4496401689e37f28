"""Removes the paths that libraries record in a config, since an output may be published."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

_PATH = re.compile(r"(~|\.\.?|[A-Za-z]:)?[/\\][^\n]+")
#: A file: URL, or a path among other words, as in a command line.
_PATH_IN_TEXT = re.compile(
    r"""\bfile:/|(?<![^\s="'(\[,;])(~/\w|[A-Za-z]:[/\\]\w\w|(\.\.?)?/[\w.@-]+/[\w.])"""
)
#: Where the model was loaded from: a path, or its name on the hub.
_ORIGIN_KEY = re.compile(r"_?name_or_path")
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_PATH_KEY = re.compile(r"(.*_)?(path|file|dir|directory|folder)s?")
#: These hold tokens, labels and prompts, which may look like paths. The last is a model that
#: transformers loads along with this one.
_KEPT_KEY = re.compile(
    r"id2label|.*(token|template|prompt)s?|added_tokens_decoder|audio_tokenizer_name_or_path"
)


def _is_path(key: str, value: Any, code: str) -> bool:
    if isinstance(value, list):
        return any(_is_path(key, item, code) for item in value)
    if not isinstance(value, str) or not value:
        return False
    if _ORIGIN_KEY.fullmatch(key):
        return not _HUB_NAME.fullmatch(value) or os.path.exists(value.partition("/")[0])
    if os.path.exists(value) and re.search(rf"\b{re.escape(key)}\b", code):
        return False
    if _PATH_IN_TEXT.search(value):
        return True
    is_deep = len(re.findall(r"[/\\]\w", value)) > 1
    return bool(_PATH.fullmatch(value) and (is_deep or _PATH_KEY.fullmatch(key)))


def without_paths(config: Mapping[str, Any], code: Iterable[str]) -> dict[str, Any]:
    """`config` without the keys that hold paths. The model's own `code` may load a part from one,
    so a path stays if it exists and the code mentions its key."""
    text = "\n".join(code)

    def cleaned(content: Any) -> Any:
        if isinstance(content, list):
            return [cleaned(item) for item in content]
        if not isinstance(content, Mapping):
            return content
        return {
            key: value if _KEPT_KEY.fullmatch(key) else cleaned(value)
            for key, value in content.items()
            if _KEPT_KEY.fullmatch(key) or not _is_path(key, value, text)
        }

    return dict(cleaned(config))
