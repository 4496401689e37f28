"""The user's data, as documents: from files, folders, the hub, or Python's own objects."""

from __future__ import annotations

import codecs
import contextlib
import glob
import io
import itertools
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from lowp_sycl._extras import require
from lowp_sycl._files import encoding_of
from lowp_sycl._text import listed
from lowp_sycl.errors import LowpError, LowpTypeError, LowpValueError
from lowp_sycl.hf import skeleton
from lowp_sycl.hf.folder_files import DOCUMENT
from lowp_sycl.jobs.options import Data

Chat = list[dict[str, Any]]
#: By a file's suffix, how `datasets` reads it. Any other file is plain text.
_TABLES = {
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), "json"),
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    ".parquet": "parquet",
    ".pq": "parquet",
    ".arrow": "arrow",
}
_COMPRESSED = (".gz", ".bz2", ".xz", ".zst")
#: What `datasets` keeps beside a saved data set.
_BOOKKEEPING = re.compile(r"(dataset_(info|infos|dict)|state)\.json")
_ON_HUB = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::([^:/]*)(?::([^:/]+))?)?")
#: ShareGPT's names for the speakers.
_ROLES = {"human": "user", "gpt": "assistant"}
#: How many rows show which column holds the text.
_SAMPLE_ROWS = 32
_BLOCK_CHARACTERS = 1 << 16
_MOST_WORDS_OF_A_NAME = 12


class Document(NamedTuple):
    #: A text's consecutive parts, or a chat.
    parts: Iterable[str] = ()
    chat: Chat | None = None


def _suffix(path: Path) -> str:
    return (path.with_suffix("") if path.suffix.lower() in _COMPRESSED else path).suffix.lower()


def _opened(path: Path) -> Any:
    """For bytes, which are decompressed if its name asks for that."""
    file = open(path, "rb")  # noqa: SIM115
    if (suffix := path.suffix.lower()) not in _COMPRESSED:
        return file
    codec = require("fsspec.utils").infer_compression(f"file{suffix}")
    return io.BufferedReader(require("fsspec.compression").compr[codec](file, mode="rb"))


def _is_binary(start: bytes) -> bool:
    return b"\0" in start and encoding_of(start) != "utf-16"


def _blocks(path: Path) -> Iterator[str]:
    with _reading(path), _opened(path) as file:
        if _is_binary(start := file.peek()):
            raise LowpValueError(
                f"{path} is no text; a table's name must end in one of {', '.join(_TABLES)}"
            )
        text = io.TextIOWrapper(file, encoding_of(start))
        yield from iter(lambda: text.read(_BLOCK_CHARACTERS), "")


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


def _quiet(rows: Iterable[Any], name: object) -> Iterator[Any]:
    """`datasets` logs its errors as well as raising them."""
    remaining = iter(rows)
    while True:
        with _reading(name), skeleton.quietly():
            some = list(itertools.islice(remaining, _SAMPLE_ROWS))
        if not some:
            return
        yield from some


def _table(path: Path) -> Iterator[Any]:
    """Its rows. They are streamed, so no copy of them is left in a cache."""
    kind, tables = _TABLES[_suffix(path)], require("datasets").IterableDataset
    options: dict[str, Any] = {}
    with _opened(path) as file:
        start = file.peek()
    if not start:
        return
    if kind in ("json", "csv"):
        options["encoding"] = encoding_of(start)
    if kind == "csv":
        header = codecs.decode(start, options["encoding"], "ignore").partition("\n")[0]
        separator = max("\t," if _suffix(path) == ".tsv" else ",;\t", key=header.count)
        options |= {"sep": separator, "na_filter": False, "chunksize": 256}
    if kind == "arrow":
        yield from tables.from_file(str(path))
    else:
        yield from getattr(tables, f"from_{kind}")(glob.escape(str(path.absolute())), **options)


def _from_hub(name: str, subset: str | None, split: str | None, usual: str) -> Iterator[Any]:
    found = require("datasets").load_dataset(name, subset or None, split=split, streaming=True)
    if split is None:
        choices = ["test", "validation"] * (usual == "test") + ["train"]
        found = found[next((own for own in choices if own in found), next(iter(found)))]
    yield from found


def _as_chat(value: Any) -> Chat | None:
    """A list of messages, also in ShareGPT's form, or as JSON in a table's cell."""
    if isinstance(value, str) and re.match(r'\s*\[\s*\{\s*"', value):
        with contextlib.suppress(ValueError):
            value = json.loads(value)
    if isinstance(value, str | bytes | Mapping) or not hasattr(value, "__len__"):
        return None
    chat = []
    for message in value:
        if not isinstance(message, Mapping) or not ("role" in message or "from" in message):
            return None
        # A table gives each message all the keys that any has.
        own = {key: x for key, x in message.items() if x is not None}
        role, content = own.get("role", own.get("from")), own.get("content", own.get("value", ""))
        if isinstance(content, list):
            content = "".join(p.get("text") or "" if isinstance(p, Mapping) else p for p in content)
        chat.append(own | {"role": _ROLES.get(str(role), role), "content": content})
    return chat or None


