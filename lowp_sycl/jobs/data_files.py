"""Reads files of data, and data sets on the hub, a little at a time. No copy is left in a cache."""

from __future__ import annotations

import codecs
import contextlib
import csv
import glob
import io
import itertools
import json
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from lowp_sycl._extras import require
from lowp_sycl._files import encoding_of
from lowp_sycl.errors import LowpError, LowpValueError
from lowp_sycl.hf import skeleton
from lowp_sycl.hf.folder_files import DOCUMENT

#: By a file's suffix, its kind of table. Any other file is plain text.
TABLES = {
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), "json"),
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    ".arrow": "arrow",
}
_COMPRESSED = {".gz": "gzip", ".bz2": "bz2", ".xz": "xz", ".zst": "zstd", ".zip": "zip"}
#: What `datasets` keeps beside a saved data set.
_BOOKKEEPING = re.compile(r"(dataset_(info|infos|dict)|state)\.json")
_NO_SPACE = re.compile(r"\S")
#: So much of a table shows its dialect.
_SAMPLE_BYTES = 1 << 17
_MOST_TITLE_ROWS, _NAME = 10, re.compile(r"\w+([ -]\w+)?")
_BLOCK_CHARACTERS, _BLOCK_ROWS = 1 << 16, 256


def suffix_of(path: Path) -> str:
    return (path.with_suffix("") if path.suffix.lower() in _COMPRESSED else path).suffix.lower()


@contextlib.contextmanager
def _reading(name: object) -> Iterator[None]:
    try:
        yield
    except LowpError:
        raise
    except UnicodeDecodeError as error:
        raise LowpValueError(f"{name} is not UTF-8 text ({error}); save it as UTF-8") from error
    except Exception as error:
        raise LowpValueError(f"{name} cannot be read ({skeleton.first_line(error)})") from error


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    """For bytes, which are decompressed if its name asks for that."""
    with _reading(path), open(path, "rb") as file:
        if codec := _COMPRESSED.get(path.suffix.lower()):
            yield io.BufferedReader(require("fsspec.compression").compr[codec](file, mode="rb"))
        else:
            yield file


def _is_binary(start: bytes) -> bool:
    return start.startswith(b"%PDF") or (b"\0" in start and encoding_of(start) != "utf-16")


def text_in(path: Path) -> Iterator[str]:
    with _opened(path) as file:
        if _is_binary(start := file.peek()):
            raise LowpValueError(
                f"{path} is no text; a table's name must end in one of {', '.join(TABLES)}"
            )
        text = io.TextIOWrapper(file, encoding_of(start))
        yield from iter(lambda: text.read(_BLOCK_CHARACTERS), "")


def _quiet(rows: Iterator[Any], name: object) -> Iterator[Any]:
    """`datasets` logs its errors as well as raising them."""
    while True:
        with _reading(name), skeleton.quietly():
            some = list(itertools.islice(rows, _BLOCK_ROWS))
        if not some:
            return
        yield from some


def _check_one_column(path: Path, sample: str) -> None:
    """A title above a table has no separator either. Then a later row has the columns' names."""
    for separator in ",;\t":
        with contextlib.suppress(csv.Error):
            reader = csv.reader(io.StringIO(sample, newline=""), delimiter=separator)
            rows = [row for row in reader if row][:-1]
            names = (row for row in rows[:_MOST_TITLE_ROWS] if len(row) > 1)
            header = next(names, [""])
            later = rows[rows.index(header) + 1 :] if all(map(_NAME.fullmatch, header)) else []
            if len(later) > 2 and all(len(row) == len(header) for row in later):
                raise LowpValueError(
                    f"{path}: the first line has one cell, and the rows have {len(header)}; "
                    "delete the lines above the header, or put each text in quotes"
                )


