"""Writes the codes that a live model holds as a compressed-tensors checkpoint, with no rounding."""

from __future__ import annotations

import collections
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch

from lowp_sycl.array.kinds import storage_of
from lowp_sycl.errors import LowpValueError
from lowp_sycl.hf import interop
from lowp_sycl.hf.checkpoint_config import WRITTEN, Unloadable
from lowp_sycl.hf.compressed_tensors import Shard, loadable_config
from lowp_sycl.hf.loading import float_values
from lowp_sycl.hf.sources import Sources
from lowp_sycl.hf.survey import Survey
from lowp_sycl.models.load import HostTensors
from lowp_sycl.models.mapped import Chunk, FileTensor, Model
from lowp_sycl.models.recipe import Step
from lowp_sycl.models.rules.modules import Place
from lowp_sycl.models.safetensors import compressed, packing
from lowp_sycl.models.safetensors.checkpoint import open_checkpoint
from lowp_sycl.models.safetensors.coded import Host
from lowp_sycl.models.safetensors.header import FILE_TYPES
from lowp_sycl.models.values import CHUNK_ELEMENTS
from lowp_sycl.nn.codes import Codes
from lowp_sycl.nn.packed import SHARED, packed, parsed
from lowp_sycl.nn.state import storable_codes
from lowp_sycl.nn.weight import QuantizedWeight
from lowp_sycl.quant.quantized import Quantized
from lowp_sycl.quant.spec import FLOATS, Spec
from lowp_sycl.runtime.devices import host_queue


def _spec(name: str, codes: Codes) -> Spec:
    """The format under which the writer knows these codes."""
    layout, fields = parsed(codes.description)
    fmt, block = layout.format, None if layout.format.block_size else layout.block_size
    if fmt.name not in WRITTEN:
        raise Unloadable(f"{name} is in {fmt.name}, which we do not write as compressed-tensors")
    # The files have one form for integers with zero points, which the writer takes as unsigned.
    spec = Spec("u" * ("zero_point" in fields) + fmt.name.removeprefix("u"), block)
    last_axis = len(layout.shape) - 1
    if isinstance(block, tuple):
        has_our_groups = last_axis == 1 and fmt.name == "float8_e4m3fn"
    else:
        has_our_groups = bool(fmt.block_size) or layout.axis == (last_axis if block else 0)
    is_written = (
        has_our_groups
        and spec.name in WRITTEN
        and spec.fits(layout.shape[-1])
        and not layout.is_reordered
        and (fmt.block_size or fields["scale"][1].name in FLOATS)
        and ("zero_point" in fields or not fmt.name.startswith("u"))
    )
    if not is_written:
        raise Unloadable(f"we write no compressed-tensors with the scales of {name} ({layout})")
    return spec


def _specs(codes: Mapping[str, Codes]) -> dict[str, Spec]:
    specs = {name: _spec(name, own) for name, own in codes.items()}
    # A stack has its scales for each row as groups of a row's length. They count as groups only if
    # that is the format of other layers, or of some stack with longer rows.
    stacks = {name: specs[name] for name, own in codes.items() if own.is_stack}
    dense = {spec for name, spec in specs.items() if name not in stacks}
    is_by_rows = all(spec.block_size == codes[k].layout.shape[-1] for k, spec in stacks.items())
    if is_by_rows and not dense.issuperset(stacks.values()):
        specs |= {name: Spec(spec.name) for name, spec in stacks.items()}
    return specs


def _decoded_type(codes: Codes) -> torch.dtype:
    """The type to which the compressed-tensors package decodes them."""
    layout, fields = parsed(codes.description)
    return getattr(torch, "bfloat16" if layout.format.block_size else fields["scale"][1].name)


def _arrays(codes: Codes, rows: slice) -> dict[str, Host]:
    """Copies of some rows, as the writer takes them. A stack's rows follow each other."""
    layout, fields = parsed(codes.description)
    found = {}
    for field, x in zip(fields, codes.bits, strict=True):
        if codes.is_stack and field not in SHARED:
            x = x.flatten(0, 1)[rows]
        found[field] = x.cpu().numpy().copy()
    if "tensor_scale" in found:
        found["tensor_scale"] = found["tensor_scale"].view(np.float32)
    if "zero_point" in found and (element := layout.format.element) and element.name[0] != "u":
        for field in "data", "zero_point":
            found[field] ^= packing.sign_bits(element.width)
    return found


