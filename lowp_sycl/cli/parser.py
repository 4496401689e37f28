"""The commands and their flags. It imports nothing slow, so help and usage errors come at once.

Each command sets `module`, the name of its module in commands/.
"""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any, NoReturn

import lowp_sycl
from lowp_sycl._text import for_terminal
from lowp_sycl.cli import flags
from lowp_sycl.jobs.options import DEFAULT_CHUNKS, DEFAULT_FORMATS, data_path, output_path

_ABOUT_QUANTIZE = """Quantize a GGUF model, or the folder of a Hugging Face model.
In a GGUF, a name such as Q4_K_M or IQ4_XS gives each tensor
the type and the bytes that llama-quantize (build 9222, without FMA) gives it with the same options;
docs/models.md lists the exceptions."""
_DATA = (
    "DATA: text, JSONL, CSV or parquet files, folders, or OWNER/NAME[:SUBSET[:SPLIT]] on the hub"
)
_MODES = {
    "test": "compare the kernels' results with a reference",
    "perf": "time the kernels",
    "support": "show which cases a device runs, and by which path",
}


def _add_column(parser: argparse.ArgumentParser) -> None:
    text = "the column of a table that holds its texts or chats; repeat it to join several"
    parser.add_argument("--column", metavar="NAME", action="append", default=[], help=text)


def _add_compare(commands: Any) -> None:
    summary = "show the size and the error that each format gives a model"
    parser = commands.add_parser("compare", help=summary, description=summary)
    add = parser.add_argument
    add(
        "model",
        metavar="MODEL",
        type=Path,
        help="a GGUF, a .safetensors file, a folder or a hub name",
    )
    add(
        "--formats",
        metavar="LIST",
        help=f"llama-quantize's names, such as Q4_K_M, and formats of lp.quantize, with commas "
        f"(default: {DEFAULT_FORMATS}); a scaled format has a scale for each row, or for each "
        "block as in int4:32",
    )
    add("--pure", action="store_true", help="give every matrix each mixture's main type")
    add(
        "--against",
        metavar="ORIGINAL",
        type=Path,
        help="score MODEL, tensor by tensor, against the model that it was made from",
    )
    flags.add_imatrix(parser)
    add("--output", choices=["console", "csv", "json"], default="console")
    add("--plot", metavar="FILE.png", help="draw the error against the size")
    add("--force", action="store_true", help="replace an existing plot")
    flags.add_device(parser)
    parser.set_defaults(module="compare")


def _add_devices(commands: Any) -> None:
    parser = commands.add_parser("devices", help="list the devices and what they can do")
    parser.add_argument("--json", action="store_true", help="print a JSON list")
    parser.set_defaults(module="devices")


def _add_limits(commands: Any) -> None:
    parser = commands.add_parser("limits", help="show std::numeric_limits, with bit patterns")
    parser.add_argument("dtype", nargs="?", metavar="DTYPE", help="default: every float format")
    parser.set_defaults(module="limits")


def _add_quantize(commands: Any) -> None:
    summary = "quantize a GGUF model, to a type, a mixture or a size, or a Hugging Face model"
    parser = commands.add_parser("quantize", help=summary, description=_ABOUT_QUANTIZE)
    add = parser.add_argument
    add(
        "model",
        metavar="IN",
        help="an F32, F16 or BF16 GGUF, a part of one, a folder, or a name on the hub",
    )
    add("output", metavar="OUT", help="a GGUF file, or a folder for a folder")
    # With nargs="?", argparse would not find a FORMAT that follows an option.
    add(
        "format",
        metavar="FORMAT",
        help="a name of llama-quantize's, such as Q8_0, Q4_K_M or IQ2_M, or NVFP4; left out "
        "with --bits or --size; for a folder, float8_e4m3fn, float8_e4m3fn:128x128, int8, "
        "int4:128, uint4:128, nvfp4 or mxfp4",
    ).required = False
    add("--bits", metavar="BITS", help="choose the types for at most so many bits per weight")
    add("--size", metavar="SIZE", help="choose the types for a file of at most, say, 7.5GiB")
    add("--pure", action="store_true", help="give every matrix the mixture's main type")
    text = f"fit the codes to the model's activations, on text that it writes and on any {_DATA}"
    add("--calibrate", metavar="DATA", nargs="*", action="extend", type=data_path, help=text)
    text = f"chunks of 512 tokens: at most N of DATA, and 2N in all (default: {DEFAULT_CHUNKS})"
    add("--chunks", metavar="N", type=flags.count, help=text)
    _add_column(parser)
    add("--seed", type=int, help="of its own text, and of the choice from DATA (default: 0)")
    text = "also keep the activations' statistics, which serve any format quickly"
    add("--save-statistics", metavar="FILE", help=text)
    add("--statistics", metavar="FILE", help="use such a file in place of --calibrate")
    text = "to calibrate a GGUF that cannot be run: the model that it was converted from"
    add("--original", metavar="FOLDER", help=text)
    flags.add_imatrix(parser)
    # Both kinds of rule go into one list, since the first match wins.
    rules: dict[str, Any] = {"action": "append", "dest": "tensor_type", "default": []}
    text = "the type of the tensors in whose names REGEX is found; the first match wins"
    add("--tensor-type", metavar="REGEX=FORMAT", help=text, **rules)
    add("--tensor-type-file", metavar="FILE", type=Path, help="a file of such rules", **rules)
    add("--token-embedding-type", metavar="FORMAT", help="the type of token_embd.weight")
    text = "the type of output.weight, or of token_embd.weight where that serves as both"
    add("--output-tensor-type", metavar="FORMAT", help=text)
    add("--leave-output-tensor", action="store_true", help="copy output.weight as it is")
    text = "set a key of the metadata; TYPE is int, float, bool or str"
    add("--override-kv", metavar="KEY=TYPE:VALUE", action="append", default=[], help=text)
    add("--keep-split", action="store_true", help="write a part for each part of the input")
    add("--allow-requantize", action="store_true", help="convert quantized tensors too")
    add("--dry-run", action="store_true", help="list each tensor's type and size; write nothing")
    add("--force", action="store_true", help="replace an existing output")
    flags.add_device(parser)
    parser.set_defaults(module="quantize")


