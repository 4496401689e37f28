"""Reads the kernels of a user's SPIR-V module, and their parameters."""

from __future__ import annotations

import struct
from collections import defaultdict
from typing import NamedTuple

from lowp_sycl.errors import LowpValueError

# Numbers from the SPIR-V specification.
_MAGIC, _HEADER_WORDS = b"\x03\x02\x23\x07", 5
_ENTRY_POINT, _TYPE_INT, _TYPE_FLOAT, _TYPE_STRUCT, _TYPE_POINTER = 15, 21, 22, 30, 32
_FUNCTION, _FUNCTION_PARAMETER, _FUNCTION_END, _DECORATE = 54, 55, 56, 71
_KERNEL_MODEL = 6
#: Storage classes: constant and global memory, and a struct that is passed by value.
_GLOBAL, _BY_VALUE = (0, 5), 7
#: The decoration FuncParamAttr, with NoWrite or NoReadWrite.
_NOT_WRITTEN = (38, 6), (38, 7)


class Scalar(NamedTuple):
    nbytes: int
    #: None for a class that wraps an integer, as our narrow floats do.
    is_float: bool | None


class Parameter(NamedTuple):
    is_pointer: bool
    #: A pointer's is the type in which the kernel accesses it, if that is a scalar.
    scalar: Scalar | None
    is_written: bool


class Contents(NamedTuple):
    #: By entry point. None stands for a parameter that is neither a global pointer nor a scalar.
    kernels: dict[str, list[Parameter | None]]
    uses_half: bool


def _instructions(spirv: bytes) -> list[tuple[int, tuple[int, ...]]]:
    if not spirv.startswith(_MAGIC):
        raise LowpValueError(
            "spirv is not a SPIR-V module; compile the source with "
            "icpx -fsycl -fsycl-device-only -fsycl-device-obj=spirv"
        )
    words = struct.unpack_from(f"<{len(spirv) // 4}I", spirv)
    found, position = [], _HEADER_WORDS
    while position < len(words) and (length := words[position] >> 16):
        found.append((words[position] & 0xFFFF, words[position + 1 : position + length]))
        position += length
    if 4 * position != len(spirv) or not found or found[-1][0] != _FUNCTION_END:
        raise LowpValueError("spirv is cut short, damaged or has no code; compile it again")
    return found


def contents(spirv: bytes) -> Contents:
    entry_points: dict[str, int] = {}
    scalars: dict[int, Scalar] = {}
    pointers: dict[int, tuple[int, ...]] = {}
    not_written, function = set(), 0
    parameters: dict[int, list[Parameter | None]] = defaultdict(list)
    for opcode, words in _instructions(spirv):
        if opcode == _ENTRY_POINT and words[0] == _KERNEL_MODEL:
            name = struct.pack(f"<{len(words) - 2}I", *words[2:]).partition(b"\0")[0]
            entry_points[name.decode(errors="replace")] = words[1]
        elif opcode == _DECORATE and words[1:] in _NOT_WRITTEN:
            not_written.add(words[0])
        elif opcode in (_TYPE_INT, _TYPE_FLOAT):
            scalars[words[0]] = Scalar(words[1] // 8, opcode == _TYPE_FLOAT)
        elif opcode == _TYPE_STRUCT and len(words) == 2 and (member := scalars.get(words[1])):
            scalars[words[0]] = Scalar(member.nbytes, member.is_float or None)
        elif opcode == _TYPE_POINTER:
            pointers[words[0]] = words[1:]
        elif opcode == _FUNCTION:
            function = words[1]
        elif opcode == _FUNCTION_PARAMETER:
            storage, target = pointers.get(words[0], (_BY_VALUE, words[0]))
            found = Parameter(storage in _GLOBAL, scalars.get(target), words[1] not in not_written)
            is_known = found.is_pointer or (storage == _BY_VALUE and found.scalar)
            parameters[function].append(found if is_known else None)
    kernels = {name: parameters[function] for name, function in entry_points.items()}
    return Contents(kernels, Scalar(2, True) in scalars.values())
