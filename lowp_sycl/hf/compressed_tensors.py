"""Writing a Hugging Face model as a compressed-tensors checkpoint. safetensors/compressed.py
explains the layouts."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import numpy.typing as npt

from lowp_sycl._text import listed
from lowp_sycl.array.kinds import OfKind
from lowp_sycl.dtypes.formats import DTYPES, FLOAT32, UINT8, DType
from lowp_sycl.errors import LowpValueError
from lowp_sycl.hf import checkpoint_config
from lowp_sycl.hf.checkpoint_config import Unloadable
from lowp_sycl.hf.companions import Companions
from lowp_sycl.hf.rehearsal import rehearse
from lowp_sycl.hf.survey import Survey
from lowp_sycl.models.mapped import Chunk, Model, Progress
from lowp_sycl.models.output import new_file, write_json
from lowp_sycl.models.recipe import FileStep, Role
from lowp_sycl.models.run import Quantizer, run
from lowp_sycl.models.safetensors import checkpoint, packing
from lowp_sycl.models.safetensors.checkpoint import CONFIG
from lowp_sycl.models.safetensors.coded import Host
from lowp_sycl.models.safetensors.file import open_safetensors
from lowp_sycl.models.safetensors.header import FILE_TYPES, Header
from lowp_sycl.models.safetensors.parts import WIDE_FLOATS
from lowp_sycl.models.sinks.writer import writing
from lowp_sycl.ops.operand import Shape
from lowp_sycl.quant.spec import Result, Spec

INDEX = "model.safetensors.index.json"
_ORIGINAL = "quantizing twice loses more than once, so start from the model that it was made from"
#: What a refusal offers instead, if it loads.
_ALTERNATIVES = (Spec("int4", 128), Spec("int8"), Spec("float8_e4m3fn"))
_INT32, _INT64 = DTYPES["int32"], DTYPES["int64"]


def _entries(step: FileStep) -> dict[str, tuple[Shape, DType]]:
    """The step's tensors in the output. The codes come first."""
    tensor, name = step.tensor, step.tensor.name
    if step.target is None:
        return {name: (tensor.shape, DTYPES[tensor.type])}
    layout = step.target.layout(tensor.shape, tensor.type)
    (rows, columns), element = layout.shape, layout.format.element
    assert element is not None
    scale_shape, scale_type = layout.format.arrays(layout)["scale"]
    scale = (*scale_shape, 1)[:2], UINT8 if scale_type.kind == "scale" else scale_type
    found: dict[str, tuple[Shape, DType]]
    if not element.is_float:
        words = rows, packing.words(columns, element.width)
        found = {"_packed": (words, _INT32), "_scale": scale, "_shape": ((2,), _INT64)}
        if element.kind == "unsigned_int":
            found["_zero_point"] = (packing.words(rows, element.width), scale[0][1]), _INT32
    elif element.width == 8:
        found = {"": (layout.shape, element), "_scale": scale}
    else:
        found = {"_packed": (layout.data_shape, UINT8), "_scale": scale}
        if step.target.has_tensor_scale:
            found["_global_scale"] = (1,), FLOAT32
    return {name + suffix: entry for suffix, entry in found.items()}


