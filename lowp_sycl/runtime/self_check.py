"""A small known-answer check, run once for each device and SYCL context before they are trusted.

The kernels are in self_check.cpp. NumPy gives the answers, which IEEE 754 fixes to the bit.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from concurrent.futures import Future
from ctypes import c_int64
from typing import Any, NamedTuple

import dpctl
import dpctl.memory
import numpy as np
import numpy.typing as npt

from lowp_sycl.errors import DeviceError, LowpError, LowpMemoryError
from lowp_sycl.runtime import modules, process, submission
from lowp_sycl.runtime.probe import Capabilities, probe
from lowp_sycl.runtime.settings import Settings
from lowp_sycl.runtime.waits import run_to_end

PASSED, FAILED, SKIPPED = "passed", "failed", "skipped"

#: Long, since a GPU may first have to finish other work.
PATIENCE_SECONDS = 30
NO_OFFSET = c_int64(0)
_ITEMS = 64
#: What the rows for the answers hold before the kernel runs.
_UNWRITTEN = 0xA5A5A5A5

Row = npt.NDArray[Any]
#: A kernel's rows of inputs, and its rows of answers by what they test.
Questions = tuple[list[Row], dict[str, Row]]


class Outcome(NamedTuple):
    """Each fault is the first wrong answer of one kernel, or the driver's error."""

    #: Of the arithmetic that every kernel needs.
    failure: str | None = None
    wrong_half: str | None = None
    wrong_packing: str | None = None
    #: lowp_sycl.products.trials finds these, as each module is first used.
    wrong_matrix_units: str | None = None
    was_run: bool = True

    @property
    def status(self) -> str:
        if self.failure or not self.was_run:
            return FAILED if self.failure else SKIPPED
        faults = {"wrong half": self.wrong_half, "wrong packed products": self.wrong_packing}
        faults["wrong matrix units"] = self.wrong_matrix_units
        return " and ".join(name for name, fault in faults.items() if fault) or PASSED

    @property
    def fault(self) -> str | None:
        faults = self.failure, self.wrong_half, self.wrong_packing, self.wrong_matrix_units
        return "; ".join(filter(None, faults)) or None

    def explained(self, caps: Capabilities) -> str:
        """For an outcome with a fault: what it means for the user, and what to do."""
        device, name = caps.filter_string, f"{caps.name} ({caps.filter_string})"
        if self.failure:
            return (
                f"{name} failed its self-check ({self.failure}). Try another driver; "
                f"`lowp-sycl test -b {device}` shows what works, and LOWP_SYCL_SELF_CHECK=0 uses "
                "the device all the same"
            )
        half = self.wrong_half and (
            f"{name} has wrong hardware half ({self.wrong_half}), so it counts as a device without "
            f"fp16; `lowp-sycl test -b {device} -o HALF` shows more"
        )
        packing = self.wrong_packing and (
            f"{name} has wrong packed products ({self.wrong_packing}), so it multiplies quantized "
            "weights in float32, which is slower; try a newer driver"
        )
        return ". ".join(filter(None, (half, packing)))


def _scattered(multiplier: int, bits: int) -> Row:
    """Numbers below 2**bits, all over that range."""
    return (np.arange(1, _ITEMS + 1, dtype=np.uint32) * np.uint32(multiplier)) >> (32 - bits)


def _basic_questions() -> Questions:
    # Floats from 0.5 to 8, and subnormals. Some of these quotients are missed by an approximate
    # division, and some of the sums by a fused multiply-add.
    i, j = (0x3F000000 + _scattered(m, 25) for m in (0x9E3779B1, 0x85EBCA6B))
    subnormals = _scattered(0xC2B2AE35, 19)
    a, b, tiny = (row.view(np.float32) for row in (i, j, subnormals))
    high = (i.astype(np.uint64) * j >> np.uint64(32)).astype(np.uint32)
    # In float64 and by counts of the smallest subnormal, since the host may flush them itself.
    tiny_product = np.rint(subnormals * b.astype(np.float64))
    answers = {
        "integer arithmetic": (i * j + (i >> (j & 31))) ^ high,
        "float32 arithmetic": a * b + a,
        "division": a / b,
        "a square root": np.sqrt(a),
        "arithmetic on subnormals": tiny_product.astype(np.uint32) + subnormals,
    }
    return [i, j, tiny], answers


def _half_questions() -> Questions:
    # Zeros, subnormals, the limits, infinity, and then finite codes of every size.
    edges = [0, 0x8000, 1, 0x8002, 0x03FF, 0x0400, 0x3C00, 0x3C01, 0x7BFF, 0xFC00]
    codes = np.concatenate([edges, _scattered(0x9E3779B1, 15) % 0x7C00])[:_ITEMS]
    halves = codes.astype(np.uint16).view(np.float16)
    # Ties, their neighbours, and the edges of underflow and overflow.
    ties = [2.0**-25, 3 * 2.0**-25, 1 + 2.0**-11, 1 + 3 * 2.0**-11, -65519, 65520]
    others = (0x33000000 + _scattered(0x85EBCA6B, 28)).view(np.float32)
    floats = np.concatenate([ties, [1 + 2.0**-11 + 2.0**-23], others])[:_ITEMS].astype(np.float32)
    a, b = ((0x3000 + _scattered(m, 12)).astype(np.uint16) for m in (0xC2B2AE35, 0x27D4EB2F))
    answers: dict[str, Row] = {
        "conversion to half": floats.astype(np.float16),
        "conversion from half": halves.astype(np.float32),
        "multiplication in half": a.view(np.float16) * b.view(np.float16),
    }
    return [floats, halves, a, b], answers


