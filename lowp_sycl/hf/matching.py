"""Which of a model's weights each tensor of a file holds, so that it gets the right statistics."""

from __future__ import annotations

import collections
from collections.abc import Iterable
from typing import Any

import numpy as np
import numpy.typing as npt

from lowp_sycl.hf.survey import Survey
from lowp_sycl.models import values
from lowp_sycl.models.mapped import FileTensor, MatrixView
from lowp_sycl.models.recipe import Role
from lowp_sycl.models.rules.mixtures import layer_of
from lowp_sycl.models.safetensors.coded import elements
from lowp_sycl.models.safetensors.parts import WIDE_FLOATS
from lowp_sycl.runtime.devices import DeviceLike

#: For each tensor: the weight's name in the model, and the number of the tensor's first expert.
Weights = dict[FileTensor, tuple[str, int]]


def in_folder(survey: Survey) -> Weights:
    return {
        tensor: (destination.name, survey.place_in_stack(tensor)[0])
        for tensor, destination in survey.destinations.items()
        if survey.roles[tensor] not in (Role.OTHER, Role.BUFFER)
    }


def _keys(rows: npt.NDArray[Any]) -> npt.NDArray[np.uint64]:
    """The signs of each row's first 64 values."""
    signs = np.zeros((len(rows), 64), bool)
    signs[:, : rows.shape[1]] = np.signbit(rows[:, :64])
    return np.packbits(signs, axis=1).view(np.uint64)[:, 0]


def _first_matrix(survey: Survey, tensor: FileTensor) -> npt.NDArray[Any]:
    """As (outputs, inputs)."""
    if isinstance(tensor, MatrixView):
        return tensor.elements
    matrix: npt.NDArray[Any] = elements(tensor).reshape(-1, *tensor.shape[-2:])[0]
    return matrix.T if len(tensor.shape) == 3 and survey.place_of(tensor).is_transposed else matrix


def in_gguf(tensors: Iterable[FileTensor], survey: Survey, device: DeviceLike) -> Weights:
    """`survey` is of the folder that the GGUF was converted from.

    llama.cpp's converter renames tensors, and may split, join, round or scale them and reorder
    their rows. None of that changes the signs within a row. So a tensor belongs to the weight that
    has a row with the signs of its first.
    """
    signs, by_key = {}, collections.defaultdict(list)
    for tensor in tensors:
        if tensor.size and values.is_readable(tensor):
            first = np.asarray(values.read(tensor.chunk(0, (1, tensor.row_size)), device))
            signs[tensor] = np.signbit(first[0])
            by_key[int(_keys(first)[0])].append(tensor)
    wanted, found = np.array(list(by_key), np.uint64), {}
    for source, (name, expert) in in_folder(survey).items():
        if expert or source.type not in WIDE_FLOATS or not source.size:
            continue
        keys = _keys(matrix := _first_matrix(survey, source))
        for row in np.flatnonzero(np.isin(keys, wanted)):
            for tensor in by_key[int(keys[row])]:
                # Some models repeat a layer's weights in another.
                is_better = tensor not in found or f".{layer_of(tensor.name)}." in name
                if is_better and np.array_equal(signs[tensor], np.signbit(matrix[row])):
                    found[tensor] = name, 0
    return found
