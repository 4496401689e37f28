"""The self-check's part for the matrix units, and the choice of a variant that depends on it.

A module for them is tried on its device before its first use: at a size that fills the device, and
against the plain variant. One that fails, or does not build, is passed over with a warning.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import dpctl
import numpy as np
import numpy.typing as npt

from lowp_sycl._constants import CONSTANTS
from lowp_sycl._extras import imported
from lowp_sycl.dtypes.formats import FLOAT16, FLOAT32, DType
from lowp_sycl.errors import DeviceError, warn
from lowp_sycl.ops.operand import Operand, ceil_div, download, upload
from lowp_sycl.ops.plan import Plan, Planner, run
from lowp_sycl.products import table
from lowp_sycl.products.variant import Feature, Kernels, Strides, Work
from lowp_sycl.products.weights import QuantizedWeights, Reading, Weights
from lowp_sycl.quant.format import Layout
from lowp_sycl.runtime import modules
from lowp_sycl.runtime.context import Context

Host = npt.NDArray[Any]
#: The weights and the rows of x of a product's trial. Neither is whole tiles.
_M, _K, _ROWS = 250, 2048, 37


class Trial(NamedTuple):
    """A planner's call. Its operand `repeated` is taken `copies` times, along a new first axis."""

    planner: Planner
    options: tuple[Hashable, ...]
    operands: dict[str, Host]
    repeated: str
    copies: int
    numbers: Sequence[Any] = ()


def _plan_decoded(plan: Plan, layout: Layout) -> None:
    out = plan.output("out", layout.shape, FLOAT32)
    layout.format.decode(plan, layout, {"data": plan.input("data")}, out)


