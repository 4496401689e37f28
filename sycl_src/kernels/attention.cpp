// Attention. A module is named for the formats of keys and values that it reads, besides arrays of
// float32, float16 and bfloat16.
#include <lowp/attention/cache.hpp>
#include <lowp/attention/cpu.hpp>
#include <lowp/attention/gpu.hpp>

using namespace lowp;
using namespace lowp::attention;

#define ARGUMENTS LOWP_PROBLEM_ARGUMENTS, LOWP_CACHE_ARGUMENTS(k), LOWP_CACHE_ARGUMENTS(v)
#define ATTENTION(tag, Caches)                                                                     \
  LOWP_KERNEL_cpu(attention_##tag)(ARGUMENTS, u32 is_wide) {                                       \
    attend_on_cpu(LOWP_PROBLEM, Caches LOWP_CACHE(k), Caches LOWP_CACHE(v), is_wide != 0);         \
  }                                                                                                \
  LOWP_KERNEL_gpu(attention_##tag)(ARGUMENTS) {                                                    \
    attend_on_gpu(LOWP_PROBLEM, Caches LOWP_CACHE(k), Caches LOWP_CACHE(v));                       \
  }

ATTENTION(f16, WithHalf)
ATTENTION(soft16, WithoutHalf)
ATTENTION(ggml, WithGgml)
ATTENTION(byte, WithBytes)
ATTENTION(scaled, WithScaled)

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
