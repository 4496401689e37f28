// Attention. A module is named for the formats of keys and values that it reads, besides arrays of
// float32, float16 and bfloat16.
#include <lowp/attention/cache.hpp>
#include <lowp/attention/cpu.hpp>
#include <lowp/attention/gpu.hpp>

using namespace lowp;
using namespace lowp::attention;

#define ATTENTION(tag, Caches, shape)                                                              \
  LOWP_KERNEL_##shape(attention_##tag)(LOWP_PROBLEM_ARGUMENTS, LOWP_CACHE_ARGUMENTS(k),            \
                                       LOWP_CACHE_ARGUMENTS(v)) {                                  \
    attend(shape(), LOWP_PROBLEM, Caches LOWP_CACHE(k), Caches LOWP_CACHE(v));                     \
  }

LOWP_FOR_SHAPES(ATTENTION, f16, WithHalf)
LOWP_FOR_SHAPES(ATTENTION, soft16, WithoutHalf)
LOWP_FOR_SHAPES(ATTENTION, ggml, WithGgml)
LOWP_FOR_SHAPES(ATTENTION, byte, WithBytes)
LOWP_FOR_SHAPES(ATTENTION, scaled, WithScaled)

LOWP_KERNEL_cpu(attention_combine)(LOWP_RESULTS_ARGUMENTS) {
  for_each_own<cpu>(blocks * block_rows, [&](u32 row) LOWP_LAMBDA {
    for_each_span(0, value_size, false,
                  [&](auto span) LOWP_LAMBDA { LOWP_RESULTS.combine(row, span); });
  });
}

LOWP_KERNEL_gpu(attention_combine)(LOWP_RESULTS_ARGUMENTS) {
  if (const u32 row = item_id() / value_size; row < blocks * block_rows) {
    LOWP_RESULTS.combine(row, linear::element(0, item_id() % value_size));
  }
}
