"""The files beside a Hugging Face model's weights, which travel to its quantized copy."""

from __future__ import annotations

import re
import shutil
from pathlib import Path

from lowp_sycl.errors import LowpValueError
from lowp_sycl.models.mapped import Model
from lowp_sycl.models.output import new_file
from lowp_sycl.models.safetensors.file import open_safetensors, read_json

#: What a model needs to run. In an output that exists, these are replaced and all others are kept.
_NEEDED = re.compile(
    r".*(config|token|vocab|merges|template|modules|normalizer|tekken|params).*\.(json|txt)"
    r"|.*\.(model|spm|tiktoken|jinja|py|safetensors)(\.v\d+)?|.*/.*"
)
#: The model's weights in another form.
_WEIGHTS = re.compile(
    r".*\.(bin|pt|pth|ckpt|gguf|h5|msgpack|ot|onnx|onnx_data|tflite)|.*\.index.*\.json"
    r"|consolidated.*\.safetensors"
)


class Companions:
    def __init__(self, model: Model) -> None:
        self._folder, self._model = model.path, model
        #: The names of the matrices in its further files of weights.
        self.matrices: list[str] = []
        found = [path for path in self._folder.iterdir() if self._is_companion(path)]
        for part in self._parts():
            found += (self._folder / part).rglob("*")
        files = {path for path in found if path.is_file() and not path.name.startswith(".")}
        self.paths = sorted(filter(self._is_own, files))
        #: Links to files that are neither the model's nor needed by it.
        self.left = sorted(files - set(self.paths))

    def _is_companion(self, path: Path) -> bool:
        if path.name == "config.json" or path in self._model.files or _WEIGHTS.fullmatch(path.name):
            return False
        if path.suffix != ".safetensors" or path.name.startswith(".") or not path.is_file():
            return True
        # Further weights, such as a head that predicts several tokens, but no second copy.
        try:
            tensors = open_safetensors(path).tensors
        except LowpValueError:
            return True
        if is_further := tensors.keys().isdisjoint(self._model.tensors):
            self.matrices += [name for name, tensor in tensors.items() if tensor.is_matrix]
        return is_further

    def _parts(self) -> list[str]:
        """The subfolders that belong to the model. sentence-transformers lists its own."""
        listing = self._folder / "modules.json"
        modules = read_json(listing) if listing.exists() else []
        named = (
            {m.get("path") for m in modules if isinstance(m, dict)}
            if isinstance(modules, list)
            else set()
        )
        folders = (path.name for path in self._folder.iterdir() if path.is_dir())
        return [name for name in folders if name in named or name == "additional_chat_templates"]

    def _is_own(self, path: Path) -> bool:
        folder, target = self._folder.resolve(), path.resolve()
        # In the hub's cache, every file of REPOSITORY/snapshots/REVISION links to a blob.
        homes = [folder, *(p.parent / "blobs" for p in folder.parents if p.name == "snapshots")]
        is_needed = path.parent == self._folder and _NEEDED.fullmatch(path.name)
        return bool(is_needed) or any(map(target.is_relative_to, homes))

    def copy(self, partial: Path, output: Path) -> None:
        """Into `partial`, whose files will move to `output`."""
        for path in self.paths:
            name = path.relative_to(self._folder)
            if _NEEDED.fullmatch(str(name)) or not (output / name).exists():
                (partial / name).parent.mkdir(parents=True, exist_ok=True)
                with open(path, "rb") as source, new_file(partial / name, [path]) as target:
                    shutil.copyfileobj(source, target)