def _dialect(path: Path, sample: str, is_whole: bool) -> dict[str, Any]:
    """The separator and the quoting of a table that starts with `sample`."""
    if excel := re.match(r"sep=(.)\r?\n", sample):
        return {"sep": excel[1], "skiprows": 1}
    header, is_tsv = sample.partition("\n")[0], suffix_of(path) == ".tsv"
    separator = max("\t," if is_tsv else ",;\t", key=header.count)
    if separator not in header:
        _check_one_column(path, sample)
        # Its commas are text.
        separator = "\x1f"
    try:
        rows = list(csv.reader(io.StringIO(sample, newline=""), delimiter=separator, strict=True))
    except csv.Error as error:
        # Most tables with tabs do not quote their cells, and a quote in them is text.
        is_unquoted = is_tsv and (is_whole or "expected after" in str(error))
        return {"sep": separator, "quoting": csv.QUOTE_NONE if is_unquoted else csv.QUOTE_MINIMAL}
    if long := [number for number, row in enumerate(rows, 1) if len(row) > len(rows[0])]:
        raise LowpValueError(
            f"{path}: row {long[0]} has more cells than the header; put a text that holds "
            f"{separator!r} in quotes"
        )
    return {"sep": separator}


def _json_values(path: Path) -> Iterator[Any]:
    """One on each line, or any number that span lines. `datasets` would give all rows one schema,
    and so change their strings and numbers."""
    decoder, has_lines = json.JSONDecoder(strict=False), False
    with _opened(path) as file:
        text = io.TextIOWrapper(file, encoding_of(file.peek()))
        for number, line in filter(lambda pair: pair[1].strip(), enumerate(text)):
            try:
                yield decoder.decode(line)
                has_lines = True
            except json.JSONDecodeError:
                # With these line breaks, an error gives the true number of its line.
                rest, end = "\n" * number + line + ("" if has_lines else text.read()), 0
                while start := _NO_SPACE.search(rest, end):
                    value, end = decoder.raw_decode(rest, start.start())
                    yield value


def _without_nulls(value: Any) -> Any:
    """Arrow gives each dict in a column all the keys that any has."""
    if isinstance(value, dict):
        return {key: _without_nulls(x) for key, x in value.items() if x is not None}
    return [*map(_without_nulls, value)] if isinstance(value, list) else value


def _rows(path: Path) -> Iterator[Any]:
    if (kind := TABLES[suffix_of(path)]) == "json":
        first = list(itertools.islice(values := _json_values(path), 2))
        is_list = len(first) == 1 and isinstance(first[0], list)
        yield from first[0] if is_list else itertools.chain(first, values)
        return
    with _opened(path) as file:
        if not (start := file.read(_SAMPLE_BYTES)):
            return
    tables, name = require("datasets").IterableDataset, glob.escape(str(path.absolute()))
    if kind == "csv":
        sample = codecs.decode(start, encoding := encoding_of(start), "ignore")
        dialect = _dialect(path, sample, len(start) < _SAMPLE_BYTES)
        options = {"encoding": encoding, "na_filter": False, "chunksize": _BLOCK_ROWS}
        yield from tables.from_csv(name, **dialect, **options)
    else:
        for row in tables.from_file(str(path)) if kind == "arrow" else tables.from_parquet(name):
            yield {key: _without_nulls(x) for key, x in row.items()}


def rows_in(path: Path) -> Iterator[Any]:
    return _quiet(_rows(path), path)


def rows_on_hub(name: str, subset: str | None, split: str | None, usual: str) -> Iterator[Any]:
    """`usual` is the split to take if none is named, and the data set has it."""

    def rows() -> Iterator[Any]:
        found = require("datasets").load_dataset(name, subset or None, split=split, streaming=True)
        if split is None:
            choices = ["test", "validation"] * (usual == "test") + ["train"]
            found = found[next((own for own in choices if own in found), next(iter(found)))]
        yield from found

    return _quiet(rows(), f"{name} is no file or folder, and as a data set on the hub it")


def _visible_files(folder: Path) -> Iterable[Path]:
    for home, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        own = (n for n in sorted(names) if not (n.startswith(".") or _BOOKKEEPING.fullmatch(n)))
        yield from filter(Path.is_file, (Path(home, name) for name in own))


def files_in(folder: Path) -> tuple[list[Path], list[Path]]:
    """Those that hold data, and the others. Beside tables, a README only describes them."""
    found = list(_visible_files(folder))
    has_tables = any(suffix_of(path) in TABLES for path in found)

    def is_data(path: Path) -> bool:
        if suffix_of(path) in TABLES:
            return True
        with _opened(path) as file:
            return not (_is_binary(file.peek()) or (has_tables and DOCUMENT.fullmatch(path.name)))

    if not (files := list(filter(is_data, found))):
        raise LowpValueError(f"{folder} holds no text and no table")
    return files, sorted(set(found) - set(files))
