"""A kernel's instructions for a byte moved, and the bound that it must stay under."""

from __future__ import annotations

import re

from gpu_listing import Listing
from usual_path import UsualPath, Work

from lowp_sycl.ops import row_ops
from lowp_sycl.ops.rows import GPU_STEPS
from lowp_sycl.quant.ggml.format import FORMATS
from lowp_sycl.quant.scaled import launch
from lowp_sycl.runtime.modules import Module

#: By its published figures, an Arc B580 issues 16 instructions in the time that it moves a byte.
BOUND = 12.0
#: Arc A and Battlemage.
JUDGED_DEVICES = ("acm-g10", "bmg")
#: The source files whose kernels memory should bound.
JUDGED_SOURCES = {
    *("unary", "parametric", "gated", "arithmetic", "table_lookup", "cast", "cast_general"),
    *("row_ops", "rope", "quant_codes", "quant_runs", "ggml_quantize_direct", "ggml_dequantize"),
}
#: Modules that cannot stay under BOUND: a pattern, their own bound, and the reason.
EXCEPTIONS: list[tuple[str, float, str]] = [
    (
        r"^convert_",
        75,
        "it rounds any format to any other in integers, and may hash for each value",
    ),
    (r"^quant_stochastic_", 36, "it hashes for each value"),
    (r"^ggml_quantize_q1_0_", 24, "ggml's bytes need 128 magnitudes added one after another"),
    (r"soft16", 20, "converting float16 in software takes 6 to 9 instructions in place of 1 or 2"),
    (r"^div_byte_byte", 18, "an exact quotient and its rounding move only three bytes"),
    (
        r"^ggml_quantize_ggml_nvfp4_b?f16",
        15,
        "each value is divided, and a tie rounds towards zero",
    ),
    (r"^quant_encode_float_b?f16", 15, "for nvfp4 by column, each lane divides to find its factor"),
    (r"^softmax_sum_b?f16", 14, "it only reads; with softmax_write, the pair stays under BOUND"),
]

#: Kernels whose work is not in proportion to the bytes that they move.
_NO_FIGURE = re.compile(
    r"^(linear|attention|route|top_k|fused|table|ggml_search|self_check|half_probe)"
)
#: The turns of an item's loop over spans, as the planners deal out a large array. For rope they
#: are the heads of a token, of which models with grouped keys have as few as 8.
_PASS_TURNS = {
    r"^(rms_norm|layer_norm|softmax)": row_ops.SPANS_PER_ITEM,
    r"^rope": 8,
    r"^quant_(extremes|error)": launch.GPU_RUN_STEPS,
    r"^quant_(runs|encode|decode|stochastic)": launch.CODING_STEPS,
    r"": GPU_STEPS,
}


def _bytes_read(name: str, work: Work) -> float:
    """Without what an item loads twice, or what its neighbours load too."""
    if name.startswith("quant_runs_mx"):
        return work.read_bytes / 2
    for format in FORMATS:
        if found := re.fullmatch(rf"ggml_dequantize_{format.name}_([a-z0-9]+)_gpu", name):
            values = work.written_bytes / (4 if found[1] == "f32" else 2)
            return values * format.block_bytes / format.block_size
    return work.read_bytes


def instructions_per_byte(name: str, listing: Listing) -> float | None:
    if _NO_FIGURE.search(name):
        return None
    turns = next(n for pattern, n in _PASS_TURNS.items() if re.search(pattern, name))
    work = UsualPath(listing, turns).work()
    moved = _bytes_read(name, work) + work.written_bytes
    return work.instructions / moved if moved else None


def bound_for(module: Module, device: str) -> float | None:
    """None if the module's figure is only shown."""
    if device not in JUDGED_DEVICES or module.path.parent.name not in JUDGED_SOURCES:
        return None
    return next((own for pattern, own, _ in EXCEPTIONS if re.search(pattern, module.name)), BOUND)
