"""The launches of attention. include/lowp/attention/problem.hpp is the other half."""

from __future__ import annotations

from typing import NamedTuple

from lowp_sycl._constants import CONSTANTS
from lowp_sycl.dtypes.formats import BFLOAT16, FLOAT16, FLOAT32, UINT8, DType
from lowp_sycl.errors import LowpValueError
from lowp_sycl.ops.operand import ceil_div, even_ranges
from lowp_sycl.ops.plan import Arguments, Plan
from lowp_sycl.products.attention_cut import Cut, Geometry, Sizes, cuts, matrix_columns
from lowp_sycl.products.steps import BFLOAT16_TERMS
from lowp_sycl.products.variant import Attention

#: The most memory for packed keys and values, unless one head needs more.
PACKED_BYTES = 1 << 26
_TILE = CONSTANTS["XmxKeys"]


def _padded(size: int, multiple: int) -> int:
    return ceil_div(size, multiple) * multiple


def _tiles(sizes: Sizes) -> int:
    """Those of a head that any query can see."""
    return ceil_div(min(sizes.capacity, sizes.window + sizes.queries - 1), _TILE)


class Terms(NamedTuple):
    """The operands of the matrix units, as in xmx_packing.hpp: their type, and how many of them
    hold a number of the queries, the keys and the values."""

    dtype: DType
    of_queries: int
    of_keys: int
    of_values: int

    def tag(self, sizes: Sizes) -> str:
        return f"{'f16' if self.dtype is FLOAT16 else 'bf16'}_{matrix_columns(sizes.value_size)}"

    def head_bytes(self, sizes: Sizes) -> int:
        columns = self.of_keys * _padded(sizes.key_size, _TILE)
        columns += self.of_values * _padded(sizes.value_size, matrix_columns(sizes.value_size))
        return _tiles(sizes) * (2 * _TILE * columns + 256)


def terms_of(q: DType, k: DType, v: DType) -> Terms:
    if q is k is v is FLOAT16:
        return Terms(FLOAT16, 1, 1, 1)
    of_queries, of_keys, of_values = (BFLOAT16_TERMS.get(dtype, 1) for dtype in (q, k, v))
    # The weights that the values meet have no more than two either.
    return Terms(BFLOAT16, of_queries, of_keys, min(of_values, 2))


class Launches:
    """For the sequences of `sizes`."""

    def __init__(
        self,
        plan: Plan,
        sizes: Sizes,
        results: Arguments,
        problem: Arguments,
        tag: str,
        caches: Arguments,
    ) -> None:
        """`results` and `problem` have the fields of the kernels' Results and Problem that follow
        from neither the sizes nor the cut. `tag` names the modules that read the `caches`."""
        self._rows = len(sizes.heads) * sizes.head_rows
        if self._rows >= 1 << 31:
            raise LowpValueError("q has 2**31 queries or more, over all heads; compute it in parts")
        self._plan, self._sizes, self._tag, self._caches = plan, sizes, tag, caches
        self._results = results | {"kv_heads": sizes.kv_heads, "query_group": sizes.group}
        self._results |= {"queries": sizes.queries, "value_size": sizes.value_size}
        # The result stands in for the buffers that a launch does not use.
        self._results |= {"marks": results["out"], "partials": results["out"], "only_marked": False}
        self._problem = problem | {"capacity": sizes.capacity, "key_size": sizes.key_size}
        self._problem |= {"window": sizes.window}

    def _of_cut(self, geometry: Geometry, cut: Cut) -> tuple[Arguments, Arguments]:
        """The arguments of a Results, and the further ones of a Problem."""
        results = self._results | {"sections": cut.sections, "block_rows": cut.block_rows}
        results |= {"first_block": cut.blocks.start, "blocks": len(cut.blocks)}
        if cut.sections > 1:
            shape = len(cut.blocks) * cut.block_rows, cut.sections, self._sizes.partial_size
            results["partials"] = self._plan.temporary(shape, FLOAT32, "partials")
        return results, self._problem | {"task_columns": geometry.columns, "first_section": 0}

    def _launch(self, stem: str, geometry: Geometry, cut: Cut, more: Arguments) -> None:
        plan, (results, problem) = self._plan, self._of_cut(geometry, cut)
        for sections, tasks in cut.launches:
            own = results | problem | more | {"first_section": sections.start}
            plan.launch(stem, tasks * geometry.items, group=geometry.items, **own)
        if cut.sections > 1:
            rows, cores = len(cut.blocks) * cut.block_rows, plan.context.caps.compute_units
            items = min(rows, cores) if plan.is_cpu else rows * self._sizes.value_size
            plan.launch("attention_combine", items, **results)

    def in_float32(self, variant: Attention, only_marked: bool) -> None:
        stem = variant.stem_for(self._plan.context, self._tag)
        geometry = variant.geometry(self._plan, stem, self._sizes.value_size)
        self._results["only_marked"] = only_marked
        tiles = {} if geometry.is_wide is None else {"is_wide": geometry.is_wide}
        for cut in cuts(self._sizes, geometry, self._sizes.heads):
            self._launch(stem, geometry, cut, self._caches | tiles)

    def on_matrix_units(self, variant: Attention, terms: Terms) -> None:
        """It marks the rows that it cannot get right, which `in_float32` must then make again."""
        plan, sizes = self._plan, self._sizes
        stem, head_bytes = variant.stem_for(plan.context, terms.tag(sizes)), terms.head_bytes(sizes)
        geometry = variant.geometry(plan, stem, sizes.value_size)
        self._results["marks"] = plan.temporary((self._rows,), UINT8, "marks")
        for heads in even_ranges(sizes.heads, max(PACKED_BYTES // head_bytes, 1)):
            packed: Arguments = {"first_head": heads.start, "head_tiles": _tiles(sizes)}
            packed |= {"key_terms": terms.of_keys, "value_terms": terms.of_values}
            packed["packed"] = plan.temporary((len(heads), head_bytes), UINT8, "packed")
            all_cuts = list(cuts(sizes, geometry, heads))
            results, problem = self._of_cut(geometry, all_cuts[0])
            packer = f"attention_pack_{self._tag}"
            group = min(plan.team_group(packer), 128)
            plan.launch(
                packer,
                len(heads) * _tiles(sizes) * group,
                **results | problem | packed | self._caches,
                in_half=terms.dtype is FLOAT16,
                group=group,
            )
            for cut in all_cuts:
                columns = terms.of_queries * _padded(sizes.key_size, _TILE)
                shape = columns, len(cut.blocks), cut.block_rows
                queries = {"packed_q": plan.temporary(shape, terms.dtype, "packed queries")}
                self._launch(
                    stem, geometry, cut, packed | queries | {"query_terms": terms.of_queries}
                )