class Shard:
    """Its size is known before anything is computed."""

    def __init__(
        self, path: Path, steps: Sequence[FileStep], metadata: Mapping[str, str] | None = None
    ) -> None:
        self.path, self.steps = path, steps
        self.entries = {name: entry for step in steps for name, entry in _entries(step).items()}
        self.header = Header(self.entries, {"format": "pt", **(metadata or {})})
        self.nbytes = self.header.file_size
        #: Those of the tensor in hand. They are packed down the columns, so only as a whole.
        self._zero_points: list[Host] = []
        self._codes = {step: next(iter(_entries(step))) for step in steps}

    @contextlib.contextmanager
    def writing(self, file: BinaryIO) -> Iterator[None]:
        """In the block, it takes each tensor's chunks in their order."""
        with writing(file, self.header.bytes, self.header.offsets, self.nbytes) as self._put:
            yield

    def take(self, step: FileStep, chunk: Chunk, x: OfKind, result: Result | None) -> None:
        self.put(step, chunk, None if result is None else result.value._arrays)

    def put(self, step: FileStep, chunk: Chunk, arrays: Mapping[str, Host] | None) -> None:
        if arrays is None:
            self._put(lambda: {step.tensor.name: chunk.data})
        else:
            self._put(lambda: self._pieces(step, chunk, arrays))

    def _pieces(self, step: FileStep, chunk: Chunk, arrays: Mapping[str, Host]) -> dict[str, Host]:
        """`arrays` are those of the chunk's Quantized, and may be overwritten."""
        assert step.target and step.target.format.element
        tensor, element, data = step.tensor, step.target.format.element, arrays["data"]
        once: dict[str, npt.NDArray[Any]] = {}
        if not element.is_float:
            if element.kind != "unsigned_int":
                data ^= packing.sign_bits(element.width)
            data = packing.in_whole_words(data)
            once["_shape"] = np.array(tensor.shape, np.int64)
        if "tensor_scale" in arrays:
            once["_global_scale"] = np.asarray(1 / arrays["tensor_scale"], np.float32)
        is_last = chunk.first + chunk.size == tensor.size
        if "zero_point" in arrays:
            self._zero_points.append(arrays["zero_point"].view(np.uint8).reshape(len(data), -1))
            if is_last:
                columns, self._zero_points = np.concatenate(self._zero_points).T, []
                rows = packing.in_whole_words(packing.packed(columns, element.width))
                once["_zero_point"] = np.ascontiguousarray(rows).view(np.int32).T
        pieces = {"_scale": arrays["scale"], **(once if is_last else {})}
        return {self._codes[step]: data} | {tensor.name + k: x for k, x in pieces.items()}


def check_floats(folder: Path, model: Model | None) -> None:
    """That the model in `folder` is not quantized. Without its tensors, only its config tells."""
    model = model or Model(folder, [], {}, dict)
    if checkpoint.find_scheme(folder, model)[1] is not None:
        raise LowpValueError(f"{folder} is already quantized; {_ORIGINAL}")
    for tensor in model.tensors.values():
        if tensor.type not in FILE_TYPES or checkpoint.is_scheme_part(tensor):
            raise tensor.error(f"is quantized, or part of a quantized weight; {_ORIGINAL}")


def survey_of(folder: Path) -> Survey:
    """Of a model in floats."""
    model, config = open_safetensors(folder), checkpoint.config_in(folder)
    check_floats(folder, model)
    return Survey(model, config)


def loadable_config(
    survey: Survey,
    steps: Sequence[FileStep],
    plain: Mapping[str, Any],
    further: Iterable[str],
    dequantize: bool = False,
) -> dict[str, Any]:
    """`plain` with a quantization_config under which transformers loads the result. The other
    arguments are those of `quantization_config`."""

    def tried(dequantize: bool) -> dict[str, Any]:
        scheme = checkpoint_config.quantization_config(survey, steps, further, dequantize)
        config = {**plain, "quantization_config": scheme}
        if survey.skeleton:
            rehearse(survey, steps, Shard(Path(), steps).entries, config)
        return config

    dequantize = dequantize or survey.is_run_without_hooks(steps)
    if dequantize or (survey.skeleton and checkpoint_config.reads_weights_directly(survey, steps)):
        return tried(dequantize=True)
    try:
        return tried(dequantize=False)
    except Unloadable:
        if len({step.target for step in steps} - {None}) > 1:
            raise
        # Some models look at their weights as they load, which packed layers do not have.
        return tried(dequantize=True)


