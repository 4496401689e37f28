"""A module as a shared library for the emulator (backends/emulator.hpp)."""

from __future__ import annotations

import itertools
import re
import tempfile
from pathlib import Path

from rig import llvm, packed_products, sub_groups
from rig.llvm import TYPE, Llvm, TranslationError

_PAGE_BYTES = 4096
#: AVX2, with conversions of half and a fused multiply-add.
_PROCESSOR = "-mtriple=x86_64-linux-gnu", "-mcpu=x86-64-v3"

_POINTER = r"ptr(?: addrspace\(\d\))?"
_LOAD_OR_STORE = rf"(?:%\S+ = load|store)(?: volatile)? (?P<kind>{TYPE})[ ,].*?"
_ATOMIC = r"%\S+ = atomicrmw \w+"
#: An access at a computed address. The others are to a fixed place in a variable.
_ACCESS = re.compile(
    rf"^  (?:{_LOAD_OR_STORE}|{_ATOMIC}) (?P<pointer>{_POINTER} %[\w.]+),(?: i32 \S+ monotonic,)? "
    r"align (?P<alignment>\d+).*$",
    re.MULTILINE,
)
_BLOCK_ACCESS = re.compile(r"^  call void @llvm\.mem\w+\..*, i64 (\d+), i1 \w+\).*$", re.MULTILINE)
_LOCAL_ARRAY = re.compile(
    r"^(@\S+) = internal addrspace\(3\) global \[(\d+) x i8\] .*$", re.MULTILINE
)


def _bytes_of(kind: str) -> int:
    count, lane = llvm.lanes_of(kind)
    bits = 64 if lane.startswith("ptr") else {"half": 16, "float": 32}.get(lane) or int(lane[1:])
    return -(-count * bits // 8)


def _with_checks(text: str) -> str:
    numbers = itertools.count()

    def check(pointer: str, size: int, alignment: str, is_load: bool = False) -> str:
        address = f"%address.{next(numbers)}"
        # A kernel may load the whole aligned word in which an array ends, as that cannot fault.
        extent = size - (4 if is_load and min(int(alignment), size) >= 4 else 1)
        return (
            f"  {address} = ptrtoint {pointer} to i64\n"
            f"  call void @rig.check(i64 {address}, i64 {size}, i64 {alignment}, i64 {extent})\n"
        )

    def access(found: re.Match[str]) -> str:
        size = _bytes_of(found["kind"] or "i32")
        return check(found["pointer"], size, found["alignment"], " = load " in found[0]) + found[0]

    def block_access(found: re.Match[str]) -> str:
        sides = re.findall(rf"({_POINTER}) align (\d+) (%[\w.]+)", found[0])
        size = int(found[1])
        return "".join(check(f"{kind} {name}", size, to) for kind, to, name in sides) + found[0]

    return _BLOCK_ACCESS.sub(block_access, _ACCESS.sub(access, text))


def _packed_product(widen_a: str, widen_b: str) -> str:
    return f"""
  %wide_a = {widen_a} <4 x i8> %a to <4 x i32>
  %wide_b = {widen_b} <4 x i8> %b to <4 x i32>
  %products = mul <4 x i32> %wide_a, %wide_b
  %total = call i32 @llvm.vector.reduce.add.v4i32(<4 x i32> %products)
  %result = add i32 %sum, %total
"""


def _padded(array: re.Match[str]) -> str:
    """The emulator needs a page of nothing after each array, and no other array's end near it."""
    size = int(array[2]) + _PAGE_BYTES
    return f"{array[1]} = internal addrspace(3) global [{size} x i8] undef, align {_PAGE_BYTES}"


def _interface(text: str) -> str:
    """The variable through which the emulator runs the module, and what that points to."""
    kernel = re.search(r"^define spir_kernel void @(\w+)\((.*?)\) #", text, re.MULTILINE)
    assert kernel
    kinds = re.findall(rf"(?:^|, )({TYPE})", kernel[2])
    loads = "".join(
        f"  %place{k} = getelementptr i64, ptr %arguments, i32 {k}\n"
        f"  %value{k} = load {kind}, ptr %place{k}\n"
        for k, kind in enumerate(kinds)
    )
    values = ", ".join(f"{kind} %value{k}" for k, kind in enumerate(kinds))
    arrays = _LOCAL_ARRAY.findall(text)
    if len(arrays) != len(re.findall(r"^@.* addrspace\(3\) global", text, re.MULTILINE)):
        raise TranslationError("a variable in local memory is not an array of bytes")
    row = "{ ptr addrspace(3), i64 }"
    rows = ", ".join(f"{row} {{ ptr addrspace(3) {name}, i64 {size} }}" for name, size in arrays)
    name = kernel[1].removeprefix("__sycl_kernel_")
    barriers = text.count("call void @rig.barrier(")
    return f"""
define internal void @rig.run_item(ptr %arguments) {{
{loads}  call void @{kernel[1]}({values})
  ret void
}}
@rig.name = internal constant [{len(name) + 1} x i8] c"{name}\\00"
@rig.local_arrays = internal constant [{len(arrays)} x {row}] [{rows}]
@rig_module = protected global %rig.Module {{
  i32 0, i32 0, i32 0, i32 0, ptr null, ptr null, ptr null, [4 x ptr] zeroinitializer,
  ptr @rig.name, ptr @rig.run_item, i32 {barriers}, i32 {sub_groups.size_of(text)},
  i32 {len(arrays)}, ptr @rig.local_arrays
}}
"""


def translate(tools: Llvm, text: str) -> bytes:
    """`text` is from built_ins.defined. On x86, all address spaces are the same memory."""
    body = _LOCAL_ARRAY.sub(_padded, _with_checks(packed_products.as_calls(text, _packed_product)))
    body = sub_groups.defined(body).replace("define spir_kernel", "define internal")
    whole = Path(__file__).with_name("host.ll").read_text() + body + _interface(text)
    # No pass that trusts a declared alignment may run, or it would remove the check of it.
    bitcode = tools.run("opt", whole.encode(), "-passes=always-inline,function(dce)", *_PROCESSOR)
    flags = "-O1", "-relocation-model=pic", "-filetype=obj"
    fusing = f"-fp-contract={'fast' if llvm.may_fuse(text) else 'off'}"
    with tempfile.TemporaryDirectory() as scratch:
        code, library = Path(scratch, "module.o"), Path(scratch, "module.so")
        code.write_bytes(tools.run("llc", bitcode, *flags, fusing, *_PROCESSOR))
        # What it needs of the C library is in the process already.
        llvm.run(["ld", "-shared", code, "-o", library], b"")
        return library.read_bytes()
