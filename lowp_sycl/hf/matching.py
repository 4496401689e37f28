"""Which of a model's weights each tensor of a file holds, and which of its rows.

llama.cpp's converter renames tensors. It may split, join, round or scale them, and reorder their
rows or their columns. None of that changes a value's sign, so rows are known by their signs.
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import numpy.typing as npt

from lowp_sycl.hf.streaming import Streamed
from lowp_sycl.hf.survey import Survey
from lowp_sycl.models import values
from lowp_sycl.models.mapped import FileTensor
from lowp_sycl.models.recipe import Role
from lowp_sycl.models.rules.mixtures import layer_of
from lowp_sycl.models.statistics import Link
from lowp_sycl.nn.watching import weights_of
from lowp_sycl.runtime.devices import DeviceLike

Matrix = npt.NDArray[Any]
#: The most that rounding a weight to 16 bits, or to 8, may have changed it, as a share of its norm.
_ROUNDING = 0.02


def in_folder(survey: Survey) -> dict[FileTensor, Link]:
    return {
        tensor: Link(survey.places[destination.name][0][0].name, survey.place_in_stack(tensor)[0])
        for tensor, destination in survey.destinations.items()
        if survey.roles[tensor] not in (Role.OTHER, Role.BUFFER)
    }


def _keys(rows: Matrix) -> npt.NDArray[np.uint64]:
    """The signs of each row's first 64 values."""
    signs = np.zeros((len(rows), 64), bool)
    signs[:, : rows.shape[1]] = np.signbit(rows[:, :64])
    return np.packbits(signs, axis=1).view(np.uint64)[:, 0]


def rows_in(matrix: Matrix, part: Matrix, first: int = 0) -> tuple[Matrix, float] | None:
    """The rows of `matrix` that `part` is a multiple of, and that factor. Of rows with the same
    signs, those from `first` on in their own order are preferred."""
    known, wanted = _keys(matrix), _keys(part)
    order = np.argsort(known, kind="stable")
    rows = order[np.searchsorted(known, wanted, sorter=order).clip(max=len(known) - 1)]
    in_order = np.arange(first, first + len(part)).clip(max=len(known) - 1)
    rows = np.where(known[in_order] == wanted, in_order, rows)
    found = matrix[rows]
    size, found_size = (float(np.sqrt(np.einsum("ij,ij", x, x))) for x in (part, found))
    if not (size and found_size):
        return None
    factor = 1.0 if abs(size / found_size - 1) < _ROUNDING / 4 else size / found_size
    error = part - factor * found
    return (rows, factor) if np.einsum("ij,ij", error, error) <= (_ROUNDING * size) ** 2 else None


def _first_rows(tensor: FileTensor, count: int, device: DeviceLike) -> Matrix:
    chunk = tensor.chunk(0, (min(count, tensor.shape[-2]), tensor.row_size))
    return np.asarray(values.read(chunk, device), np.float32)


def in_gguf(
    tensors: Iterable[FileTensor],
    streamed: Streamed,
    device: DeviceLike,
    progress: Callable[[float], object],
) -> dict[FileTensor, Link]:
    """`streamed` is the GGUF itself, or the folder that it was converted from."""
    tops = {t: _first_rows(t, 64, device) for t in tensors if t.size and values.is_readable(t)}
    columns = {tensor: _keys(top.T) for tensor, top in tops.items()}
    by_row, by_columns = collections.defaultdict(list), collections.defaultdict(list)
    for tensor, top in tops.items():
        by_row[int(_keys(top[:1])[0])].append(tensor)
        if len(distinct := np.unique(columns[tensor])) == tensor.row_size:
            by_columns[distinct.tobytes()].append(tensor)
    signs = {tensor: np.signbit(top[0]) for tensor, top in tops.items()}
    del tops
    wanted, found = np.array(list(by_row), np.uint64), {}
    for number, places in enumerate(weights := weights_of(streamed.model), 1):
        progress(number / len(weights))
        name, stack = places[0].name, streamed.read_matrices(places).numpy()
        matrix, links = stack[0] if stack.ndim == 3 else stack, {}
        own = _keys(matrix[:64].T)
        for tensor in by_columns.get(np.sort(own).tobytes(), ()):
            order = np.argsort(own)[np.argsort(np.argsort(columns[tensor]))]
            links[tensor] = Link(name, 0, tuple(order.tolist()))
        keys = _keys(matrix)
        for row in np.flatnonzero(np.isin(keys, wanted)):
            for tensor in by_row[int(keys[row])]:
                if np.array_equal(signs[tensor], np.signbit(matrix[row])):
                    links[tensor] = Link(name)
        for tensor, link in links.items():
            # Some models repeat a layer's weights in another.
            if tensor not in found or f".{layer_of(tensor.name)}." in name:
                found[tensor] = link
    return found