class Conversion:
    """A shard for each of the model's, a config and an index, and copies of its other files."""

    def __init__(self, survey: Survey, output: Path, spec: Spec) -> None:
        self._survey, model = survey, survey.model
        self.companions, self.steps = Companions(model), survey.uniform(spec)
        self._check_steps(spec)
        try:
            self.config = self._loadable_config(self.steps)
        except Unloadable as cause:
            raise LowpValueError(
                f"{model.path}: transformers could not use this model in {spec}, since {cause}; "
                + self._remedy(spec)
            ) from cause
        sources = sorted({step.tensor.path for step in self.steps})
        #: The path of each shard, and its steps.
        self.files: dict[Path, list[FileStep]] = {}
        for number, source in enumerate(sources, 1):
            part = f"-{number:05}-of-{len(sources):05}" if len(sources) > 1 else ""
            own = [step for step in self.steps if step.tensor.path == source]
            self.files[output / f"model{part}.safetensors"] = own
        #: The files that the output must not replace.
        self.inputs = [*model.files, model.path / CONFIG, *self.companions.paths]

    def shards(self, metadata: Mapping[str, str] | None = None) -> list[Shard]:
        return [Shard(path, steps, metadata) for path, steps in self.files.items()]

    def _check_steps(self, spec: Spec) -> None:
        for step in self.steps:
            if step.target and step.tensor.type not in WIDE_FLOATS:
                raise step.tensor.error(f"is already {step.tensor.type}; {_ORIGINAL}")
        if not any(step.target for step in self.steps):
            sizes = sorted({step.tensor.row_size for step in self.steps if step.wanted})
            cause = next(filter(None, (step.reason for step in self.steps)), None)
            if sizes:
                cause = (
                    f"rows of {', '.join(map(str, sizes))} do not fit {spec}; choose another format"
                )
            raise LowpValueError(
                f"{self._survey.model.path} has no layer to quantize: "
                + (cause or "none of its matrices is the weight of a linear layer")
            )

    def _loadable_config(self, steps: Sequence[FileStep]) -> dict[str, Any]:
        survey = self._survey
        plain = {**survey.config, **checkpoint_config.other_changes(survey.config, steps)}
        return loadable_config(survey, steps, plain, self.companions.matrices)

    def _remedy(self, spec: Spec) -> str:
        given = self._survey.overrides
        routes = [(other, given[:0]) for other in (spec,) * bool(given) + _ALTERNATIVES]
        if given and all(override.spec is None for override in given):
            # What the user wants kept should stay so, if any format allows it.
            routes = [(other, given) for other in _ALTERNATIVES] + routes
        for other, overrides in routes:
            self._survey.overrides = overrides
            steps = self._survey.uniform(other)
            # Experts are most of a model, so a format that does not fit them is no remedy.
            experts = (step for step in steps if self._survey.roles[step.tensor] is Role.EXPERT)
            if any(step.wanted and not step.target for step in experts):
                continue
            try:
                if any(step.target for step in steps) and self._loadable_config(steps):
                    return f"use {other}" + " without --tensor-type" * (overrides != given)
            except Unloadable:
                continue
        return (
            "use nn.quantize_model and nn.save_pretrained, which take every format, or convert the "
            "model to GGUF and quantize that"
        )

    def notices(self) -> Iterator[str]:
        for reason in dict.fromkeys(step.reason for step in self.steps if step.reason):
            names = [step.tensor.name for step in self.steps if step.reason == reason]
            yield f"{listed(names, 1)} {'stay' if names[1:] else 'stays'} in floats: {reason}"
        aliases = self._survey.aliases
        spread = {
            step.override.option: step.tensor.name
            for step in self.steps
            if step.override
            and not self._survey.override_of(step.tensor.name, *aliases.get(step.tensor, ()))
        }
        for option, name in spread.items():
            yield f"{option} also applies to the layers that vLLM fuses with those, such as {name}"
        if self.config.get("dtype") != self._survey.config.get("dtype"):
            yield "the config's dtype becomes bfloat16, to which transformers decodes fp4"
        if self._survey.skeleton is None and "model_type" in self.config:
            yield "transformers lacks this architecture, so only well-known layers are quantized"
        for path in self.companions.left:
            yield f"{path.name} links to a file outside the model, and is not copied"

    def write(
        self, folder: Path, shards: list[Shard], quantizer: Quantizer, progress: Progress
    ) -> None:
        model = self._survey.model
        write_json(folder / CONFIG, self.config, [model.path / CONFIG])
        if len(shards) > 1:
            places = {name: s.path.name for s in shards for name in s.header.offsets}
            index = {
                "metadata": {"total_size": sum(step.nbytes for step in self.steps)},
                "weight_map": places,
            }
            write_json(folder / INDEX, index, [model.path / CONFIG])
        for shard in shards:
            with new_file(folder / shard.path.name, model.files) as file, shard.writing(file):
                run([shard.steps], quantizer, shard, progress)