def _find_format(arguments: argparse.Namespace) -> None:
    """--calibrate takes all the words that follow it, and FORMAT may be the last of them."""
    is_missing = [arguments.format, arguments.bits, arguments.size] == [None] * 3
    if is_missing and arguments.calibrate and not arguments.calibrate[-1].exists():
        arguments.format = str(arguments.calibrate.pop())


def _add_evaluate(commands: Any) -> None:
    summary = "measure how far a quantized model's predictions are from the original's"
    parser = commands.add_parser("evaluate", help=summary, description=summary)
    add = parser.add_argument
    add("model", metavar="MODEL", type=Path, help="a folder, a GGUF or a name on the hub")
    add("--against", metavar="ORIGINAL", type=Path, required=True, help="what it was made from")
    text = f"{_DATA}, that did not calibrate it"
    add(
        "--text",
        metavar="DATA",
        nargs="+",
        action="extend",
        type=data_path,
        required=True,
        help=text,
    )
    _add_column(parser)
    text = "measure a checkpoint that also quantizes its activations, without doing that"
    add("--weights-only", action="store_true", help=text)
    add("--chunks", metavar="N", type=flags.count, help="use only the first N chunks of 512 tokens")
    add("--output", choices=["console", "json"], default="console")
    flags.add_device(parser)
    parser.set_defaults(module="evaluate")


def _add_report(commands: Any) -> None:
    description = "write the probe, the comparison and the timings as one HTML page"
    parser = commands.add_parser("report", help=description, description=description)
    parser.add_argument("file", type=output_path, metavar="FILE.html")
    flags.add_selection(parser)
    flags.add_timing(parser)
    flags.add_exhaustive(parser)
    flags.add_against(parser)
    parser.add_argument(
        "--baseline",
        action="append",
        type=Path,
        default=[],
        metavar="OLD.json",
        help="compare with an earlier run of test or of perf; give it twice for both",
    )
    parser.add_argument("--force", action="store_true", help="replace a file that is no report")
    parser.set_defaults(module="report")


def _add_runner(commands: Any) -> None:
    for mode, description in _MODES.items():
        parser = commands.add_parser(mode, help=description, description=description)
        parser.set_defaults(module="runner", exhaustive=False, against=None, variants=False)
        flags.add_selection(parser)
        add = parser.add_argument
        add("--list-ops", action="store_true", help="print the op names and stop")
        add("--output", choices=["console", "ops", "csv", "json"], default="console")
        add("--input", type=Path, metavar="FILE", help="use the tensors of a .npy or .safetensors")
        add("--baseline", type=Path, metavar="OLD.json", help="compare with an earlier run")
        add("--require", choices=["native"], help="fail where float16 is emulated or refused")
        if mode == "perf":
            flags.add_timing(parser)
            text = "also time each kernel variant that can run a product or attention"
            add("--variants", action="store_true", help=text)
        else:
            parser.set_defaults(slowdown=flags.DEFAULT_SLOWDOWN)
            flags.add_exhaustive(parser)
        if mode == "test":
            flags.add_against(parser)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(for_terminal(message))


def parse(words: list[str]) -> argparse.Namespace:
    parser = _Parser(prog="lowp-sycl", description=lowp_sycl.__doc__)
    parser.add_argument("--version", action="version", version=lowp_sycl.__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    model_commands = _add_quantize, _add_evaluate, _add_compare
    for add in _add_devices, _add_limits, _add_runner, _add_report, *model_commands:
        add(commands)
    arguments = parser.parse_args(words, argparse.Namespace(words=words))
    if arguments.command == "quantize":
        _find_format(arguments)
    return arguments
