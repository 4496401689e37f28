"""Where a model of transformers came from, noted while its `name_or_path` still leads there.

By the time that it is saved, the current folder may be another, or the files may be gone.
"""

from __future__ import annotations

import os
import stat
from pathlib import Path
from typing import Any, NamedTuple

from lowp_sycl.models.access import widest_mode

_ATTRIBUTE = "_lowp_sycl_origin"
_SUFFIXES = ".safetensors", ".bin", ".gguf", "config.json"


class Origin(NamedTuple):
    name: str
    #: The absolute path that the name stands for. It is empty for a model from the hub.
    root: str
    #: The folder or the GGUF with the weights: the root, a subfolder, or the hub's cache.
    weights: str
    #: Whether some users could not read the local files.
    is_private: bool = False

    def __deepcopy__(self, _: Any) -> Origin:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickled model holds none of these paths."""
        return tuple, ()

    @property
    def local_files(self) -> list[Path]:
        """Those that are still there, with their folder."""
        if not self.root or not (path := Path(self.weights)).exists():
            return []
        found = (file for suffix in _SUFFIXES for file in path.glob(f"*{suffix}"))
        return [path, *filter(Path.exists, found)] if path.is_dir() else [path]


def origin_of(model: Any, weights: Path | None = None) -> Origin:
    """What was noted, unless the model has another name since, or `weights` says more."""
    name, noted = str(getattr(model, "name_or_path", "") or ""), getattr(model, _ATTRIBUTE, ())
    if isinstance(noted, Origin) and noted.name == name and weights is None:
        return noted
    root = os.path.realpath(name) if os.path.exists(name) else ""
    origin = Origin(name, root, os.path.abspath(weights) if weights else root)
    mode = widest_mode(Path("/output"), origin.local_files)
    return origin._replace(is_private=not mode & stat.S_IROTH)


def note_origin(model: Any, weights: Path | None = None) -> None:
    if getattr(model, "name_or_path", None):
        setattr(model, _ATTRIBUTE, origin_of(model, weights))
