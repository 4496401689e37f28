"""The texts and chats in the rows of a table, in the forms that data sets have them."""

from __future__ import annotations

import ast
import contextlib
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from lowp_sycl._text import counted, listed
from lowp_sycl.errors import LowpTypeError, LowpValueError

Chat = list[dict[str, Any]]
Row = Mapping[str, Any]
#: ShareGPT's names for the speakers.
_ROLES = {"human": "user", "gpt": "assistant"}
#: How many rows show which column holds the text.
_SAMPLE_ROWS = 32


class Document(NamedTuple):
    #: A text's consecutive parts, or a chat with the tools that it may call.
    parts: Iterable[str] = ()
    chat: Chat | None = None
    tools: Any = None


def _is_list(value: Any) -> bool:
    """Or an array, as pandas has in its cells."""
    return hasattr(value, "__len__") and not isinstance(value, str | bytes | Mapping)


def _is_empty(value: Any) -> bool:
    return not len(value) if hasattr(value, "__len__") else value is None or value != value


def _parsed(value: Any) -> Any:
    """A cell may hold its list or dict as JSON, or as pandas writes it to a CSV."""
    if isinstance(value, str) and re.match(r"""\s*(\[\s*)?\{\s*["'}]""", value):
        for parse in json.loads, ast.literal_eval:
            with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError):
                return parse(value)
    return value


def _message(given: Row) -> dict[str, Any]:
    # A table gives each message all the keys that any has.
    own = {key: x for key, x in given.items() if x is not None}
    role, content = own.get("role", own.get("from")), own.get("content", own.get("value", ""))
    if _is_list(content):
        content = "".join(p.get("text") or "" if isinstance(p, Mapping) else p for p in content)
    # OpenAI has a call's arguments as JSON, and templates take a dict.
    calls = [dict(_parsed(call)) for call in own.pop("tool_calls", ())]
    for call in calls:
        if function := call.get("function"):
            call["function"] = {**function, "arguments": _parsed(function.get("arguments"))}
    own |= {"tool_calls": calls} if calls else {}
    return own | {"role": _ROLES.get(str(role), role), "content": content}


def _is_message(value: Any) -> bool:
    forms = {"role", "content"}, {"role", "tool_calls"}, {"from", "value"}
    return isinstance(value, Mapping) and any(value.keys() >= keys for keys in forms)


def _as_chat(value: Any) -> Chat | None:
    # Where the messages of a data set differ in their keys, `datasets` gives each as JSON.
    items = [*map(_parsed, value)] if _is_list(value := _parsed(value)) else []
    has_speakers = all(isinstance(x, Mapping) and x.keys() & {"role", "from"} for x in items)
    return [*map(_message, items)] if has_speakers and any(map(_is_message, items)) else None


def _document(cells: list[Any], row: Row, where: object) -> Document:
    """Several cells are one text, or one chat. The `row` may have a chat's other parts."""
    chats = [chat for chat in map(_as_chat, cells) if chat]
    if len(chats) == len(cells):
        chat, system = [message for chat in chats for message in chat], row.get("system")
        if isinstance(system, str) and system and chat[0]["role"] != "system":
            chat.insert(0, {"role": "system", "content": system})
        tools = _parsed(row.get("tools"))
        return Document(
            chat=chat, tools=[*map(_parsed, tools)] or None if _is_list(tools) else None
        )
    is_lines = [_is_list(x) and all(isinstance(line, str) for line in x) for x in cells]
    texts = ["\n".join(x) if own else x for x, own in zip(cells, is_lines, strict=True)]
    if wrong := [x for x in texts if not isinstance(x, str | int | float)]:
        raise LowpTypeError(
            f"{where}: a {type(wrong[0]).__name__} is neither a text nor a chat, such as "
            '[{"role": "user", "content": "Hello"}]; token ids are not taken'
        )
    return Document(["\n\n".join(map(str, texts))])


def _unnested(only: Any) -> list[Any]:
    """The rows of a JSON file that is one object: with a list of them, or with pandas' columns."""
    if isinstance(only, Mapping) and only:
        lists = [x for x in only.values() if _is_list(x) and len(x) and not _as_chat(x)]
        if len(lists) == 1 and isinstance(lists[0][0], Mapping) and "tools" not in only:
            return list(lists[0])
        if all(isinstance(x, Mapping) for x in only.values()):
            return [
                {k: x.get(index) for k, x in only.items()} for index in next(iter(only.values()))
            ]
    return [only]


def _chosen_column(rows: list[Row], names: list[str], where: object, notices: list[str]) -> str:
    def having(is_wanted: Any) -> list[str]:
        return [name for name in names if any(is_wanted(row.get(name)) for row in rows)]

    chats = having(_as_chat)
    if len(usual := [n for n in chats or names if str(n).lower() in ("messages", "text")]) == 1:
        return usual[0]
    # An id or a label is one word.
    texts = having(lambda x: isinstance(x, str) and re.search(r"\S\s+\S|[^\0-\x7f]", x))
    if len(found := chats or (names if len(names) == 1 else texts)) != 1:
        raise LowpValueError(
            f"{where}: it is not clear which column holds the text; give --column with one or "
            f"more of {listed(map(repr, names), 40)}"
        )
    notices += [f"{where}: the column {found[0]!r} is taken for the text"] * (not chats)
    return found[0]


def documents_in(
    rows: Iterator[Any], columns: list[str], where: object, notices: list[str]
) -> Iterator[Document]:
    """A row may also be a text or a chat itself. `where` names the table."""
    first = list(itertools.islice(rows, _SAMPLE_ROWS))
    first = _unnested(first[0]) if len(first) == 1 else first
    if first and not columns and all(map(_is_message, first)):
        # These are the messages of one chat.
        first = [[*first, *rows]]
    if named := [row for row in first[:_SAMPLE_ROWS] if isinstance(row, Mapping)]:
        names = list(dict.fromkeys(name for row in named for name in row))
        columns = columns or [_chosen_column(named, names, where, notices)]
        if missing := [name for name in columns if name not in names]:
            known = listed(map(repr, names), 40)
            raise LowpValueError(f"{where} has no column {missing[0]!r}, but {known}")
    lacking, place = 0, len(notices)
    for row in itertools.chain(first, rows):
        is_named = isinstance(row, Mapping)
        given = [*map(row.get, columns)] if is_named else [row]
        if not (cells := [x for x in given if not _is_empty(x)]):
            if is_named and all(x is None for x in given):
                # The reading may end at any row, so the notice is kept up to date.
                text = f"{where}: {counted(lacking + 1, 'row')} without {columns[0]!r} went unused"
                place = place if lacking else len(notices)
                notices[place : place + bool(lacking)], lacking = [text], lacking + 1
        elif not is_named and isinstance(row, int | float):
            raise LowpTypeError(f"{where}: a number is no text; token ids are not taken")
        else:
            yield _document(cells, row if is_named else {}, where)