def _packed_questions() -> Questions:
    # Eight words of weights, and the 24 of a piece's digits. Each item's lie side by side, as they
    # do for a product, so that the kernel reads them with the same wide loads.
    weights, digits = (
        np.stack(
            [_scattered(0x9E3779B1 * (first + 2 * k + 1) % 2**32, 32) for k in range(count)], 1
        )
        for first, count in ((0, 8), (100, 24))
    )
    x = np.array([1 << 16, 1 << 8, 1]) @ digits.view(np.int8).reshape(_ITEMS, 3, 32)
    codes = weights.view(np.uint8)

    def products(integers: Row) -> Row:
        """Modulo 2**32, in which the kernel's sums are exact."""
        return np.asarray((integers * x).sum(axis=1), np.int64).astype(np.uint32)

    answers = {
        "a packed product of signed bytes": products(codes.view(np.int8)),
        "a packed product of nibbles": products(codes >> 4),
        "a packed product of gathered words": products(
            codes.reshape(-1, 8, 4)[:, ::-1].reshape(-1, 32).view(np.int8)
        ),
    }
    return [*weights.reshape(-1, _ITEMS), *digits.reshape(-1, _ITEMS)], answers


_QUESTIONS = {
    "self_check_gpu": _basic_questions,
    "self_check_half_gpu": _half_questions,
    "self_check_packed_gpu": _packed_questions,
}


def _words(row: Row) -> Row:
    return row.view(f"u{row.itemsize}").astype(np.uint32)


def _exchange(queue: dpctl.SyclQueue, kernel: modules.Kernel, table: Row) -> Row:
    """The table after the kernel has run on it."""
    try:
        memory = dpctl.memory.MemoryUSMDevice(table.nbytes, queue=queue)
    except dpctl.memory.USMAllocationError:
        # This may pass, so it is no verdict on the device.
        caps = probe(queue.sycl_device)
        raise LowpMemoryError(f"{caps.name} has no free memory; free some arrays") from None
    back = np.zeros_like(table)
    back_bytes = back.reshape(-1).view(np.uint8)
    submission.copy(queue, memory, table.reshape(-1).view(np.uint8), table.nbytes)
    submission.copy(queue, back_bytes, memory, table.nbytes)
    if not np.array_equal(back, table):
        raise DeviceError("memory that was copied to it came back changed")
    group = 1 << (min(kernel.max_group, _ITEMS).bit_length() - 1)
    run_to_end(queue, queue.submit_async, kernel.sycl, [memory, NO_OFFSET], [_ITEMS], [group])
    submission.copy(queue, back_bytes, memory, table.nbytes)
    return back


def _in_time(work: Callable[[], Row]) -> Row:
    """A wait in a driver cannot be cut short, so it is left to a thread that may never end. That
    thread also keeps the memory alive, whatever interrupts this one."""
    future: Future[Row] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    thread = threading.Thread(target=run, daemon=True)
    with submission.unrecorded():
        thread.start()
    thread.join(PATIENCE_SECONDS)
    if not future.done():
        raise DeviceError(f"it gave no answer in {PATIENCE_SECONDS} s")
    return future.result()


def _ask(queue: dpctl.SyclQueue, name: str) -> str | None:
    """The first wrong answer."""
    with np.errstate(all="ignore"):
        inputs, answers = _QUESTIONS[name]()
    table = np.full((len(inputs) + len(answers), _ITEMS), _UNWRITTEN, np.uint32)
    table[: len(inputs)] = [_words(row) for row in inputs]
    back = _in_time(functools.partial(_exchange, queue, modules.build(name, queue), table))
    for (what, answer), got in zip(answers.items(), back[len(inputs) :], strict=True):
        right = _words(answer)
        for k in np.flatnonzero(got != right)[:1]:
            return f"{what} gave 0x{got[k]:X} in place of 0x{right[k]:X}"
    return None


@functools.lru_cache(maxsize=len(_QUESTIONS) * modules.MAX_SYCL_CONTEXTS)
def _fault(sycl_context: dpctl.SyclContext, device: dpctl.SyclDevice, name: str) -> str | None:
    # On a queue of its own, it waits for nothing of the user's.
    queue = dpctl.SyclQueue(sycl_context, device)
    try:
        return _ask(queue, name)
    except (RuntimeError, dpctl.SyclKernelSubmitError, dpctl.SyclKernelInvalidRangeError) as error:
        return str(error) if isinstance(error, LowpError) else f"its driver failed: {error}"


def outcome(queue: dpctl.SyclQueue, chosen: Settings, basics_only: bool = False) -> Outcome:
    """Hardware half and packed products are checked only where they would be used."""
    if not chosen.self_check:
        return Outcome(was_run=False)
    ask = functools.partial(_fault, queue.sycl_context, queue.sycl_device)
    with process.first_use:
        process.enter()
        failure, caps = ask("self_check_gpu"), probe(queue.sycl_device)
        if failure or basics_only:
            return Outcome(failure)
        uses_half = caps.fp16 and chosen.fp16 != "emulated"
        uses_packing = chosen.shape_on(caps.device_type) == "gpu"
        return Outcome(
            wrong_half=ask("self_check_half_gpu") if uses_half else None,
            wrong_packing=ask("self_check_packed_gpu") if uses_packing else None,
        )
