"""The jobs' keywords in their plain forms, and which go together. It imports nothing slow."""

from __future__ import annotations

import dataclasses
import numbers
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from lowp_sycl.errors import LowpError, LowpTypeError, LowpValueError

DEFAULT_FORMATS = "q8_0,q6_k,q5_k,q5_0,q4_k,q4_0,iq4_xs,q3_k,q2_k"
DEFAULT_CHUNKS = 48

PathLike = str | os.PathLike[str]
#: Files, folders or a data set's name; or strings, chats or a table's rows.
Data = PathLike | Iterable[Any]
Words = str | Iterable[str]


def as_path(path: Any, argument: str) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise LowpTypeError(f"{argument} must be a path or a name, not a {type(path).__name__}")
    return Path(path)


def output_path(path: PathLike) -> Path:
    """Path alone would drop a final slash, and so make a file of a folder's name."""
    found = as_path(path, "an output")
    if os.path.basename(path) in ("", ".", ".."):
        # Not a ValueError, whose message argparse would replace.
        raise LowpError(f"'{path}' names a folder; give the output a file's name")
    return found


def data_path(path: PathLike) -> Path:
    """Path alone would make the current folder of an empty name, as from an unset variable."""
    if not os.fspath(path):
        raise LowpError("the name of the data is empty; give a file, a folder or a data set")
    return Path(path)


def several(given: Any, argument: str) -> list[Any]:
    """One string or path stands for a list of one. A dict gives words such as KEY=VALUE."""
    if isinstance(given, Mapping):
        return [f"{key}={value}" for key, value in given.items()]
    is_one = isinstance(given, str | os.PathLike) or not isinstance(given, Iterable | None)
    found = [given] if is_one else list(given or ())
    if wrong := [x for x in found if not isinstance(x, str | os.PathLike)]:
        raise LowpTypeError(f"{argument} takes strings, not a {type(wrong[0]).__name__}")
    return found


def check_count(count: Any, flag: str, least: int = 1) -> None:
    is_whole = isinstance(count, numbers.Integral) and not isinstance(count, bool)
    if count is not None and not (is_whole and least <= count < 1 << 32):
        raise LowpValueError(
            f"{flag} must be a whole number from {least} to 2**32 - 1, not {count!r}"
        )


@dataclasses.dataclass(frozen=True)
class Calibrating:
    """Where `quantize` learns the model's activations from."""

    calibrate: bool
    #: None for the model's own text alone.
    data: Data | None
    chunks: int | None
    column: list[str]
    seed: int | None
    statistics: Path | None
    save_statistics: Path | None

    def __post_init__(self) -> None:
        check_count(self.chunks, "--chunks")
        check_count(self.seed, "--seed", 0)
        if not self.calibrate and (self.chunks or self.save_statistics or self.seed is not None):
            raise LowpValueError("--chunks, --seed and --save-statistics need --calibrate")
        if self.column and self.data is None:
            raise LowpValueError("--column needs --calibrate DATA")

    def __bool__(self) -> bool:
        return self.calibrate or self.statistics is not None


@dataclasses.dataclass(frozen=True)
class Importance:
    imatrix: str | None
    include_weights: list[str]
    exclude_weights: list[str]

    @classmethod
    def of(cls, imatrix: PathLike | None, include: Words, exclude: Words) -> Importance:
        file = None if imatrix is None else str(as_path(imatrix, "imatrix"))
        return cls(file, several(include, "include_weights"), several(exclude, "exclude_weights"))


@dataclasses.dataclass(frozen=True)
class ForGguf:
    """The options of `quantize` that a folder does not take."""

    bits: str | None
    size: str | None
    pure: bool
    original: Path | None
    importance: Importance
    token_embedding_type: str | None
    output_tensor_type: str | None
    leave_output_tensor: bool
    override_kv: list[str]
    keep_split: bool
    allow_requantize: bool

    def given(self) -> list[str]:
        """The flags of those that were."""
        own = {**vars(self), **vars(self.importance), "importance": None}
        return [f"--{k.replace('_', '-')}" for k, x in own.items() if x not in (None, False, [])]


@dataclasses.dataclass(frozen=True)
class Options:
    """Those of `quantize`."""

    model: Path
    #: As it was given, since a final slash counts.
    output: PathLike
    format: str | None
    #: Rules such as "attn_v=q8_0", and files of them, in their order.
    rules: list[str | Path]
    calibrating: Calibrating
    gguf: ForGguf
    dry_run: bool
    force: bool
    device: Any

    def __post_init__(self) -> None:
        calibrating, gguf = self.calibrating, self.gguf
        as_path(self.output, "output")
        if not isinstance(self.format, str | None):
            raise LowpTypeError(f'format must be a name such as "int4:64", not {self.format!r}')
        if (
            sum(map(bool, (calibrating.calibrate, calibrating.statistics, gguf.importance.imatrix)))
            > 1
        ):
            raise LowpValueError("give only one of --calibrate, --statistics and --imatrix")
        if gguf.original and not calibrating:
            raise LowpValueError("--original needs --calibrate or --statistics FILE")
        if self.dry_run and calibrating.save_statistics:
            raise LowpValueError("--dry-run writes nothing, so it goes with no --save-statistics")
        if self.model.is_dir():
            # A folder takes fewer flags, and has its own check.
            return
        if [self.format, gguf.bits, gguf.size].count(None) != 2:
            raise LowpValueError(
                "give one of FORMAT (such as Q4_K_M or int4:64), --bits and --size"
            )
        if gguf.pure and self.format is None:
            raise LowpValueError("--pure asks for one type, so it goes with no --bits or --size")

    @property
    def rule_files(self) -> list[Path]:
        return [rule for rule in self.rules if isinstance(rule, Path)]
