"""lp.Kernel: a user's own kernel, launched as ours are."""

from __future__ import annotations

import ctypes
import itertools
import os
import weakref
from pathlib import Path
from typing import Any

import numpy as np

from lowp_sycl._torch import uncompiled
from lowp_sycl.array.call import Call
from lowp_sycl.array.kinds import NUMPY, adapter_of
from lowp_sycl.array.storage import OnHost, Storage
from lowp_sycl.dtypes.formats import UINT8
from lowp_sycl.errors import LowpTypeError, LowpValueError
from lowp_sycl.ops import rules
from lowp_sycl.ops.operand import ceil_div, download, upload
from lowp_sycl.ops.plan import Number, Plan
from lowp_sycl.runtime import modules
from lowp_sycl.runtime.context import Context, Shared
from lowp_sycl.runtime.devices import DeviceLike
from lowp_sycl.runtime.spirv import Parameter, Scalar, contents

#: A kernel gets only a scalar's bits. By size in bytes.
_INTEGERS = {1: ctypes.c_uint8, 2: ctypes.c_int16, 4: ctypes.c_int32, 8: ctypes.c_int64}
#: SYCL's compiler takes an item's index to fit an int.
_MAX_ITEMS = (1 << 31) - 1


def _bits(x: Any, name: str, wanted: Scalar) -> int:
    if not (
        isinstance(x, np.generic) and x.nbytes == wanted.nbytes and _is_kind(x.dtype.name, wanted)
    ):
        kind = {True: "a float", False: "an integer", None: "a number"}[wanted.is_float]
        example = f"np.{'float' if wanted.is_float else 'int'}{8 * wanted.nbytes}"
        example = "np.bool_" if isinstance(x, bool) else example
        raise LowpTypeError(
            f"{name} is of type {type(x).__name__}, but the kernel takes {kind} of "
            f"{8 * wanted.nbytes} bits there; pass a NumPy scalar"
            + f", such as {example}(1)"
            * (wanted.is_float is not None)
        )
    return int.from_bytes(x.tobytes(), "little")


def _is_kind(dtype_name: str, wanted: Scalar) -> bool:
    if wanted.is_float:
        return dtype_name == f"float{8 * wanted.nbytes}"
    return wanted.is_float is None or dtype_name.startswith(("int", "uint", "bool"))


def _check_array(x: Storage, name: str, parameter: Parameter) -> None:
    if not (x.array.flags.c_contiguous if isinstance(x, OnHost) else x.operand.is_dense):
        raise LowpValueError(f"{name} is strided, but a kernel gets only a pointer; pass a copy")
    if parameter.is_written and not x.writable:
        raise LowpValueError(f"{name} is read-only, but the kernel may write to it; pass a copy")
    # A module keeps the type of a pointer's accesses, and not the declared one. So it may show
    # integers for floats.
    used = parameter.scalar
    if not used or x.dtype is UINT8:
        return
    if x.dtype.itemsize != used.nbytes or (used.is_float and not _is_kind(x.dtype.name, used)):
        raise LowpTypeError(
            f"{name} has dtype {x.dtype}, but the kernel accesses it as "
            f"{'floats' if used.is_float else 'words'} of {8 * used.nbytes} bits; convert it "
            "with lp.cast, or pass a uint8 view if the kernel is to reinterpret its bytes"
        )


