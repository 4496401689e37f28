"""lowp-sycl quantize."""

from __future__ import annotations

import argparse
import collections
import re
from pathlib import Path
from typing import Any

from lowp_sycl.cli import long_job
from lowp_sycl.cli.long_job import count, mebibytes, notice
from lowp_sycl.cli.text import as_pattern, for_terminal
from lowp_sycl.errors import LowpValueError
from lowp_sycl.models import gguf_types
from lowp_sycl.models.convert import Conversion, check_sources
from lowp_sycl.models.gguf_file import GgufModel, open_gguf
from lowp_sycl.models.output import check_output, whole_file
from lowp_sycl.models.plan import OUTPUT, TOKEN_EMBEDDINGS, Override, Step, plan
from lowp_sycl.models.roles import roles
from lowp_sycl.runtime.devices import queue_for


def register(commands: Any) -> None:
    summary = "write a GGUF model in another type, with the same bytes as llama-quantize"
    parser = commands.add_parser("quantize", help=summary, description=summary)
    add = parser.add_argument
    add("input", metavar="IN.gguf", type=Path, help="an F32, F16 or BF16 model, or a part of one")
    add("output", metavar="OUT.gguf", type=Path)
    add("format", metavar="FORMAT", help="a tensor type, such as Q8_0, Q6_K, Q4_K or IQ4_XS")
    add(
        "--tensor-type",
        metavar="REGEX=FORMAT",
        action="append",
        default=[],
        help="the type of the tensors in whose names REGEX is found; the first match wins",
    )
    add("--token-embedding-type", metavar="FORMAT", help="the type of token_embd.weight")
    add("--output-tensor-type", metavar="FORMAT", help="the type of output.weight")
    add("--allow-requantize", action="store_true", help="convert quantized tensors too")
    add("--pure", action="store_true", help="changes nothing: FORMAT never names a mixture")
    add("--dry-run", action="store_true", help="list each tensor's type and size; write nothing")
    add("--force", action="store_true", help="replace an existing output")
    long_job.add_device(parser)
    parser.set_defaults(run=run)


def _overrides(arguments: argparse.Namespace) -> list[Override]:
    """In llama-quantize's order of precedence."""
    overrides = []
    for flag, pattern, text in (
        ("--token-embedding-type", TOKEN_EMBEDDINGS, arguments.token_embedding_type),
        ("--output-tensor-type", OUTPUT, arguments.output_tensor_type),
    ):
        if text is not None:
            overrides.append(Override(pattern, gguf_types.parse(text, flag), f"{flag} {text}"))
    for text in arguments.tensor_type:
        option = f"--tensor-type {text}"
        regex, _, name = text.rpartition("=")
        if not (regex and name):
            raise LowpValueError(f"{option} is not REGEX=FORMAT, such as attn_v=q8_0")
        # llama-quantize puts the pattern in lower case.
        pattern = as_pattern(regex, option, re.IGNORECASE)
        overrides.append(Override(pattern, gguf_types.parse(name, "--tensor-type"), option))
    return overrides


def _notices(default: str, overrides: list[Override], steps: list[Step]) -> None:
    if default in gguf_types.MIXTURE_ALIASES:
        name = default.upper()
        notice(f"{name} is uniform here; in llama-quantize it names the mixture {name}_M")
    used = {step.override for step in steps}
    for override in overrides:
        if override not in used:
            tied = "; a model without output.weight uses token_embd.weight in its place"
            notice(f"{override.option} applies to no tensor{tied * (override.pattern is OUTPUT)}")


def _print_steps(steps: list[Step]) -> None:
    names = [for_terminal(step.tensor.name) for step in steps]
    width = min(max(map(len, names)), 64)
    for name, step in zip(names, steps, strict=True):
        shape = " x ".join(map(str, step.tensor.shape))
        change = f"{step.tensor.type} -> {step.type}" if step.converts else f"{step.type} stays"
        remark = f"  (fallback from {step.wanted})" if step.falls_back else ""
        print(f"{name:{width}} {shape:>18}  {change:22} {mebibytes(step.nbytes):>13}{remark}")


def _print_summary(model: GgufModel, output: Path, steps: list[Step], file_bytes: int) -> None:
    weights = sum(step.tensor.size for step in steps)
    before = sum(path.stat().st_size for path in model.files)
    for label, path, size, tensor_bytes in (
        ("input", model.path, before, sum(step.tensor.data.size for step in steps)),
        ("output", output, file_bytes, sum(step.nbytes for step in steps)),
    ):
        bits = 8 * tensor_bytes / weights
        print(f"{label:6} {mebibytes(size):>14} {bits:6.2f} bits per weight  {for_terminal(path)}")
    groups = collections.defaultdict(list)
    for step in steps:
        groups[step.type, step.converts].append(step.nbytes)
    for (name, converts), sizes in sorted(groups.items(), key=lambda item: -sum(item[1])):
        unchanged = "" if converts else ", unchanged"
        print(f"{mebibytes(sum(sizes)):>21} in {count(len(sizes))} of {name}{unchanged}")
    for line in long_job.fallback_lines(steps):
        print(line)


def run(arguments: argparse.Namespace) -> int:
    default, overrides = gguf_types.parse(arguments.format, "FORMAT"), _overrides(arguments)
    model, output = open_gguf(arguments.input), arguments.output
    found = roles(model)
    steps = plan(found.matrices, found.kept, default, overrides)
    check_sources(steps, arguments.allow_requantize)
    check_output(output, model.files, arguments.force or arguments.dry_run)
    conversion = Conversion(model, steps, default)
    if arguments.dry_run:
        _print_steps(steps)
    else:
        queue = queue_for(arguments.device)
        with (
            long_job.stoppable(),
            whole_file(output, model.files, arguments.force) as file,
            long_job.progress_line(model.tensors.values()) as progress,
        ):
            conversion.write(file, queue, progress)
    # Only now, so that a failure is one line.
    _notices(default, overrides, steps)
    _print_summary(model, output, steps, conversion.file_bytes)
    if arguments.dry_run:
        print("dry run: nothing was written")
    return 0
