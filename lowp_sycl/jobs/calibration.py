"""What `quantize` learns of a model's activations: from saved statistics, or by running it."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lowp_sycl._text import listed
from lowp_sycl.errors import LowpValueError
from lowp_sycl.hf import sampling
from lowp_sycl.hf.layerwise import Layerwise, Stop
from lowp_sycl.hf.matching import in_folder, in_gguf
from lowp_sycl.hf.streaming import CannotRun, Streamed, on_best_device, open_streamed
from lowp_sycl.hf.survey import Survey
from lowp_sycl.hf.tokenizers import load_tokenizer
from lowp_sycl.jobs.chunks import Chunker, in_batches
from lowp_sycl.jobs.inputs import Inputs
from lowp_sycl.jobs.options import DEFAULT_CHUNKS
from lowp_sycl.jobs.progress import Report
from lowp_sycl.jobs.sequential import Sequential
from lowp_sycl.models.gguf.imatrix import Imatrix
from lowp_sycl.models.mapped import FileTensor
from lowp_sycl.models.recipe import FileStep, Guide, Role
from lowp_sycl.models.rules.llama_cpp import GgufRecipe
from lowp_sycl.models.rules.modules import Place
from lowp_sycl.models.run import Quantizer
from lowp_sycl.models.spool import Spool
from lowp_sycl.models.statistics import Calibration, Kinship, Link, Statistics, unreached
from lowp_sycl.nn.calibration import Recorder, signs_of
from lowp_sycl.nn.fast_paths import FastPaths
from lowp_sycl.nn.watching import weights_of

#: On so many tokens the model shows the order of its products.
_SAMPLE_TOKENS = 24
_OTHER_ROUTE = (
    "run it on its own inputs with nn.calibrate(model, batches).save(FILE), and pass "
    "--statistics FILE"
)


class _Expected(Imatrix):
    """Tells a recipe which tensors will be calibrated, before the model has run."""

    is_informed = True

    def __init__(self, tensors: Collection[FileTensor]) -> None:
        super().__init__()
        self._tensors = tensors

    def has(self, tensor: FileTensor) -> bool:
        return tensor in self._tensors


class Calibrator:
    def __init__(
        self,
        inputs: Inputs,
        model: Streamed,
        links: Mapping[FileTensor, Link],
        scratch: Path,
        queue: Any,
        report: Report,
    ) -> None:
        """`model` has not run yet. What does not fit in memory lies in the folder `scratch`."""
        options, corpus = inputs.calibrating, inputs.corpus
        self._options, self._model, self._path, self.links = options, model, model.where, links
        self._scratch, self._queue, self._report = scratch, queue, report
        self.notices: list[str] = []
        #: For the output's record.
        self.record: dict[str, Any] = {}
        if options.statistics:
            self.statistics = self._loaded(options.statistics, model)
            return
        if model.model.main_input_name != "input_ids":
            raise LowpValueError(f"{self._path} does not take text; {_OTHER_ROUTE}")
        if corpus is None and not model.predicts_tokens:
            raise LowpValueError(
                f"{self._path} cannot write its own text, as a model that predicts each next token "
                "can; give --calibrate some data"
            )
        self._chunker, self._writes = Chunker(self._path, model.model.config), model.predicts_tokens
        self._count, self._seed = int(options.chunks or DEFAULT_CHUNKS), int(options.seed or 0)
        self._data = torch.empty(0, self._chunker.length, dtype=torch.long)
        if corpus:
            report("reading the data", 0)
            self._data = self._chunker.spread(corpus, self._count, self._seed)
            self.notices += [*corpus.notices, *self._chunker.notices]

    def _loaded(self, path: Path, model: Streamed) -> Statistics:
        statistics = Statistics.load(path)
        statistics.check_names([link.name for link in self.links.values()])
        kinship = Kinship(statistics)

        def signs(places: list[Place]) -> int | None:
            return signs_of(model.read_matrices(places))

        for own in weights_of(model.model):
            kinship.check(own[0].name, functools.partial(signs, own))
        self.record = {"method": "statistics", "tokens": statistics.tokens}
        return statistics

    def _run(self, work: Any) -> Any:
        """`work` gets the model, on the best device that holds it."""
        try:
            return on_best_device(
                lambda device: work(self._model.on(device)), self._queue, self.notices
            )
        except CannotRun as error:
            raise LowpValueError(f"{error}; {_OTHER_ROUTE}") from error

    def _own_text(self, streamed: Streamed) -> Tensor:
        """Enough for twice as many chunks in all as may come from the data."""
        chunker, progress = self._chunker, functools.partial(self._report, "sampling")
        shape = 2 * self._count - len(self._data), chunker.length
        try:
            return sampling.sampled(
                streamed, chunker.tokenizer, chunker.first, shape, self._seed, progress
            )
        except CannotRun as error:
            if not len(self._data):
                raise LowpValueError(
                    f"{error} to write its own; give --calibrate some data"
                ) from error
            self.notices.append(f"only the data are used, since {error} to write its own")
            return self._data[:0]

    @functools.cached_property
    def _batches(self) -> Sequence[Tensor]:
        own = self._run(self._own_text) if self._writes else self._data[:0]
        return in_batches(torch.cat([self._data, own]))

    @functools.cached_property
    def statistics(self) -> Statistics:
        """Of one pass through the model in floats."""
        statistics: Statistics = self._run(functools.partial(self._one_pass, self._batches))
        return statistics

    def _one_pass(self, batches: Sequence[Tensor], streamed: Streamed) -> Statistics:
        recorder = Recorder(weights_of(streamed.model), Spool(self._scratch).zeros)

        def stop(head: Any, inputs: Any) -> None:
            """The logits are not needed."""
            for places in recorder.weights:
                if places[0].held is head.weight:
                    recorder.see(places, 0, inputs[0].flatten(end_dim=-2))
            raise Stop

        with contextlib.ExitStack() as stack:
            stack.enter_context(streamed.watched(recorder))
            if isinstance(head := streamed.model.get_output_embeddings(), torch.nn.Linear):
                stack.enter_context(head.register_forward_pre_hook(stop))
            for number, batch in enumerate(batches, 1):
                with contextlib.suppress(Stop), FastPaths(), recorder:
                    streamed(batch)
                recorder.tokens += batch.numel()
                self._report("collecting statistics", number / len(batches))
        return recorder.statistics()

    def expected(self) -> Guide:
        """A guide that chooses a mixture's types, at no cost."""
        return self.guide() if self._options.statistics else _Expected(self.links)

    def guide(self) -> Calibration:
        return Calibration(self.statistics, self.links, self._queue)

    def _in_sequence(self, steps: Sequence[FileStep], streamed: Streamed) -> Sequential | None:
        model = Layerwise(streamed, self._batches[0][:1, :_SAMPLE_TOKENS])
        if not model.follows():
            return None
        quantizer = Sequential(steps, self.links, self._scratch, self._queue)
        quantizer.prepare(model, self._batches, functools.partial(self._report, "calibrating"))
        return quantizer

    def quantizer(
        self, steps: Sequence[FileStep], roles: Mapping[FileTensor, Role], sources: list[Path]
    ) -> Quantizer:
        """This does the work. No one may read saved statistics who may not read the `sources`."""
        if saved := self._options.save_statistics:
            self.statistics.save(saved, sources)
        quantizer: Quantizer | None = None
        if self._options.calibrate:
            tokens = sum(batch.numel() for batch in self._batches)
            quantizer = self._run(functools.partial(self._in_sequence, steps))
            self.record = {
                "method": "sequential" if quantizer else "one pass",
                "tokens": tokens,
                "own_tokens": tokens - self._data.numel(),
                "seed": self._seed,
            }
            if quantizer is None:
                self.notices.append(
                    "this model cannot be run a layer at a time, so it is calibrated in one pass, "
                    "in which no layer makes up for the errors of those before it"
                )
        coded = (s.tensor for s in steps if s.target and not s.target.is_float)
        layers = [t for t in coded if roles[t] is not Role.EMBEDDING]
        if isinstance(quantizer, Sequential):
            slots = [quantizer.slots.get(tensor, [None] * tensor.experts) for tensor in layers]
        else:
            quantizer = Quantizer(steps, guide := self.guide(), self._queue)
            slots = [*map(guide.slots, layers)]
        if names := [name for pair in zip(layers, slots, strict=True) for name in unreached(*pair)]:
            self.notices.append(f"no token reached {listed(names)}, so rounding is plain there")
        return quantizer