class Kernel:
    """The kernel `name` of a SPIR-V module, which is given as bytes or as a path.

        axpy = lp.Kernel("axpy.spv", "axpy")
        axpy(y, x, np.float32(2), np.uint32(y.size), items=y.size, group=64)

    A launch is in order with our calls and dpnp's, and can be recorded. The module is built for
    each device at its first launch there, with exact division and square root.
    """

    def __init__(self, spirv: bytes | str | os.PathLike[str], name: str) -> None:
        if isinstance(spirv, str | os.PathLike):
            spirv = Path(spirv).read_bytes()
        if not isinstance(spirv, bytes | bytearray | memoryview):
            raise LowpTypeError(f"spirv must be bytes or a path, not {type(spirv).__name__}")
        kernels, uses_half = contents(spirv := bytes(spirv))
        entry_point = next((n for n in (f"{modules.PREFIX}{name}", name) if n in kernels), None)
        if entry_point is None:
            listed = ", ".join(repr(n.removeprefix(modules.PREFIX)) for n in kernels) or "none"
            raise LowpValueError(f"name: the module has no kernel {name!r}; it has {listed}")
        if None in (parameters := kernels[entry_point]):
            raise LowpTypeError(
                f"parameter {parameters.index(None)} of {name} is neither a pointer to global "
                "memory nor a number; pass a struct's members one by one, and declare local "
                "memory in the kernel"
            )
        self.name, self._spirv = name, spirv
        self._parameters = list(filter(None, parameters))
        self._module = modules.UserModule(name, spirv, entry_point, len(parameters), uses_half)
        self._built: weakref.WeakKeyDictionary[Shared, modules.Kernel] = weakref.WeakKeyDictionary()

    def __reduce__(self) -> tuple[Any, ...]:
        return Kernel, (self._spirv, self.name)

    @uncompiled
    def __call__(self, *arguments: Any, items: int, group: int, device: DeviceLike = None) -> None:
        """Launch a one-dimensional range of `items`, rounded up to whole work-groups of `group`.

        A pointer takes a dense array of any kind, and a number takes a NumPy scalar of its type.
        A host array is copied to the device, and back if the kernel may write to it.
        """
        if len(arguments) != len(self._parameters):
            raise LowpTypeError(
                f"{self.name} takes {len(self._parameters)} arguments, not {len(arguments)}. If "
                "its source has more, compile it with -fno-sycl-dead-args-optimization"
            )
        items = rules.integer(items, "items", optional=False)
        group = rules.integer(group, "group", optional=False)
        if group < 1 or not 0 <= items <= _MAX_ITEMS // group * group:
            raise LowpValueError(
                f"group must be positive and items from 0 to 2**31 - group, not {group} and {items}"
            )
        arrays: dict[str, Any] = {}
        parameters: dict[str, Parameter] = {}
        numbers: list[int] = []
        # For each parameter: the name of its array, or the place of its number.
        sources: list[str | Number] = []
        for k, (x, parameter) in enumerate(zip(arguments, self._parameters, strict=True)):
            name = f"argument {k}"
            if parameter.scalar and not parameter.is_pointer:
                sources.append(Number(len(numbers)))
                numbers.append(_bits(x, name, parameter.scalar))
            elif adapter_of(x) is NUMPY and not isinstance(x, np.ndarray):
                raise LowpTypeError(
                    f"{name} is of type {type(x).__name__}, but the kernel takes an array there"
                )
            else:
                arrays[name], parameters[name] = x, parameter
                sources.append(name)
        call = Call(device, arrays)
        written = [name for name in arrays if parameters[name].is_written]
        storages = {
            name: adapter_of(x).write(x, name) if name in written else call.storage(name)
            for name, x in arrays.items()
        }
        for name, storage in storages.items():
            _check_array(storage, name, parameters[name])
        on_host = {name: x.array for name, x in storages.items() if isinstance(x, OnHost)}
        _upload(call, on_host, written)
        for name in written:
            adapter_of(arrays[name]).note_write(arrays[name])
        call.run(self._plan, tuple(sources), ceil_div(items, group) * group, group, numbers=numbers)
        for name in on_host.keys() & written:
            download(call.context, call.operands[name], on_host[name])

    def _built_for(self, context: Context) -> modules.Kernel:
        if context.shared not in self._built:
            context.check_half(self._module)
            self._built[context.shared] = modules.build_own(self._module, context.queue)
        return self._built[context.shared]

    def _plan(self, plan: Plan, sources: tuple[str | Number, ...], items: int, group: int) -> None:
        kernel = self._built_for(plan.context)
        if group > kernel.max_group:
            raise LowpValueError(
                f"group is {group}, but {plan.context.caps.name} runs {self.name} in work-groups "
                f"of at most {kernel.max_group}"
            )
        arguments: list[Any] = []
        for source, (_, scalar, is_written) in zip(sources, self._parameters, strict=True):
            if isinstance(source, str):
                arguments.append(source)
                plan.written.update([source] * is_written)
            elif scalar:
                arguments.append((_INTEGERS[scalar.nbytes], source))
        if items:
            plan.launch_with_pointers(kernel, items, group, arguments)


def _upload(call: Call, on_host: dict[str, Any], written: list[str]) -> None:
    """A user's kernel gets only USM pointers. An array that is given twice is copied once."""
    for a, b in itertools.combinations(on_host, 2):
        x, y = on_host[a], on_host[b]
        if (x.ctypes.data, x.nbytes) == (y.ctypes.data, y.nbytes):
            if a not in call.operands:
                call.replace(a, upload(call.context, x))
            call.replace(b, call.operands[a])
        elif np.may_share_memory(x, y) and (a in written or b in written):
            raise LowpValueError(f"{a} overlaps {b} in host memory; pass views of a device array")
    for name in on_host.keys() - call.operands.keys():
        call.replace(name, upload(call.context, on_host[name]))
