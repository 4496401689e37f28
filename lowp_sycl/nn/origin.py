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
    #: The folder or the GGUF with the weights: the root, a subfolder, or the hub's cache. It is
    #: empty if transformers loaded them alone, since it keeps no note of a `subfolder=`.
    weights: str
    #: Whether some users could not read the local files.
    is_private: bool = False

    def __deepcopy__(self, _: Any) -> Origin:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickled model holds none of these paths."""
        return tuple, ()

    @property
    def candidates(self) -> list[Path]:
        """Where local weights may have been loaded from, as far as that is still there."""
        if not self.root or not (path := Path(self.weights or self.root)).exists():
            return []
        patterns = () if self.weights else ("*/config.json", "*/*/config.json")
        return [path, *(config.parent for pattern in patterns for config in path.glob(pattern))]

    @property
    def local_files(self) -> list[Path]:
        """The candidates, and the model's files in them."""
        paths = self.candidates
        found = (file for path in paths for end in _SUFFIXES for file in path.glob(f"*{end}"))
        return [*paths, *filter(Path.exists, found)]


def origin_of(model: Any, weights: Path | None = None) -> Origin:
    """What was noted, unless the model has another name since, or `weights` says more."""
    name, noted = str(getattr(model, "name_or_path", "") or ""), getattr(model, _ATTRIBUTE, ())
    if isinstance(noted, Origin) and noted.name == name and weights is None:
        return noted
    root = os.path.realpath(name) if os.path.exists(name) else ""
    origin = Origin(name, root, os.path.abspath(weights) if weights else "")
    mode = widest_mode(Path("/output"), origin.local_files)
    return origin._replace(is_private=not mode & stat.S_IROTH)


def note_origin(model: Any, weights: Path | None = None) -> None:
    if getattr(model, "name_or_path", None):
        setattr(model, _ATTRIBUTE, origin_of(model, weights))
