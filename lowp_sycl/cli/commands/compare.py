"""lowp-sycl compare."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

from lowp_sycl._extras import require
from lowp_sycl.cli import costs as show
from lowp_sycl.cli import long_job
from lowp_sycl.errors import LowpValueError
from lowp_sycl.models.compare import Candidate, measure, open_model
from lowp_sycl.models.gguf_types import FLOATS
from lowp_sycl.models.output import check_output, whole_file
from lowp_sycl.models.roles import roles
from lowp_sycl.runtime.devices import capabilities, queue_for

DEFAULT_FORMATS = "q8_0,q6_k,q5_k,q5_0,q4_k,q4_0,iq4_xs,q3_k,q2_k"


def register(commands: Any) -> None:
    summary = "show the size and the error that each format gives a model"
    parser = commands.add_parser("compare", help=summary, description=summary)
    add = parser.add_argument
    add("model", metavar="MODEL", type=Path, help="a .safetensors file, its folder, or a GGUF")
    add(
        "--formats",
        metavar="LIST",
        default=DEFAULT_FORMATS,
        help="GGUF types and formats of lp.quantize, with commas (default: %(default)s); a scaled "
        "format has a scale for each row, or for each block as in int4:32",
    )
    add("--output", choices=["console", "csv", "json"], default="console")
    add("--plot", metavar="FILE.png", type=Path, help="draw the error against the size")
    add("--force", action="store_true", help="replace an existing plot")
    long_job.add_device(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    names = arguments.formats.replace(",", " ").split()
    candidates = list(dict.fromkeys(map(Candidate.parse, names)))
    if not candidates:
        raise LowpValueError(f"--formats is empty; give a list such as {DEFAULT_FORMATS}")
    model, plot = open_model(arguments.model), arguments.plot
    found = roles(model)
    if plot is not None:
        check_output(plot, model.files, arguments.force)
        if plot.suffix.lower() != ".png":
            raise LowpValueError(f"--plot writes a PNG, so {plot} should end in .png")
        require("matplotlib")
    queue = queue_for(arguments.device)
    with long_job.progress_line([*found.matrices, *found.kept]) as progress:
        costs = measure(found, candidates, queue, progress)

    narrow = {tensor.type for tensor in found.matrices} - {*FLOATS, "float64"}
    if narrow:
        long_job.notice(
            f"the model already holds {', '.join(sorted(narrow))}; errors are measured against "
            "those values, without any scales kept in other tensors, and come on top of their own"
        )
    if found.coded:
        long_job.notice(
            f"no figure counts the weights that are stored as integer codes "
            f"({long_job.some_names(found.coded)}); compare the model that this one was made from"
        )
    if Candidate("mxfp4", in_gguf=False) in candidates:
        long_job.notice("mxfp4 is OCP's here; quantize's MXFP4 is ggml_mxfp4, of the same size")
    if arguments.output == "csv":
        show.print_csv(costs)
    else:
        printer = show.print_json if arguments.output == "json" else show.print_table
        printer(model.path, capabilities(queue).name, found, costs)
    if plot is not None:
        with long_job.stoppable(), whole_file(plot, model.files, arguments.force) as file:
            show.draw(model.path, costs, file)
    return 0