def _chosen_column(rows: list[Mapping[str, Any]], where: object) -> str:
    names = list(dict.fromkeys(name for row in rows for name in row))
    chats = [name for name in names if any(_as_chat(row.get(name)) for row in rows)]
    texts = [name for name in names if any(isinstance(row.get(name), str) for row in rows)]
    usual = [name for name in chats or texts if str(name).lower() in ("messages", "text")]
    if len(found := usual or chats or texts) != 1:
        raise LowpValueError(
            f"{where}: it is not clear which column holds the text; give --column with one or "
            f"more of {listed(map(repr, names), 40)}"
        )
    return found[0]


def _document(cells: list[Any], where: object) -> Document:
    """Several cells are one text, or one chat."""
    cells = [x for x in cells if x is not None and not (isinstance(x, float) and x != x)]
    cells = [x for x in cells if not hasattr(x, "__len__") or len(x)]
    chats = [chat for chat in map(_as_chat, cells) if chat]
    if chats and len(chats) == len(cells):
        return Document(chat=[message for chat in chats for message in chat])
    if wrong := [x for x in cells if not isinstance(x, str | int | float)]:
        raise LowpTypeError(
            f"{where} holds a {type(wrong[0]).__name__} where a text or a chat should be; a chat "
            'is a list such as [{"role": "user", "content": "Hello"}]'
        )
    return Document(["\n\n".join(map(str, cells))])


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
        items = iter([Path(data)] if isinstance(data, str | os.PathLike) else data)
        first = list(itertools.islice(items, 1))
        items = itertools.chain(first, items)
        paths = list(items) if first and isinstance(first[0], os.PathLike) else []
        if not all(isinstance(path, os.PathLike) for path in paths):
            raise LowpTypeError("the data hold both Paths and other things; give one kind")
        self.name = " ".join(map(os.fspath, paths))
        #: Those on this machine.
        self.files: list[Path] = []
        self.notices: list[str] = []
        #: The documents of each path or name. They can be read once.
        self.sources = [self._source(Path(path)) for path in paths] or [
            self._rows(items, "the data")
        ]

    def _source(self, path: Path) -> Iterator[Document]:
        if not os.path.exists(path):
            if len(str(path).split()) > _MOST_WORDS_OF_A_NAME:
                raise LowpValueError("one string is the name of a file; give texts in a list")
            named = _ON_HUB.fullmatch(str(path))
            is_file = _suffix(path) in (*_TABLES, ".txt", ".md") or os.path.exists(path.parent)
            if not named or is_file:
                raise LowpValueError(f"{path}: there is no such file or folder")
            where = f"{path} is no file or folder, and as a data set on the hub it"
            return self._rows(
                _quiet(_from_hub(named[1], named[2], named[3], self._split), where), path
            )
        files = self._files_in(path) if path.is_dir() else [path]
        self.files += files
        return itertools.chain.from_iterable(map(self._file, files))

    def _files_in(self, folder: Path) -> list[Path]:
        found = []
        for home, folders, names in os.walk(folder):
            folders[:] = sorted(name for name in folders if not name.startswith("."))
            own = (n for n in sorted(names) if not (n.startswith(".") or _BOOKKEEPING.fullmatch(n)))
            found += [path for name in own if (path := Path(home, name)).is_file()]
        has_tables = any(_suffix(path) in _TABLES for path in found)
        files: list[Path] = []
        others: list[Path] = []
        for path in found:
            is_data = _suffix(path) in _TABLES
            if not is_data and not (has_tables and DOCUMENT.fullmatch(path.name)):
                with _reading(path), _opened(path) as file:
                    is_data = not _is_binary(start := file.peek()) and not start.startswith(b"%PDF")
            (files if is_data else others).append(path)
        if not files:
            raise LowpValueError(f"{folder} holds no text and no table")
        if others:
            self.notices.append(f"not read as data: {listed(map(str, others))}")
        return files

    def _file(self, path: Path) -> Iterator[Document]:
        if _suffix(path) in _TABLES:
            return self._rows(_quiet(_table(path), path), path)
        return iter([Document(_blocks(path))])

    def _rows(self, rows: Iterator[Any], where: object) -> Iterator[Document]:
        first, columns = list(itertools.islice(rows, _SAMPLE_ROWS)), self._columns
        if named := [row for row in first if isinstance(row, Mapping)]:
            if not columns and all(row.keys() >= {"role", "content"} for row in named):
                # These are the messages of one chat.
                yield _document([[*first, *rows]], where)
                return
            columns = columns or [_chosen_column(named, where)]
            known = dict.fromkeys(name for row in named for name in row)
            if missing := [name for name in columns if name not in known]:
                raise LowpValueError(
                    f"{where} has no column {missing[0]!r}, but {listed(map(repr, known), 40)}"
                )
        for row in itertools.chain(first, rows):
            if isinstance(row, int | float) and row == row:
                raise LowpTypeError(f"{where} hold numbers; give texts, and not token ids")
            yield _document([*map(row.get, columns)] if isinstance(row, Mapping) else [row], where)
