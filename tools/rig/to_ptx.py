"""A module as PTX, for the CUDA backend."""

from __future__ import annotations

import re
from pathlib import Path

from rig import llvm, packed_products, sub_groups
from rig.llvm import Llvm, TranslationError

_TARGET = (
    'target datalayout = "e-i64:64-i128:128-v16:16-v32:32-n16:32:64"\n'
    'target triple = "nvptx64-nvidia-cuda"\n'
)
#: CUDA's driver compiles this for an A100 or any later card.
_PROCESSOR = "-mcpu=sm_80", "-mattr=+ptx80"
_WORDS = r"<(?:2|4|8) x (?:i32|float)>"
_WORD_ALIGNED = r"ptr addrspace\(1\) %[\w.]+(?=, align 4$)"


def _in_nvptx_address_spaces(text: str) -> str:
    """SPIR-V's generic pointers (4) are NVPTX's default. Constants (2) go to global memory (1)."""
    text = text.replace(" addrspace(4)", "").replace("addrspace(2)", "addrspace(1)")
    text = re.sub(
        r"@llvm\.[\w.]+", lambda m: m[0].replace(".p4", ".p0").replace(".p2", ".p1"), text
    )
    text = re.sub(r"addrspacecast (ptr %\w+ to ptr)$", r"bitcast \1", text, flags=re.MULTILINE)
    # Two intrinsics may now have one name. LLVM declares them by itself.
    return re.sub(r"^declare .* @llvm\..*\n", "", text, flags=re.MULTILINE)


def _dp4a(widen_a: str, widen_b: str) -> str:
    kinds = ".".join("s32" if widening == "sext" else "u32" for widening in (widen_a, widen_b))
    return f"""
  %word_a = bitcast <4 x i8> %a to i32
  %word_b = bitcast <4 x i8> %b to i32
  %result = call i32 asm "dp4a.{kinds} $0, $1, $2, $3;", "=r,r,r,r"
      (i32 %word_a, i32 %word_b, i32 %sum) nounwind memory(none)
"""


def _wide_access(action: str, kind: str) -> tuple[str, str]:
    """The name and the definition of a function that loads or stores a vector of words."""
    name, pointer = f"@rig.wide_{action}.{llvm.in_names(kind)}", "ptr addrspace(1) %p"
    alignment = min(4 * llvm.lanes_of(kind)[0], 16)
    # It keeps LLVM from merging the two branches again.
    fence = '  call void asm sideeffect "", ""()\n'

    def branch(aligned_to: int, around: str) -> str:
        if action == "store":
            return f"{around}  store {kind} %v, {pointer}, align {aligned_to}\n{around}  ret void"
        load = f"  %v{aligned_to} = load {kind}, {pointer}, align {aligned_to}\n"
        return f"{around}{load}{around}  ret {kind} %v{aligned_to}"

    head = (
        f"void {name}({pointer}, {kind} %v)" if action == "store" else f"{kind} {name}({pointer})"
    )
    definition = f"""
define internal {head} alwaysinline {{
  %address = ptrtoint {pointer} to i32
  %low_bits = and i32 %address, {alignment - 1}
  %is_aligned = icmp eq i32 %low_bits, 0
  br i1 %is_aligned, label %whole, label %by_words
whole:
{branch(alignment, "")}
by_words:
{branch(4, fence)}
}}
"""
    return name, definition


def _with_wide_accesses(text: str) -> str:
    """Intel's GPUs move several words in one message if they are aligned to 4 bytes. NVIDIA's need
    the vector's own alignment, so this tests for that at each such access to global memory."""
    functions: dict[str, str] = {}

    def call(found: re.Match[str]) -> str:
        action, kind, value, pointer = found.groups()
        name, functions[name] = _wide_access(action, kind)
        if action == "load":
            return f"call {kind} {name}({pointer})"
        return f"call void {name}({pointer}, {kind}{value})"

    access = rf"(load|store) ({_WORDS})( %[\w.]+)?, ({_WORD_ALIGNED}), align 4"
    return re.sub(access, call, text, flags=re.MULTILINE) + "".join(functions.values())


def translate(tools: Llvm, text: str, wide: bool = False) -> bytes:
    """`text` is from built_ins.defined."""
    if re.search(sub_groups.SYMBOL, text):
        raise TranslationError("only the emulator has sub-group built-ins")
    text = _in_nvptx_address_spaces(text).replace("spir_kernel", "ptx_kernel")
    # Local arrays get the alignment of the widest load, and names without dots, as PTX has none.
    text = re.sub(r"(addrspace\(3\) global .*), align \d+", r"\1, align 16", text)
    text = re.sub(r"(@__sycl_kernel_\w+)\.(\d+)", r"\1_\2", text)
    text = packed_products.as_calls(text, _dp4a)
    if wide:
        text = _with_wide_accesses(text)
    whole = _TARGET + Path(__file__).with_name("ptx.ll").read_text() + text
    bitcode = tools.run("opt", whole.encode(), "-O3", "-vectorize-slp=false", *_PROCESSOR)
    fusing = f"-nvptx-fma-level={2 if llvm.may_fuse(text) else 0}"
    return tools.run("llc", bitcode, "-O3", fusing, *_PROCESSOR)