class Export:
    """`places` has the model's tensors by name, each tied one once. Unloadable says why the
    checkpoint cannot hold them, or transformers could not load it."""

    def __init__(
        self, built: Any, places: Mapping[str, Place], config: Mapping[str, Any], folder: Path
    ) -> None:
        """`built` is the model that the config builds, on the meta device."""
        self._built, self._places = built, places
        self._codes = {k: own for k, place in places.items() if (own := storable_codes(place))}
        specs = _specs(self._codes)
        dtype = getattr(torch, config["dtype"])
        retyped = [k for k, own in self._codes.items() if _decoded_type(own) != dtype]
        if stack := next((name for name in retyped if self._codes[name].is_stack), None):
            wrong = _decoded_type(self._codes[stack])
            raise Unloadable(f"transformers would decode {stack} to {wrong}, unlike the model")
        survey = Survey(self._as_files(folder), config, built)
        #: For each quantized matrix of the file: its weight's name, and its rows there.
        self._rows = dict(self._matrices(survey))
        targets = {tensor: specs[name] for tensor, (name, _) in self._rows.items()}
        self.steps = [Step(tensor, targets.get(tensor)) for tensor in survey.roles]
        # Only while it loads does transformers convert decoded fp4 to the model's type.
        dequantize = any(specs[name].format.block_size for name in retyped)
        try:
            self.config = dict(config)
            if self._codes:
                self.config = loadable_config(survey, self.steps, config, (), dequantize)
        except (Unloadable, LowpValueError) as cause:
            raise Unloadable(f"transformers could not use the checkpoint, since {cause}") from cause

    def _as_files(self, folder: Path) -> Model:
        """The checkpoint that transformers would save of the model in floats. A quantized weight
        stands in it with no values, and in the type of its scales."""
        state = {}
        for name, place in self._places.items():
            x = place.held.detach()
            if codes := self._codes.get(name):
                x = torch.empty(x.shape, dtype=_decoded_type(codes), device="meta")
            state[name] = x.dequantize() if isinstance(x, QuantizedWeight) else x
        try:
            state = interop.as_in_checkpoints(self._built, state)
        except Exception as error:
            raise Unloadable("transformers rearranges these weights only in floats") from error
        # Nothing reads or writes this, so it takes no memory.
        self._blank = np.empty(max(x.nbytes for x in state.values()), np.uint8)
        tensors = {}
        for name, x in state.items():
            if (dtype := str(x.dtype).removeprefix("torch.")) not in FILE_TYPES:
                raise Unloadable(f"{name} is in {dtype}")
            values = self._blank[: x.nbytes] if x.is_meta else storage_of(x, name).to_numpy()
            data = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
            tensors[name] = FileTensor(name, dtype, tuple(x.shape), data, folder)
        return Model(folder, [], tensors, dict)

    def _matrices(self, survey: Survey) -> Iterator[tuple[FileTensor, tuple[str, slice]]]:
        parts = collections.defaultdict(list)
        for tensor in survey.roles:
            if np.may_share_memory(tensor.data, self._blank):
                destination = survey.destinations.get(tensor)
                if destination is None or destination.name not in self._codes:
                    raise Unloadable(f"transformers joins {tensor.name} with a quantized weight")
                if obstacle := survey.checkpoint_obstacles.get(tensor):
                    raise Unloadable(f"{destination.name}: {obstacle}")
                parts[destination.name].append(tensor)
        for name, tensors in parts.items():
            rows = 0
            for tensor in sorted(tensors, key=survey.place_in_stack):
                yield tensor, (name, slice(rows, rows := rows + tensor.shape[0]))

    def write(self, file: BinaryIO, metadata: Mapping[str, str]) -> None:
        exact: dict[str, float | str] = {}
        for tensor, (name, _) in self._rows.items():
            if (q := self._codes[name].quantized()).tensor_scale is not None:
                exact[tensor.name] = float(q.tensor_scale)
            elif q.format.startswith("uint"):
                exact[tensor.name] = q.format
        shard = Shard(Path(), self.steps, {**metadata, compressed.EXACT_KEY: json.dumps(exact)})
        with shard.writing(file):
            for step in self.steps:
                if step.target:
                    name, rows = self._rows[tensor := step.tensor]
                    whole = Chunk(tensor, 0, (tensor.shape[0], tensor.row_size), tensor.data, None)
                    shard.put(step, whole, _arrays(self._codes[name], rows))
                else:
                    for chunk in step.tensor.chunks(CHUNK_ELEMENTS):
                        shard.put(step, chunk, None)

    def verify(self, folder: Path) -> None:
        """That nn.from_pretrained finds every bit again in what was written."""
        found = Sources(self._built, HostTensors(open_checkpoint(folder), host_queue())).found
        for name, place in self._places.items():
            if name not in found or not _is_same(place, found[name]()):
                raise Unloadable(f"{name} would not come back as it is")


def _is_same(place: Place, stored: Any) -> bool:
    if (codes := storable_codes(place)) is None:
        return bool(torch.equal(float_values(place, stored), place.held.detach().cpu()))
    if not isinstance(stored, Quantized):
        return False
    description, bits = packed(stored)
    is_alike = parsed(description) == parsed(codes.description)
    return is_alike and all(map(torch.equal, bits, (x.cpu() for x in codes.bits)))
