"""Reads a GGUF's keys by type, and finds those that nothing has read."""

from __future__ import annotations

import math
from typing import Any

from lowp_sycl.errors import LowpValueError
from lowp_sycl.models.gguf.file import GgufModel

REQUIRED: Any = object()


def quoted(value: Any) -> str:
    """A file's text or value for a message: short, and with its control characters escaped."""
    text = repr(value)
    return text if len(text) <= 80 else f"{text[:77]}..."


def _is(value: Any, kind: type) -> bool:
    if kind is float:
        return type(value) in (int, float) and math.isfinite(value)
    return type(value) is kind or (kind is bool and value in (0, 1))


class Keys:
    """The keys whose names start with `prefix`."""

    def __init__(self, file: GgufModel, prefix: str) -> None:
        self.file, self.prefix = file, prefix
        self.unread = {key for key in file.header.fields if key.startswith(prefix)}

    def error(self, cause: str) -> LowpValueError:
        return LowpValueError(f"{self.file.path}: {cause}")

    def refusal(self, key: str, why: str = "which cannot be run as stored") -> LowpValueError:
        value = self.file.header.value(self.prefix + key)
        return self.error(f"{quoted(self.prefix + key)} is {quoted(value)}, {why}")

    def _value(self, key: str, default: Any) -> Any:
        self.unread.discard(self.prefix + key)
        if (value := self.file.header.value(self.prefix + key, default)) is REQUIRED:
            raise self.error(f"the key {self.prefix}{key} is missing; convert the model again")
        return value

    def each(self, key: str, kind: type, default: Any = REQUIRED) -> Any:
        """A list of `kind`. One value is a list of one."""
        if (value := self._value(key, default)) is default:
            return value
        values = value if isinstance(value, list) else [value]
        if not all(_is(x, kind) for x in values):
            raise self.refusal(key, f"but its type must be {kind.__name__}")
        return values

    def get(self, key: str, kind: type, default: Any = REQUIRED) -> Any:
        """One value, which the file may repeat for each layer."""
        if (values := self.each(key, kind, default)) is default:
            return default
        if len(set(values)) != 1:
            raise self.refusal(key, "but it must be the same in every layer")
        return kind(values[0])

    def positive(self, key: str, default: Any = REQUIRED, kind: type = int) -> Any:
        if (value := self.get(key, kind, default)) is not default and value <= 0:
            raise self.refusal(key, "but it must be positive")
        return value

    def expect(self, key: str, *allowed: Any) -> None:
        """The key may be absent, or have one of these values."""
        if self._value(key, allowed[0]) not in allowed:
            raise self.refusal(key)

    def ignore(self, *keys: str) -> None:
        self.unread -= {self.prefix + key for key in keys}

    def check_all_read(self) -> None:
        if self.unread:
            raise self.refusal(min(self.unread).removeprefix(self.prefix))
