"""Quantizes each matrix after all before it, so that it also makes up for their errors.

This is GPTQ with the asymmetric calibration of GPTAQ and Qronos. Let X be a matrix's inputs in the
float model, Z those in the model as quantized so far, and H the mean of outer(z, z). E is what the
float model has after the product, less what the other has with the float matrix W: (X - Z) Wᵀ, plus
the difference of the residual streams if the product is added to one. Error feedback with H is then
given, in place of W,

    W + SHARE * mean(outer(e, z)) @ inverse(H + damping)

which is a part of the least-squares fit of Z to the float model's results.
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from lowp_sycl.array.creation import asnumpy
from lowp_sycl.array.kinds import OfKind
from lowp_sycl.hf.layerwise import AFTER_LAYERS, Layerwise, Stage, Stream
from lowp_sycl.hf.matching import rows_in
from lowp_sycl.models import values
from lowp_sycl.models.gguf.imatrix import Imatrix
from lowp_sycl.models.mapped import Chunk, FileTensor
from lowp_sycl.models.recipe import FileStep
from lowp_sycl.models.rules.modules import Place
from lowp_sycl.models.run import Quantizer
from lowp_sycl.models.spool import Spool
from lowp_sycl.models.statistics import Calibration, Link, Statistics
from lowp_sycl.nn.calibration import Recorder, SecondMoment
from lowp_sycl.nn.fast_paths import FastPaths
from lowp_sycl.quant.api import dequantize
from lowp_sycl.quant.quantized import assemble
from lowp_sycl.quant.spec import Result, Spec
from lowp_sycl.runtime.devices import DeviceLike

#: The whole fit follows the calibration text too closely.
SHARE = 0.7
#: Each entry of H's diagonal grows by shares of itself and of their median. The first share grows
#: further by the columns for each token.
OWN_DAMPING, MEDIAN_DAMPING = 0.1, 0.02

#: From a weight's matrix and the numbers of some of its rows, to what is added to those rows.
Correction = Callable[[Tensor, Tensor], Tensor]


def _solved(hessian: Tensor, tokens: int, sums: Tensor) -> Tensor | None:
    """SHARE * sums / tokens @ inverse(hessian + damping). None if rounding leaves no inverse."""
    diagonal = hessian.diagonal()
    damping = diagonal * (OWN_DAMPING + len(diagonal) / tokens) + MEDIAN_DAMPING * diagonal.median()
    # The columns differ in size by orders of magnitude, so float32 needs a diagonal of ones.
    units = (diagonal + damping).rsqrt().nan_to_num(0, 0)
    matrix = (hessian * units * units[:, None]).fill_diagonal_(1)
    factor, failed = torch.linalg.cholesky_ex(matrix)
    found = torch.cholesky_solve((sums * units).T, factor).T * units * (SHARE / tokens)
    return None if failed or not found.isfinite().all() else found


class Sequential(Quantizer):
    """`prepare` quantizes the tensors that the model's activations reach, and keeps their codes for
    the loop that writes the file. That loop rounds the others plainly."""

    def __init__(
        self,
        steps: Sequence[FileStep],
        links: Mapping[FileTensor, Link],
        scratch: Path,
        device: DeviceLike,
    ) -> None:
        super().__init__(steps, Imatrix(), device)
        self._links, self._scratch, self._spool = links, scratch, Spool(scratch)
        #: By the name of a weight of the model, its tensors in the file.
        self._parts: dict[str, list[tuple[FileTensor, Spec]]] = collections.defaultdict(list)
        for step in steps:
            if step.target and not step.target.is_float and step.tensor in links:
                self._parts[links[step.tensor].name].append((step.tensor, step.target))
        #: For each finished tensor, its chunks by their first index and shape.
        self._ready: dict[FileTensor, dict[tuple[int, tuple[int, int]], Result]] = {}
        #: For each of a tensor's experts, None if no token reached it.
        self.slots: dict[FileTensor, list[int | None]] = {}

    def chunks(self, tensor: FileTensor, specs: Sequence[Spec], is_guided: bool) -> Iterable[Chunk]:
        if tensor in self._ready:
            return (tensor.chunk(*key) for key in self._ready[tensor])
        return super().chunks(tensor, specs, is_guided)

    def result(self, chunk: Chunk, x: OfKind, spec: Spec) -> Result:
        if chunk.tensor in self._ready:
            return self._ready[chunk.tensor][chunk.first, chunk.shape]
        return super().result(chunk, x, spec)

    def prepare(
        self, model: Layerwise, batches: Sequence[Tensor], progress: Callable[[float], object]
    ) -> None:
        floats, ours = Stream(len(batches)), Stream(len(batches), changes=True)
        stages = {prefix: model.stages(prefix, set(self._parts)) for prefix in model.layers}
        total, done = len(batches) * sum(len(own) + 1 for own in stages.values()), 0

        def each_batch() -> Iterable[tuple[int, Tensor]]:
            nonlocal done
            for pair in enumerate(batches):
                yield pair
                progress((done := done + 1) / total)

        for prefix in model.in_turn():
            for stage in stages[prefix]:
                if stage.is_paired:
                    statistics, correction = _paired(model, floats, ours, stage, each_batch())
                else:
                    recorder, correction = Recorder(stage.weights, Spool(self._scratch).zeros), None
                    for number, batch in each_batch():
                        model.watch(ours, number, batch, recorder)
                    statistics = recorder.statistics()
                self.guide = Calibration(statistics, self._links, self.device)
                for places in stage.weights:
                    # An embedding that is also the head must go on meaning the same tokens.
                    own = None if len(places) > 1 else correction
                    self._quantize(
                        places[0], self.guide, own, None if prefix == AFTER_LAYERS else ours
                    )
            for number, batch in each_batch():
                for stream in floats, ours:
                    model.finish(stream, number, batch)
            ours.weights.clear()
        self.guide = Imatrix()

    def _quantize(
        self, place: Place, guide: Calibration, correction: Correction | None, stream: Stream | None
    ) -> None:
        """Each tensor that has rows of this weight. The `stream` goes on with their values."""
        old = place.matrices.cpu()
        new = old.clone() if stream else None
        for tensor, spec in self._parts[place.name]:
            self.slots[tensor], link, results = guide.slots(tensor), self._links[tensor], {}
            if not guide.has(tensor):
                continue
            columns = torch.tensor(link.columns) if link.columns else slice(None)
            for chunk in self.chunks(tensor, [spec], is_guided=True):
                x = np.array(values.read(chunk, self.device), np.float32)
                values.check_finite(chunk, x, self.device)
                index = link.first_expert + chunk.expert if old.ndim == 3 else ...
                first = chunk.first // tensor.row_size % tensor.shape[-2]
                if found := rows_in(old[index][:, columns].numpy(), x, first):
                    rows, factor = torch.from_numpy(found[0]), found[1]
                    if correction:
                        x += factor * correction(old, rows)[:, columns].numpy()
                        # A tensor scale is chosen for the original's largest magnitude.
                        peak = self.peak(tensor) if spec.has_tensor_scale else np.inf
                        x.clip(-peak, peak, out=x)
                result = self.result(chunk, x, spec)
                if found and new is not None:
                    decoded = torch.from_numpy(asnumpy(dequantize(result.value)))
                    own = decoded[:, np.argsort(link.columns)] if link.columns else decoded
                    new[index][rows] = own * ((result.factor or 1) / factor)
                results[chunk.first, chunk.shape] = self._kept(result)
            self._ready[tensor] = results
        if stream and new is not None:
            stream.weights[place] = (new.mT if place.is_transposed else new).to(place.held.device)

    def _kept(self, result: Result) -> Result:
        q = result.value
        arrays = {name: self._spool.copy(x) for name, x in q._arrays.items()}
        return result._replace(value=assemble(q._layout, arrays, q._queue))


def _paired(
    model: Layerwise,
    floats: Stream,
    ours: Stream,
    stage: Stage,
    batches: Iterable[tuple[int, Tensor]],
) -> tuple[Statistics, Correction | None]:
    """The Hessian of a stage whose tokens are the same in both streams, and its correction."""
    first = stage.weights[0][0]
    height, width = first.matrices.shape
    moment, sums = SecondMoment(width), torch.zeros(height if stage.is_added else width, width)
    for number, batch in batches:
        exact, own = (model.product(stream, number, batch, stage) for stream in (floats, ours))
        if own is None:
            continue
        with FastPaths(may_round=True):
            moment.add(own.x)
            pair = [None if p is None else p.total if stage.is_added else p.x for p in (exact, own)]
            if pair[0] is not None and pair[1] is not None and pair[0].shape == pair[1].shape:
                sums += torch.mm((pair[0] - pair[1]).T, own.x).cpu()
    hessian = moment.finish(first.name)
    slots = {places[0].name: [0 if hessian.diagonal().any() else None] for places in stage.weights}
    statistics = Statistics([hessian], [moment.count], slots, moment.count)
    if (fit := _solved(torch.from_numpy(hessian), max(moment.count, 1), sums)) is None:
        return statistics, None
    # Where no sum follows, E is (X - Z) Wᵀ, and `fit` is the part that all the weights share.
    return statistics, lambda matrix, rows: fit[rows] if stage.is_added else matrix[rows] @ fit
