"""The three jobs. Each checks its keywords first, and only then imports what does the work."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lowp_sycl._extras import imported
from lowp_sycl.jobs.options import (
    Calibrating,
    Data,
    ForGguf,
    Importance,
    Options,
    PathLike,
    Words,
    as_path,
    check_count,
    output_path,
    several,
)
from lowp_sycl.jobs.progress import Report, reporting
from lowp_sycl.jobs.results import Comparison, Evaluation, Output

if TYPE_CHECKING:
    from lowp_sycl.runtime.devices import DeviceLike


def _located(model: PathLike, argument: str, progress: object) -> Path:
    found: Path = imported("lowp_sycl.hf.hub").located(
        as_path(model, argument), is_quiet=progress is not True
    )
    return found


def quantize(
    model: PathLike,
    output: PathLike,
    format: str | None = None,
    *,
    calibrate: bool | Data | None = None,
    chunks: int | None = None,
    column: Words = (),
    seed: int | None = None,
    save_statistics: PathLike | None = None,
    statistics: PathLike | None = None,
    tensor_type: Mapping[str, str] | str | Iterable[str | Path] = (),
    tensor_type_file: PathLike | Iterable[PathLike] = (),
    bits: float | str | None = None,
    size: int | str | None = None,
    pure: bool = False,
    original: PathLike | None = None,
    imatrix: PathLike | None = None,
    include_weights: Words = (),
    exclude_weights: Words = (),
    token_embedding_type: str | None = None,
    output_tensor_type: str | None = None,
    leave_output_tensor: bool = False,
    override_kv: Mapping[str, str] | Words = (),
    keep_split: bool = False,
    allow_requantize: bool = False,
    dry_run: bool = False,
    force: bool = False,
    device: DeviceLike = None,
    progress: bool | Report | None = None,
) -> Output:
    """Quantize a Hugging Face model to a checkpoint's folder, or a GGUF to a GGUF.

        jobs.quantize("HuggingFaceTB/SmolLM2-135M-Instruct", "small", "int4:64", calibrate=True)

    `model` is a path or a name on the hub. `format` is such as "int4:64" or "nvfp4" for a folder,
    and "Q4_K_M" for a GGUF, where a budget of `bits` or `size` can take its place.
    `tensor_type={"down_proj": "int8"}` gives the tensors with such names another format.

    `calibrate=True` fits the codes to the model's activations, on text that it writes itself from
    `seed`. Given data in place of True, it takes up to `chunks` chunks of 512 tokens from them.
    Either way, its own text brings the total to twice `chunks`. One string is a file, a folder or
    a data set on the hub. A list or other iterable holds Paths, or else the texts, chats or rows.
    `column` says where a table has its text.

    `progress=True` shows how far it is. A function is called with the stage and the share done.
    The keywords from `bits` to `allow_requantize` are for a GGUF. `lowp-sycl quantize --help`
    explains each.
    """

    def path(given: PathLike | None, argument: str) -> Path | None:
        return None if given is None else as_path(given, argument)

    rules = [x if isinstance(x, str) else Path(x) for x in several(tensor_type, "tensor_type")]
    options = Options(
        model=as_path(model, "model"),
        output=output,
        format=format,
        rules=[*rules, *map(Path, several(tensor_type_file, "tensor_type_file"))],
        calibrating=Calibrating(
            calibrate=calibrate is not None and calibrate is not False,
            data=None if isinstance(calibrate, bool) else calibrate,
            chunks=chunks,
            column=several(column, "column"),
            seed=seed,
            statistics=path(statistics, "statistics"),
            save_statistics=None if save_statistics is None else output_path(save_statistics),
        ),
        gguf=ForGguf(
            bits=None if bits is None else str(bits),
            size=None if size is None else str(size),
            pure=pure,
            original=path(original, "original"),
            importance=Importance.of(imatrix, include_weights, exclude_weights),
            token_embedding_type=token_embedding_type,
            output_tensor_type=output_tensor_type,
            leave_output_tensor=leave_output_tensor,
            override_kv=several(override_kv, "override_kv"),
            keep_split=keep_split,
            allow_requantize=allow_requantize,
        ),
        dry_run=dry_run,
        force=force,
        device=device,
    )
    with reporting(progress) as report:
        source, job = _located(model, "model", progress), "lowp_sycl.jobs.quantize_"
        if source.is_dir():
            result: Output = imported(f"{job}folder").run(options, source, report)
        else:
            folder = None if original is None else _located(original, "original", progress)
            result = imported(f"{job}gguf").run(options, source, folder, report)
    return result


def evaluate(
    model: PathLike,
    *,
    against: PathLike,
    text: Data,
    chunks: int | None = None,
    column: Words = (),
    weights_only: bool = False,
    device: DeviceLike = None,
    progress: bool | Report | None = None,
) -> Evaluation:
    """Measure how far a quantized language model's predictions are from the original's.

        found = jobs.evaluate("small", against="HuggingFaceTB/SmolLM2-135M-Instruct", text="a.txt")
        print(found.kl_divergence, found.perplexity)

    Each model is a folder, a GGUF or a name on the hub. `text` and `column` take what `calibrate`
    and `column` do in `quantize`, and `chunks` limits it to the first chunks of 512 tokens.
    A checkpoint that also quantizes its activations is refused, unless `weights_only` is set.
    """
    check_count(chunks, "--chunks")
    with reporting(progress) as report:
        paths = _located(model, "model", progress), _located(against, "against", progress)
        data = imported("lowp_sycl.jobs.data").Corpus(text, several(column, "column"), "test")
        found: dict[str, Any] = imported("lowp_sycl.jobs.evaluation").run(
            *paths, data, chunks, weights_only, device, report
        )
    return Evaluation(str(Path(model)), str(Path(against)), data.name, **found)


def compare(
    model: PathLike,
    formats: Words | None = None,
    *,
    pure: bool = False,
    against: PathLike | None = None,
    imatrix: PathLike | None = None,
    include_weights: Words = (),
    exclude_weights: Words = (),
    plot: PathLike | None = None,
    force: bool = False,
    device: DeviceLike = None,
    progress: bool | Report | None = None,
) -> Comparison:
    """Measure the size, and the error in the weights, that each format gives a model.

        for cost in jobs.compare("f16.gguf", ["Q4_K_M", "IQ4_XS"]).formats:
            print(cost.format, cost.bits_per_weight, cost.snr_db)

    `formats` has those of lp.quantize, and for a GGUF llama-quantize's names. With `against`, the
    finished `model` is scored against the one that it was made from, and comes first in the result.
    `imatrix` weighs the errors by llama-imatrix's importance. `plot` is a PNG to draw.
    """
    importance = Importance.of(imatrix, include_weights, exclude_weights)
    words = None if formats is None else " ".join(several(formats, "formats"))
    picture = None if plot is None else output_path(plot)
    with reporting(progress) as report:
        paths = [_located(model, "model", progress)]
        paths += [] if against is None else [_located(against, "against", progress)]
        result: Comparison = imported("lowp_sycl.jobs.comparison").run(
            paths, words, pure, importance, picture, force, device, report
        )
    return result
