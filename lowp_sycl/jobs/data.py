"""The user's data, as documents: from files, folders, the hub, or Python's own objects."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from lowp_sycl._text import listed
from lowp_sycl.errors import LowpTypeError, LowpValueError
from lowp_sycl.jobs import data_files
from lowp_sycl.jobs.documents import Document, documents_in
from lowp_sycl.jobs.options import Data, data_path

_ON_HUB = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::([^:/]*)(?::([^:/]+))?)?")
_MOST_WORDS_OF_A_NAME = 12


class Corpus:
    def __init__(self, data: Data, columns: list[str], usual_split: str) -> None:
        """`usual_split` is the one to take from a data set on the hub, if it has it."""
        self._columns, self._split = columns, usual_split
        if hasattr(data, "to_dict") and hasattr(data, "itertuples"):
            data = data.to_dict("records")
        if isinstance(data, bytes | Mapping) or not isinstance(data, Iterable | os.PathLike):
            raise LowpTypeError(
                f"the data must be a path, or a list of Paths, strings or chats, not a "
                f"{type(data).__name__}; of a data set with splits, give one split"
            )
        items = iter([data_path(data)] if isinstance(data, str | os.PathLike) else data)
        first = list(itertools.islice(items, 3))
        if first and all(isinstance(x, str) and os.path.isfile(x) for x in first):
            raise LowpValueError(
                f"{first[0]} is a file, but the strings in a list are taken as texts; give Paths"
            )
        items = itertools.chain(first, items)
        paths = list(items) if first and isinstance(first[0], os.PathLike) else []
        if not all(isinstance(path, os.PathLike) for path in paths):
            raise LowpTypeError("the data hold both Paths and other things; give one kind")
        self.name = " ".join(map(os.fspath, paths))
        #: Those on this machine.
        self.files: list[Path] = []
        self.notices: list[str] = []
        #: The documents of each path or name. They can be read once.
        self.sources = [*map(self._source, map(Path, paths))] or [self._table(items, "the data")]

    def _source(self, path: Path) -> Iterator[Document]:
        if not os.path.exists(path):
            if len(str(path).split()) > _MOST_WORDS_OF_A_NAME:
                raise LowpValueError("one string is the name of a file; give texts in a list")
            is_file = data_files.suffix_of(path) in (*data_files.TABLES, ".txt", ".md")
            if (
                is_file
                or os.path.exists(path.parent)
                or not (named := _ON_HUB.fullmatch(str(path)))
            ):
                raise LowpValueError(f"{path}: there is no such file or folder")
            return self._table(
                data_files.rows_on_hub(named[1], named[2], named[3], self._split), path
            )
        files, others = data_files.files_in(path) if path.is_dir() else ([path], [])
        self.notices += [f"not read as data: {listed(map(str, others))}"] * bool(others)
        self.files += files
        return itertools.chain.from_iterable(map(self._file, files))

    def _file(self, path: Path) -> Iterator[Document]:
        if data_files.suffix_of(path) in data_files.TABLES:
            return self._table(data_files.rows_in(path), path)
        return iter([Document(data_files.text_in(path))])

    def _table(self, rows: Iterator[Any], where: object) -> Iterator[Document]:
        return documents_in(rows, self._columns, where, self.notices)
