"""`quantize` for a GGUF."""

from __future__ import annotations

import contextlib
import json
from pathlib import Path
from typing import Any

from lowp_sycl._extras import imported
from lowp_sycl.errors import LowpValueError
from lowp_sycl.hf.compressed_tensors import check_floats
from lowp_sycl.hf.folder_files import files_of_model
from lowp_sycl.jobs import record, syntax, weights
from lowp_sycl.jobs.inputs import Inputs
from lowp_sycl.jobs.options import ForGguf, Options, output_path
from lowp_sycl.jobs.progress import Report
from lowp_sycl.jobs.results import Output
from lowp_sycl.models.gguf.file import open_gguf
from lowp_sycl.models.gguf.header import Field
from lowp_sycl.models.output import check_output, whole_file
from lowp_sycl.models.recipe import FileStep
from lowp_sycl.models.rules import budget, mixtures
from lowp_sycl.models.rules.llama_cpp import GgufRecipe, check_importance
from lowp_sycl.models.run import Quantizer
from lowp_sycl.models.safetensors.file import open_safetensors
from lowp_sycl.models.sinks.gguf import OutputFile, check_sources, output_fields, split_like
from lowp_sycl.runtime.devices import queue_for

#: Stands for what calibration will record, so that a budget leaves room for it in the header.
_LONGEST_CALIBRATION = {
    "method": "sequential",
    **dict.fromkeys(("tokens", "own_tokens", "seed"), 1 << 48),
}


def _budget(options: ForGguf, recipe: GgufRecipe, files: list[OutputFile]) -> budget.Budget:
    """`files` may have any types, since those do not change the size of a header."""
    if options.bits is not None:
        return budget.Budget(int(syntax.bits(options.bits) * recipe.size / 8))
    headers = sum(file.header_bytes for file in files)
    alignment = max(file.alignment for file in files)
    return budget.Budget(syntax.size(options.size or "") - headers, alignment, headers)


def _files_of_original(folder: Path) -> list[Path]:
    if not folder.is_dir():
        raise LowpValueError(f"--original {folder} is no Hugging Face model's folder")
    check_floats(folder, model := open_safetensors(folder))
    return [*model.files, *files_of_model(folder)]


class _Job:
    def __init__(self, options: Options, source: Path, report: Report) -> None:
        self._options, self._report, gguf = options, report, options.gguf
        rules = syntax.rules_of(options.rules, syntax.gguf_type)
        self._output = output_path(options.output)
        # Until a budget has chosen one, any mixture serves to check the files.
        self._mixture = mixtures.parse(options.format or "Q8_0", "FORMAT", gguf.pure)
        self._model = model = open_gguf(source)
        self._imatrix = imatrix = weights.imatrix_of(gguf.importance, model)
        changes = map(syntax.key_change, gguf.override_kv)
        self._recipe = recipe = GgufRecipe(model, imatrix, changes, file_order=gguf.keep_split)
        recipe.overrides = syntax.overrides(gguf, rules, recipe.architecture.tied)
        self._notices: list[str] = []
        if gguf.leave_output_tensor and not recipe.leave_alone("output.weight"):
            self._notices.append("--leave-output-tensor applies to no tensor")
        self._notices += weights.importance_notices(imatrix, recipe.matrices)

    def _record(self, calibration: dict[str, Any]) -> dict[str, Any]:
        gguf = self._options.gguf
        limit = f"--bits {gguf.bits}" if gguf.bits else f"--size {gguf.size}"
        name = self._mixture.name + " --pure" * gguf.pure if self._options.format else limit
        return record.record_of(self._model, name, self._recipe.overrides, calibration)

    def _files(self, steps: list[FileStep], made: dict[str, Any] | None) -> list[OutputFile]:
        """`made` is the record of a calibrated file."""
        changes: dict[str, Field | None] = {}
        if made:
            # These describe an earlier calibration. Otherwise they stay, as in llama-quantize.
            keys = self._model.header.fields
            changes = {key: None for key in keys if key.startswith("quantize.imatrix")}
            changes[record.KEY] = Field.of(json.dumps(made), "str")
        every = [*changes.items(), *self._recipe.key_changes, *self._imatrix.fields().items()]
        fields = output_fields(self._model, self._mixture, every)
        if self._options.gguf.keep_split:
            return split_like(self._model, self._output, fields, steps)
        return [OutputFile(self._output, fields, steps)]

    def _spend(self, limit: budget.Budget) -> list[FileStep]:
        recipe = self._recipe
        with weights.working_through(recipe.weights, "measuring", self._report) as progress:
            steps = budget.spend(recipe, limit, queue_for(self._options.device), progress)
        self._mixture = budget.nearest_mixture(recipe, limit)
        check_sources(steps, self._options.gguf.allow_requantize)
        blind = "" if recipe.guide.is_informed else "; --calibrate or --imatrix would inform them"
        self._notices.append(
            f"the file is labelled as {self._mixture.name}, and its types are the budget's{blind}"
        )
        return steps

    def _write(self, files: list[OutputFile], quantizer: Quantizer, inputs: list[Path]) -> None:
        """No part takes its name until all are written."""
        with contextlib.ExitStack() as stack:
            walk = weights.working_through(self._recipe.weights, "writing", self._report)
            progress = stack.enter_context(walk)
            for file in files:
                opened = stack.enter_context(whole_file(file.path, inputs, self._options.force))
                file.write(opened, quantizer, progress)

    def run(self, original: Path | None) -> Output:
        options, recipe, own = self._options, self._recipe, Inputs(self._options)
        inputs = [*weights.inputs_of(self._model, self._imatrix), *own.files]
        inputs += _files_of_original(original) if original else []
        made = self._record(_LONGEST_CALIBRATION) if options.calibrating else None
        files = self._files(steps := recipe.mixed(self._mixture), made)
        limit = None if options.format else _budget(options.gguf, recipe, files)
        if limit is None:
            check_sources(steps, options.gguf.allow_requantize)
        for file in files:
            check_output(file.path, inputs, options.force or options.dry_run)
        calibrator = None
        if options.calibrating:
            own.check_saved(inputs, [file.path for file in files])
            calibrator = imported("lowp_sycl.jobs.calibration").of_gguf(
                own, recipe, original, self._output.parent, queue_for(options.device), self._report
            )
            recipe.guide = calibrator.guide() if limit else calibrator.expected()
        steps = self._spend(limit) if limit else recipe.mixed(self._mixture)
        try:
            check_importance(steps, self._mixture, recipe.guide)
        except LowpValueError as error:
            # A dry run can tell the size without importance.
            if not options.dry_run:
                raise
            self._notices.append(str(error))
        if options.dry_run:
            files, made = self._files(steps, made), None
        else:
            if calibrator:
                quantizer = calibrator.quantizer(steps, recipe.roles, inputs)
                made = self._record(calibrator.record)
            else:
                quantizer = Quantizer((), recipe.guide, queue_for(options.device))
            self._write(files := self._files(steps, made), quantizer, inputs)
        notices = [*self._notices, *(calibrator.notices if calibrator else ())]
        notices += weights.unused_overrides(recipe.overrides, steps)
        sizes, rules = {f.path: f.nbytes for f in files}, budget.rule_lines(steps) if limit else ()
        return weights.output_of(self._model, files[0].path, sizes, steps, notices, made, rules)


def run(options: Options, source: Path, original: Path | None, report: Report) -> Output:
    """`source` and `original` are where the models that the options name lie."""
    return _Job(options, source, report).run(original)
