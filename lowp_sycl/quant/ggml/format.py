"""ggml's formats, read from the table that their kernels are built from."""

from __future__ import annotations

import importlib.util
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from lowp_sycl._files import read_table
from lowp_sycl.dtypes.formats import UINT8, DType
from lowp_sycl.errors import LowpValueError
from lowp_sycl.ops import staging
from lowp_sycl.ops.operand import Operand, Shape, ceil_div, download, upload
from lowp_sycl.ops.plan import Arguments, Operands, Plan, run
from lowp_sycl.ops.rows import CPU_SHARE, GPU_LANES, GPU_STEPS, task_items
from lowp_sycl.quant import faults
from lowp_sycl.quant.format import Format, Layout, Levels, Options, Reader, rising
from lowp_sycl.quant.ggml import grids, searches
from lowp_sycl.quant.ggml.faults import BadBlockError
from lowp_sycl.runtime.context import Context

#: The formats whose codes pick one of 16 levels. Their codecs have kLevels.
_WITH_LEVELS = ("iq4_nl", "iq4_xs", "ggml_mxfp4", "ggml_nvfp4")


def _nvfp4_tensor_scale(peak: float) -> float:
    """A power of two, so that dividing by it rounds nothing. It brings `peak` below the largest
    code times the largest scale that ggml rounds to nearest."""
    return 2.0 ** max(math.ceil(math.log2(peak / (6 * 240))), -126) if peak else 1.0


