"""The files beside a Hugging Face model's weights: those that travel to its quantized copy, and
those that the copy replaces."""

from __future__ import annotations

import contextlib
import hashlib
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from lowp_sycl.errors import LowpValueError
from lowp_sycl.hf import folder_files
from lowp_sycl.hf.folder_files import ADAPTER_CONFIG, DOCUMENT, content_of, visible
from lowp_sycl.models.local_paths import without_paths
from lowp_sycl.models.mapped import Model
from lowp_sycl.models.output import new_file, write_json
from lowp_sycl.models.safetensors.checkpoint import CONFIG
from lowp_sycl.models.safetensors.file import open_safetensors

#: An extended attribute of the documents and tokenizers that we copy. It tells a later run that
#: the user has not edited the file.
_DIGEST = "user.lowp_sycl.sha256"
CARD = "README.md"


def _digest(path: Path) -> bytes:
    return hashlib.sha256(path.read_bytes()).digest()


def _mark(path: Path) -> None:
    with contextlib.suppress(OSError):
        os.setxattr(path, _DIGEST, _digest(path))


def is_our_copy(path: Path) -> bool:
    with contextlib.suppress(OSError):
        return os.getxattr(path, _DIGEST) == _digest(path)
    return False


def _is_users(path: Path) -> bool:
    """Whether a file of an output is a document that the user may have written or edited."""
    return bool(DOCUMENT.fullmatch(path.name)) and path.is_file() and not is_our_copy(path)


def copy_files(
    folder: Path,
    paths: Iterable[Path],
    partial: Path,
    sources: Iterable[Path] = (),
    is_marked: Callable[[str], object] = DOCUMENT.fullmatch,
) -> None:
    """From `folder` to `partial`, without the local paths in their configs. No one may read a copy
    who may not read its file and the `sources`. `is_marked` picks names for `is_our_copy`."""
    code = folder_files.code_in(folder).values()
    for path in paths:
        copy = partial / path.relative_to(folder)
        copy.parent.mkdir(parents=True, exist_ok=True)
        config = content_of(path) if path.match("*config*.json") else {}
        # A file that was only just written below `partial` has no readers of its own.
        readers = [*sources] if partial in path.parents else [path, *sources]
        if (cleaned := without_paths(config, code)) != config:
            write_json(copy, cleaned, readers)
        else:
            with open(path, "rb") as source, new_file(copy, readers) as target:
                shutil.copyfileobj(source, target)
        if is_marked(path.name):
            _mark(copy)


def old_model(output: Path) -> list[Path]:
    """The files that a new model in `output` replaces. A file of the user's that would be loaded
    with the new model, or be overwritten by it, is an error."""
    files = [path for path in folder_files.files_of_model(output) if not _is_users(path)]
    has_weights = any(path.suffix != ".json" for path in folder_files.weights_in(output))
    is_model = has_weights or "model_type" in content_of(output / CONFIG)
    if strays := visible(output, ADAPTER_CONFIG) or ([] if is_model else files):
        raise LowpValueError(
            f"{strays[0]} is no part of a model that --force replaces, but would be taken for part "
            "of the new one; move it away, or give the output another folder"
        )
    return files


class Companions:
    def __init__(self, model: Model) -> None:
        self._folder, self._model = model.path, model
        found = [p for p in folder_files.companions_in(self._folder) if p not in model.files]
        #: Documents that are links to files outside the model.
        self.left = [p for p in found if DOCUMENT.fullmatch(p.name) and not self._is_inside(p)]
        self.paths = [path for path in found if path not in self.left]
        #: The names of the matrices in its further files of weights.
        self.matrices: list[str] = []
        for path in visible(self._folder, "*.safetensors"):
            tensors = open_safetensors(path).tensors if path in self.paths else {}
            self.matrices += [name for name, tensor in tensors.items() if tensor.is_matrix]

    def _is_inside(self, path: Path) -> bool:
        folder = self._folder.resolve()
        # In the hub's cache, every file of REPOSITORY/snapshots/REVISION links to a blob.
        homes = [folder, *(p.parent / "blobs" for p in folder.parents if p.name == "snapshots")]
        return any(map(path.resolve().is_relative_to, homes))

    def withhold(self, data: Iterable[Path]) -> None:
        """The user's `data` do not travel, even under the name of a model's file."""
        for file in filter(Path.exists, data):
            self.paths = [path for path in self.paths if not path.samefile(file)]

    @property
    def _card(self) -> Path:
        """It need not exist."""
        own = (
            path
            for path in self.paths
            if str(path.relative_to(self._folder)).lower() == CARD.lower()
        )
        return next(own, self._folder / CARD)

    def targets(self, output: Path) -> dict[Path, Path]:
        """For each file to copy, and the model card, its place in `output`. The user's documents
        there stay."""
        paths = *self.paths, self._card
        places = {path: output / path.relative_to(self._folder) for path in paths}
        return {path: target for path, target in places.items() if not _is_users(target)}

    def foreign_documents(self, output: Path) -> list[str]:
        """The names of those that stay in `output`, and are not this model's."""
        own = {_digest(path) for path in self.paths if DOCUMENT.fullmatch(path.name)}
        return [p.name for p in visible(output) if _is_users(p) and _digest(p) not in own]

    def others(self, output: Path) -> Iterator[str]:
        """The names of the files and subfolders that are not the model's."""
        known = {*self.paths, *self.left, *self._model.files, self._folder / CONFIG}
        folders = {folder for path in known for folder in path.parents}
        unvisited = visible(self._folder)
        for path in unvisited:
            if path in folders:
                unvisited += visible(path)
            elif path not in known and os.path.realpath(path) != os.path.realpath(output):
                yield f"{path.relative_to(self._folder)}{'/' * path.is_dir()}"

    def copy(self, partial: Path, output: Path, new_card: Callable[[bytes], bytes]) -> None:
        """Into `partial`, whose files will move to `output`. `new_card` is given the old one."""
        targets, card = self.targets(output), self._card
        copy_files(self._folder, [path for path in targets if path != card], partial)
        if card in targets:
            source = card if card in self.paths else self._folder / CONFIG
            with new_file(partial / card.name, [source]) as file:
                file.write(new_card(card.read_bytes() if card in self.paths else b""))
            _mark(partial / card.name)
