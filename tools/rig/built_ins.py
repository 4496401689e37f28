"""Definitions of SPIR-V's built-in functions, from a few that each target's .ll file supplies."""

from __future__ import annotations

import itertools
import re

from rig import sub_groups
from rig.llvm import TranslationError, in_names

#: The functions that are LLVM's intrinsics under another name.
_INTRINSICS = {
    **{f"ocl_{name}": name for name in ("fabs", "fma", "copysign", "sqrt", "exp2")},
    **{f"ocl_{name}": name for name in ("rint", "trunc", "floor", "ceil")},
    **{f"ocl_{sign}_{name}": sign + name for sign in "su" for name in ("min", "max")},
    **{"ocl_fmin": "minnum", "ocl_fmax": "maxnum", "BitCount": "ctpop"},
}
#: The same, where the intrinsic has a flag that leaves the result for one input undefined.
_WITH_POISON_FLAG = {"ocl_s_abs": "abs", "ocl_clz": "ctlz"}
_ATOMICS = {"AtomicUMin": "umin", "AtomicUMax": "umax", "AtomicIAdd": "add", "AtomicOr": "or"}

_PLACE = "".join(
    f"  %{name}.32 = call i32 @rig.{name}()\n  %{name} = zext i32 %{name}.32 to i64\n"
    for name in ("item", "group", "group_size", "group_count")
) + (
    "  %first = mul i64 %group, %group_size\n"
    "  %global_id = add i64 %first, %item\n"
    "  %global_size = mul i64 %group_count, %group_size\n"
)
#: Launches have one axis. These are the value on it, from _PLACE, and the value on the others.
_BY_AXIS = {
    "BuiltInLocalInvocationId": ("%item", 0),
    "BuiltInWorkgroupId": ("%group", 0),
    "BuiltInGlobalInvocationId": ("%global_id", 0),
    "BuiltInGlobalOffset": ("0", 0),
    "BuiltInWorkgroupSize": ("%group_size", 1),
    "BuiltInNumWorkgroups": ("%group_count", 1),
    "BuiltInGlobalSize": ("%global_size", 1),
}
#: A mangled name starts with the length of the plain one.
_DECLARATION = re.compile(r"^declare (.+?) (@_Z(\d+)(\w+))\((.*)\).*$", re.MULTILINE)
_BARRIER = r"@_Z22__spirv_ControlBarrieriii"
_WORK_GROUP_SCOPE = 2


def _body(name: str, kind: str, parameters: list[str]) -> str:
    """Code that leaves the result, of type `kind`, in %result."""
    listed = ", ".join(parameters)
    if name in _BY_AXIS:
        on_first, on_others = _BY_AXIS[name]
        return (
            f"{_PLACE}  %is_first = icmp eq {listed}, 0\n"
            f"  %result = select i1 %is_first, i64 {on_first}, i64 {on_others}"
        )
    if name in _INTRINSICS:
        return f"  %result = call {kind} @llvm.{_INTRINSICS[name]}.{in_names(kind)}({listed})"
    if name in _WITH_POISON_FLAG:
        function = f"llvm.{_WITH_POISON_FLAG[name]}.{in_names(kind)}"
        return f"  %result = call {kind} @{function}({listed}, i1 false)"
    if name == "ocl_rotate":
        return f"  %result = call {kind} @llvm.fshl.{in_names(kind)}({parameters[0]}, {listed})"
    if name == "AtomicLoad":
        return f"  %result = load volatile {kind}, {parameters[0]}, align 4"
    if name in _ATOMICS:
        pointer, _scope, _order, value = parameters
        return f"  %result = atomicrmw {_ATOMICS[name]} {pointer}, {value} monotonic, align 4"
    raise TranslationError(f"the built-in {name} is unknown; define it in tools/rig/built_ins.py")


def _definition(declaration: re.Match[str]) -> str:
    kind, symbol, length, mangled, kinds = declaration.groups()
    if re.fullmatch(sub_groups.SYMBOL, symbol):
        return declaration[0]
    parameters = [f"{each} %p{k}" for k, each in enumerate(kinds.split(", ")) if each]
    body = _body(mangled[: int(length)].removeprefix("__spirv_"), kind, parameters)
    head = f"define internal {kind} {symbol}({', '.join(parameters)}) alwaysinline"
    return f"{head} {{\n{body}\n  ret {kind} %result\n}}"


def _with_numbered_barriers(text: str) -> str:
    sites = itertools.count(1)

    def call(found: re.Match[str]) -> str:
        if found[1] != str(_WORK_GROUP_SCOPE):
            raise TranslationError("the rig has barriers only for a whole work-group")
        return f"call void @rig.barrier(i32 {next(sites)})"

    text = re.sub(rf"^declare void {_BARRIER}.*\n", "", text, flags=re.MULTILINE)
    return re.sub(rf"call void {_BARRIER}\(i32 ([^,]+),.*", call, text)


def defined(text: str) -> str:
    """The module with a definition for each of its built-ins, except those of sub-groups."""
    return _DECLARATION.sub(_definition, _with_numbered_barriers(text))