class GgmlFormat(Format):
    """A row of ggml/formats.def, which explains the fields. Rows of values are whole blocks."""

    block_size: int
    ggml_type: int

    def __init__(
        self,
        name: str,
        ggml_type: str,
        size: str,
        sub_size: str,
        nbytes: str,
        method: str,
        importance: str,
        codes: str,
    ) -> None:
        self.name, self.ggml_type, self.method = name, int(ggml_type), method
        self.block_size, self.sub_block_size = int(size), int(sub_size)
        self.block_bytes = int(nbytes)
        self.tensor_scale = _nvfp4_tensor_scale if name == "ggml_nvfp4" else None
        self.uses_importance, self.needs_importance = (
            importance != "ignored",
            importance == "needed",
        )
        self.has_codebook = method == "gridded"
        self._codes, self.has_levels = int(codes), int(codes) > 0

    def layout(self, shape: Shape, axis: Any = None, block_size: Any = None) -> Layout:
        layout = super().layout(shape, axis, block_size)
        blocks = f"{self.name} has blocks of {self.block_size}"
        if layout.axis != len(shape) - 1:
            raise LowpValueError(f"axis: {blocks} along the last axis only; transpose the array")
        if shape[-1] % self.block_size:
            raise LowpValueError(
                f"{blocks}, but shape {shape} has rows of {shape[-1]}; pad the rows to a "
                f"multiple of {self.block_size}, or choose a format whose block divides them"
            )
        return layout

    def stored_layout(self, shape: Shape, axis: Any = None, block_size: Any = None) -> Layout:
        flat = self.layout((math.prod(shape),), None, block_size)
        return flat._replace(shape=shape, axis=len(shape) - 1)

    def refusal(self) -> str | None:
        if self.has_codebook and importlib.util.find_spec("gguf") is None:
            return f"{self.name} takes its codebook from the gguf package: pip install gguf"
        return None

    def data_bits(self, elements: int) -> int:
        return elements // self.block_size * self.block_bytes * 8

    def arrays(self, layout: Layout, zero_point: bool = False) -> dict[str, tuple[Shape, DType]]:
        return {"data": (layout.data_shape, UINT8)}

    def codebook(self, context: Context) -> Operand | None:
        """The format's points as signed bytes on the device, if it has any."""
        return grids.points(context, self.name) if self.has_codebook else None

    def quantize(
        self,
        plan: Plan,
        layout: Layout,
        options: Options,
        x: Operand,
        arrays: Operands,
        findings: faults.Findings | None,
        importance: Operand | None = None,
    ) -> None:
        element, data = plan.context.element(x.dtype), arrays["data"]
        importance = importance if self.uses_importance else None
        is_search = importance is not None or self.method != "direct"
        limit = None
        if is_search:
            stem = f"ggml_search_{self.name}_{'weighted' if importance else 'plain'}"
            if not plan.is_cpu:
                limit = searches.gpu_launch_values(self.name, self.has_codebook)
        else:
            stem = f"ggml_quantize_{self.name}_{element}"
        cpu_share = searches.SEARCH_SHARE if is_search else CPU_SHARE

        def parts() -> Iterator[tuple[int, list[Operand]]]:
            return staging.in_parts(plan, [], [x], lambda x: _fits(plan, x), limit)

        squares = None
        if importance and self.method == "direct":
            squares = searches.row_squares(plan, x.shape, parts())
        # `data` stands in for each buffer that a kernel takes and does not read.
        neighbours = grids.neighbours(plan.context, self.name) if self.has_codebook else data
        for first, (part,) in parts():
            blocks = range(first, first + part.size, self.block_size)
            report = findings.word(plan, blocks) if findings else data
            searching: Arguments = {}
            if is_search:
                # Without importance, the kernel reads none of its arguments for that.
                searching = {"neighbours": neighbours} | searches.importance_arguments(
                    importance or data.view((1,)), squares, x.shape, self.block_size, first
                )
            plan.launch(
                stem,
                ceil_div(part.size, cpu_share if plan.is_cpu else self.sub_block_size),
                blocks=len(blocks),
                data=data.at(self.data_bits(first) // 8),
                x=part,
                element=x.dtype.word,
                report=report,
                check=findings is not None,
                **searching,
                group=plan.team_group(stem),
            )

    def levels(self, context: Context) -> Levels:
        """They are read from blocks with equal scales, each of which is filled with one code."""
        ramp = np.tile(np.linspace(-1, 1, self.block_size, dtype=np.float32), (self._codes, 1))
        fills = np.arange(self._codes, dtype=np.uint8).repeat(self.block_size)
        x, filled = upload(context, ramp), upload(context, fills)
        decoded = run(context, _plan_levels, self, x=x, codes=filled)[1]["out"]
        values, codes = rising(download(context, decoded)[:, 0])
        # ggml never writes a code of -128, and not all of its products can negate one.
        kept = np.abs(values) < np.abs(values).max() if self._codes == 256 else slice(None)
        return values[kept], codes[kept]

    def set_codes(self, plan: Plan, data: Operand, codes: Operand) -> None:
        blocks = codes.size // self.block_size
        items = task_items(plan, blocks, self.block_size)
        plan.launch(
            "ggml_set_codes", items, blocks=blocks, data=data, codes=codes, ggml_type=self.ggml_type
        )

    def fault(self, context: Context, layout: Layout, x: Operand, found: int) -> Exception:
        """`found` starts a block. If all its values are finite, its scale has overflowed."""
        start = faults.element_at(x, tuple(map(int, np.unravel_index(found, x.shape))))
        block = start.view((self.block_size,), x.strides[-1:])
        index = faults.first_outside(context, block, faults.finite(x.dtype))
        if index is None:
            return BadBlockError(self.name, self.block_size, "overflow", found, x.shape)
        cause = "nan" if np.isnan(faults.value_at(context, block, index)) else "inf"
        return BadBlockError(self.name, self.block_size, cause, found + index[0], x.shape)

    def decode(
        self, plan: Plan, layout: Layout, arrays: Operands, out: Operand, first: int = 0
    ) -> None:
        if not layout.crosses_rows:
            return self._decode(plan, arrays["data"], out, first)
        before = first % self.block_size
        count = ceil_div(before + out.size, self.block_size) * self.block_size
        whole_blocks = plan.temporary((count,), out.dtype)
        self._decode(plan, arrays["data"], whole_blocks, first - before)
        staging.copy(plan, out, whole_blocks.view(out.shape, skip=before))

    def _decode(self, plan: Plan, data: Operand, out: Operand, first: int) -> None:
        element = plan.context.element(out.dtype)
        for start, (part,) in staging.in_parts(plan, [out], [], lambda x: _fits(plan, x)):
            blocks = part.size // self.block_size
            gpu_items = ceil_div(blocks, GPU_STEPS) * self.block_size // GPU_LANES
            plan.launch(
                f"ggml_dequantize_{self.name}_{element}",
                ceil_div(part.size, CPU_SHARE) if plan.is_cpu else gpu_items,
                blocks=blocks,
                out=part,
                data=data.at(self.data_bits(first + start) // 8),
                grid=self.codebook(plan.context) or data,
            )

    def reader(self, plan: Plan, layout: Layout, arrays: Operands) -> Reader:
        layout.require_whole_rows()
        data, codebook = arrays["data"], self.codebook(plan.context)
        arguments = {"data": data, "row_bytes": layout.data_shape[-1], "grid": codebook or data}
        order = f"pairs_{self.sub_block_size // 2}" if self.name in _WITH_LEVELS else "natural"
        return Reader(self.name, self.name, arguments, order)


def _plan_levels(plan: Plan, fmt: GgmlFormat) -> None:
    x = plan.input("x")
    layout = fmt.layout(x.shape)
    arrays = {"data": plan.temporary(layout.data_shape, UINT8)}
    fmt.quantize(plan, layout, Options(), x, arrays, None)
    fmt.set_codes(plan, arrays["data"], plan.input("codes"))
    fmt.decode(plan, layout, arrays, plan.output("out", x.shape, x.dtype))


def _fits(plan: Plan, values: Operand) -> bool:
    """The kernels take dense values, and the GPU shape moves them in 32-bit words."""
    return values.is_dense and (plan.is_cpu or plan.is_word_aligned(values))


FORMATS = [GgmlFormat(*row) for _, row in read_table("ggml/formats.def")]