def of_folder(
    inputs: Inputs, survey: Survey, scratch: Path, queue: Any, report: Report
) -> Calibrator:
    folder = survey.model.path
    if survey.skeleton is None:
        raise LowpValueError(
            f"{folder} cannot be calibrated: transformers lacks its architecture, and a model's "
            "own code is never run"
        )
    return Calibrator(inputs, open_streamed(folder), in_folder(survey), scratch, queue, report)


def of_gguf(
    inputs: Inputs,
    recipe: GgufRecipe,
    original: Path | None,
    scratch: Path,
    queue: Any,
    report: Report,
) -> Calibrator:
    """The GGUF itself runs, unless there is an `original`."""
    try:
        model = open_streamed(original or recipe.model.path)
        if original is None and inputs.calibrating.calibrate:
            load_tokenizer(recipe.model.path)
    except LowpValueError as error:
        if original:
            raise
        raise LowpValueError(
            f"{error}; to calibrate it, give --original with the Hugging Face model that it was "
            "converted from"
        ) from error
    layers = [t for t in recipe.matrices if recipe.roles[t] is not Role.EMBEDDING]
    links = in_gguf(layers, model, queue, functools.partial(report, "matching tensors"))
    if 2 * len(links) < len(layers):
        raise LowpValueError(
            f"only {len(links)} of the {len(layers)} matrices of {recipe.model.path} are in "
            f"{model.where}; give --original the model that it was converted from"
        )
    return Calibrator(inputs, model, links, scratch, queue, report)