def _random_blocks(context: Context, layout: Layout, random: np.random.Generator) -> Host:
    """The data of one of ggml's formats: blocks of random bytes whose values are of usual size."""
    blocks = layout._replace(shape=(1 << 12, layout.format.block_size or 1))
    data = random.integers(256, size=blocks.data_shape, dtype=np.uint8)
    values = run(context, _plan_decoded, blocks, data=upload(context, data))[1]["out"]
    largest = np.abs(download(context, values)).max(axis=1)
    usual = data[(largest > 0.5) & (largest < 100)]
    if not len(usual):
        raise DeviceError(f"it decodes {layout.format.name} wrongly")
    return random.choice(usual, layout.size // blocks.shape[1]).reshape(layout.data_shape)


def of_product(
    planner: Planner, x: DType, weights: Weights, reading: Reading, context: Context
) -> Trial:
    """With random weights that the same module reads as it does these. `planner` is linear's."""
    random, layout = np.random.default_rng(0), None
    operands = {"x": random.standard_normal((_ROWS, _K)).astype(x.numpy)}
    if not isinstance(weights, QuantizedWeights):
        assert weights.dtype
        # Every other row is subnormal in float16.
        values = random.standard_normal((_M, _K)) * np.resize([[1], [2.0**-17]], (_M, 1))
        by_rows = reading.strides is Strides.ALIGNED_ROWS
        operands["w"] = values.astype(weights.dtype.numpy, order="C" if by_rows else "F")
    elif (fmt := weights.layout.format).element is None:
        layout = fmt.layout((_M, _K))
        operands["w.data"] = _random_blocks(context, layout, random)
    else:
        layout = fmt.layout((_M, _K), 1, reading.run)._replace(
            scale_dtype=weights.layout.scale_dtype
        )
        for name, (shape, dtype) in fmt.arrays(layout, "zero_point" in weights.arrays).items():
            low, high = (0, 256) if name == "data" else (1, 4)
            operands[f"w.{name}"] = np.asarray(random.uniform(low, high, shape)).astype(dtype.numpy)
    # A work-group has a sub-group for each thread of a compute unit.
    groups = ceil_div(_M, context.caps.matrix_width) * _ROWS / CONSTANTS["XmxRows"]
    copies = int(context.caps.compute_units / groups) + 1
    return Trial(planner, (layout, FLOAT32, False, False), operands, "x", copies)


def of_attention(planner: Planner, q: DType, cache: DType, size: int, context: Context) -> Trial:
    """For a module that takes such queries, caches, and columns of the values."""
    random, keys = np.random.default_rng(0), 70
    shapes = {"q": (2, 61, 64), "k": (1, keys, 64), "v": (1, keys, size)}
    arrays = {name: random.standard_normal(shape) for name, shape in shapes.items()}
    if cache is FLOAT16:
        # Every other column is subnormal.
        arrays["v"][..., ::2] *= 2.0**-16
    operands = {name: x.astype((q if name == "q" else cache).numpy) for name, x in arrays.items()}
    rows = CONSTANTS["XmxQueryTiles"] * context.caps.matrix_width
    copies = ceil_div(context.caps.compute_units, ceil_div(2 * 61, rows))
    return Trial(planner, (None, None, True, keys), operands, "q", copies, (0.3, keys, 0.0, 0.0))


def _on_device(context: Context, x: Host) -> Operand:
    if x.flags.c_contiguous:
        return upload(context, x)
    return upload(context, x.T).view(x.shape, (1, x.shape[0]))


def _result(context: Context, trial: Trial, variant: str, copies: int) -> Host:
    settings = dataclasses.replace(context.settings, variant=variant, is_on_trial=True)
    context = Context(context.queue, settings)
    operands = {name: _on_device(context, x) for name, x in trial.operands.items()}
    once = operands[trial.repeated]
    operands[trial.repeated] = once.broadcast_to((copies, *once.shape))
    _, found = run(context, trial.planner, *trial.options, numbers=trial.numbers, **operands)
    result: Host = download(context, found["out"])
    return result


def _fault(context: Context, trial_for: Callable[[Context], Trial], *names: str) -> str | None:
    """The first wrong result of the variant `names[0]` beside `names[1]`, or the driver's error."""
    # On a queue of its own, it waits for nothing of the user's.
    queue = dpctl.SyclQueue(context.queue.sycl_context, context.queue.sycl_device)
    context = Context(queue, context.settings)
    try:
        trial = trial_for(context)
        found = _result(context, trial, names[0], trial.copies)
        right = _result(context, trial, names[1], 1).astype(np.float32)
    except DeviceError as error:
        return str(error)
    limits = imported("ml_dtypes").finfo(found.dtype)
    largest = np.abs(right).reshape(-1, right.shape[-1]).max(axis=0)
    allowed = max(2 * float(limits.eps), 1e-4) * largest + float(limits.smallest_subnormal)
    for index in np.argwhere(~(np.abs(found.astype(np.float32) - right) <= allowed))[:1]:
        return f"it gave {float(found[tuple(index)]):g} in place of {right[(0, *index[1:])]:g}"
    return None


@functools.lru_cache(maxsize=modules.MAX_SYCL_CONTEXTS)
def _verdicts(
    sycl_context: dpctl.SyclContext, device: dpctl.SyclDevice
) -> dict[tuple[str, DType], str | None]:
    """The fault, if any, of each module that has been tried with a type of x."""
    return {}


def faults(context: Context) -> dict[str, str]:
    """Those found so far, by the stem of the module."""
    found = _verdicts(context.queue.sycl_context, context.queue.sycl_device)
    return {stem: fault for (stem, _), fault in found.copy().items() if fault}


def _passes(
    context: Context, stem: str, x: DType, trial_for: Callable[[Context], Trial], *names: str
) -> bool:
    # Only the runner goes on with a device that has failed.
    settings = context.settings
    if not settings.self_check or settings.is_on_trial or context.self_check.failure:
        return True
    verdicts = _verdicts(context.queue.sycl_context, context.queue.sycl_device)
    if (stem, x) not in verdicts and stem not in faults(context):
        fault = verdicts[stem, x] = _fault(context, trial_for, *names)
        if fault:
            warn(
                f"{stem} failed its self-check on the matrix units of {context.caps.name} "
                f"({fault}), so a slower kernel takes its place; try a newer driver, or set "
                "LOWP_SYCL_MATRIX_UNITS=0 to leave those units alone",
                RuntimeWarning,
            )
    return stem not in faults(context)


def chosen(
    context: Context,
    rows: Sequence[table.V],
    work: Work,
    tag: str,
    trial_for: Callable[[Context], Trial],
) -> table.V:
    """The best of these variants for the work. `tag` is that of a module for the matrix units."""
    plain = table.plain(context, rows, work).name

    def is_trusted(row: table.V) -> bool:
        if not isinstance(row, Kernels) or Feature.MATRIX_UNITS not in row.needs:
            return True
        return _passes(context, row.stem_for(context, tag), work.x, trial_for, row.name, plain)

    return next(filter(is_trusted, table.candidates(context, rows, work)))
