"""The options of `quantize` that calibrate."""

from __future__ import annotations

import argparse
import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from lowp_sycl._extras import imported
from lowp_sycl.cli import long_job
from lowp_sycl.cli.parser import DEFAULT_CHUNKS
from lowp_sycl.errors import LowpValueError
from lowp_sycl.hf.matching import Weights
from lowp_sycl.hf.survey import Survey
from lowp_sycl.models.mapped import FileTensor
from lowp_sycl.models.output import check_output
from lowp_sycl.models.recipe import FileStep, Role
from lowp_sycl.models.statistics import Calibration, Statistics
from lowp_sycl.runtime.devices import queue_for


def inputs(arguments: argparse.Namespace) -> list[Path]:
    """The file that the statistics come from. There is none without calibration."""
    return [path for path in (arguments.calibrate, arguments.statistics) if path is not None]


def all_inputs(arguments: argparse.Namespace) -> list[Path]:
    """Those, and the files of rules."""
    return inputs(arguments) + [rule for rule in arguments.rules if isinstance(rule, Path)]


def check_saved(arguments: argparse.Namespace, sources: list[Path], outputs: list[Path]) -> None:
    """That --save-statistics replaces none of the run's other files."""
    if saved := arguments.save_statistics:
        check_output(saved, sources, arguments.force)
        if os.path.realpath(saved) in map(os.path.realpath, outputs):
            raise LowpValueError(f"{saved} is the output; give --save-statistics another name")


def guide(arguments: argparse.Namespace, survey: Survey, weights: Weights) -> Calibration:
    folder, queue = survey.model.path, queue_for(arguments.device)
    if survey.skeleton is None:
        raise LowpValueError(
            f"{folder} cannot be calibrated: transformers lacks its architecture, and a model's "
            "own code is never run"
        )
    if arguments.statistics:
        statistics = Statistics.load(arguments.statistics)
        statistics.unseen({name: 1 for name, _ in weights.values()})
        return Calibration(statistics, weights, queue)
    saved = arguments.save_statistics
    calibrate = imported("lowp_sycl.hf.text_calibration").calibrate_on_text
    chunks, scratch = arguments.chunks or DEFAULT_CHUNKS, Path(saved or arguments.output).parent
    with long_job.stoppable(), long_job.progress_line("calibrating ") as show:
        statistics = calibrate(folder, arguments.calibrate, chunks, scratch, queue, show)
        if saved:
            statistics.save(saved, [*survey.model.files, arguments.calibrate])
    return Calibration(statistics, weights, queue)


def notices(
    found: object, steps: Iterable[FileStep], roles: Mapping[FileTensor, Role]
) -> list[str]:
    """`found` is the run's Guide."""
    if not isinstance(found, Calibration):
        return []
    layers = (s.tensor for s in steps if s.target and roles[s.tensor] is not Role.EMBEDDING)
    unseen = [name for tensor in layers for name in found.unseen(tensor)]
    more = f" and {len(unseen) - 5:,} more" * (len(unseen) > 5)
    return [f"no token reached {', '.join(unseen[:5])}{more}, so rounding is plain there"] * bool(
        unseen
    )
