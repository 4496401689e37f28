"""Sub-group built-ins for the emulator, as calls of the functions in host_sub_groups.ll.

They follow SPV_INTEL_subgroups and cl_intel_subgroup_matrix_multiply_accumulate. Sub-group n holds
the items from n times the required size up, and the last one may be partial.
"""

from __future__ import annotations

import itertools
import re
from pathlib import Path

from rig.llvm import TranslationError, lanes_of

#: The mangled name of any sub-group built-in, known to the rig or not.
SYMBOL = r"@_Z\d+(?:__spirv_(?:BuiltIn(?:Num)?Subgroup|Subgroup|GroupBroadcast)|intel_sub_group)\w*"
_DECLARATION = re.compile(rf"^declare (.+?) ({SYMBOL})\((.*)\).*$", re.MULTILINE)
_CALL = re.compile(rf"({SYMBOL})\((\)?)")
_SUB_GROUP_SCOPE = 3

#: The function in host_sub_groups.ll for each built-in variable.
_VARIABLES = {
    "BuiltInSubgroupId": "sub_group",
    "BuiltInSubgroupLocalInvocationId": "lane",
    "BuiltInSubgroupSize": "lane_count",
    "BuiltInSubgroupMaxSize": "sub_group_size",
    "BuiltInNumSubgroups": "sub_group_count",
}
#: The numbers of components that a block read may have, for each type of element.
_BLOCK_COUNTS = {"i32": (1, 2, 4, 8), "i16": (1, 2, 4, 8, 16)}
#: Whether each matrix built-in takes bfloat16.
_PRODUCTS = {
    "intel_sub_group_f16_f16_matrix_mad_k16": 0,
    "intel_sub_group_bf16_bf16_matrix_mad_k16": 1,
}
#: The width of the matrix units that take each type of A.
_WIDTHS = {"<8 x i32>": 8, "<8 x i16>": 16}
_SUMS = "<8 x float>"


def size_of(text: str) -> int:
    """The sub-group size that the module requires, or 0 if it has no sub-group built-in."""
    if not re.search(SYMBOL, text):
        return 0
    node = re.search(r"!intel_reqd_sub_group_size (!\d+)", text)
    size = node and re.search(rf"^{node[1]} = !{{i32 (\d+)}}", text, re.MULTILINE)
    if not size:
        raise TranslationError("a module with sub-group built-ins must require a sub-group size")
    return int(size[1])


def _block_read(kind: str, size: int) -> str:
    """Component k of a lane is element k * size + lane. The emulator checks the whole block."""
    count, element = lanes_of(kind)
    block_bytes = count * size * int(element[1:]) // 8
    lines = [
        f"call void @rig.block_read(i32 %site, ptr addrspace(1) %p0, i64 {block_bytes})",
        "%lane = call i32 @rig.lane()",
        f"%own = getelementptr {element}, ptr addrspace(1) %p0, i32 %lane",
    ]
    vector, filled = f"<{count} x {element}>", "undef"
    for k in range(count):
        lines += [
            f"%from{k} = getelementptr {element}, ptr addrspace(1) %own, i32 {k * size}",
            f"%value{k} = load {element}, ptr addrspace(1) %from{k}",
            f"%filled{k} = insertelement {vector} {filled}, {element} %value{k}, i32 {k}",
        ]
        filled = f"%filled{k}"
    return "\n  ".join([*lines, f"%result = bitcast {vector} {filled} to {kind}"])


def _shuffle(kind: str, value: str, lane: str, is_broadcast: int) -> str:
    return f"""%own = bitcast {kind} {value} to i32
  %word = call i32 @rig.shuffle(i32 %site, i32 %own, i32 {lane}, i32 {is_broadcast})
  %result = bitcast i32 %word to {kind}"""


def _product(kind_a: str, is_bfloat16: int) -> str:
    return f"""%a = call ptr @rig.operands()
  store {kind_a} %p0, ptr %a
  %result = call {_SUMS} @rig.multiply(
      i32 %site, i32 {_WIDTHS[kind_a]}, i32 {is_bfloat16}, <8 x i32> %p1, {_SUMS} %p2)"""


def _body(name: str, kind: str, kinds: list[str], size: int) -> str:
    """Code that leaves the result, of type `kind`, in %result. The parameters have `kinds`."""
    count, element = lanes_of(kind)
    is_word = kind in ("i32", "float")
    if name in _VARIABLES:
        return f"%result = call i32 @rig.{_VARIABLES[name]}()"
    is_block = count in _BLOCK_COUNTS.get(element, ()) and kinds == ["ptr addrspace(1)"]
    if name.startswith("SubgroupBlockReadINTEL") and is_block:
        return _block_read(kind, size)
    if name == "SubgroupShuffleINTEL" and is_word:
        return _shuffle(kind, "%p0", "%p1", is_broadcast=0)
    if name == "GroupBroadcast" and is_word and kinds[2] == "i32":
        return _shuffle(kind, "%p1", "%p2", is_broadcast=1)
    if name in _PRODUCTS and kind == _SUMS and kinds in ([a, "<8 x i32>", _SUMS] for a in _WIDTHS):
        return _product(kinds[0], _PRODUCTS[name])
    signature = f"{kind} {name}({', '.join(kinds)})"
    raise TranslationError(f"the built-in {signature} is unknown; see tools/rig/sub_groups.py")


def defined(text: str) -> str:
    """The module with a definition for each of its sub-group built-ins. Each gains a first
    parameter, which numbers the call site."""
    size, sites = size_of(text), itertools.count(1)
    if not size:
        return text
    if set(re.findall(r"__spirv_GroupBroadcast\w*\(i32 ([^,]+),", text)) - {str(_SUB_GROUP_SCOPE)}:
        raise TranslationError("the rig has broadcasts only within a sub-group")

    def definition(kind: str, symbol: str, listed: str) -> str:
        length, mangled = re.findall(r"@_Z(\d+)(\w+)", symbol)[0]
        kinds = listed.split(", ") if listed else []
        body = _body(mangled[: int(length)].removeprefix("__spirv_"), kind, kinds, size)
        parameters = "".join(f", {each} %p{k}" for k, each in enumerate(kinds))
        head = f"define internal {kind} {symbol}(i32 %site{parameters}) alwaysinline"
        return f"{head} {{\n  {body}\n  ret {kind} %result\n}}\n"

    def call(found: re.Match[str]) -> str:
        return f"{found[1]}(i32 {next(sites)}{found[2] or ', '}"

    return (
        _CALL.sub(call, _DECLARATION.sub("", text))
        + "".join(itertools.starmap(definition, _DECLARATION.findall(text)))
        + Path(__file__).with_name("host_sub_groups.ll").read_text()
        + f"define internal i32 @rig.sub_group_size() alwaysinline {{\n  ret i32 {size}\n}}\n"
    )
