// Attention. A module is named for the formats of keys and values that it reads, besides arrays of
// float32, float16 and bfloat16.
#include <lowp/attention/cache.hpp>
#include <lowp/attention/cpu.hpp>
#include <lowp/attention/gpu.hpp>

using namespace lowp;
using namespace lowp::attention;

namespace {

using WithHalf = Cache<OneOf<Half, BFloat16, Float32>>;
using WithoutHalf = Cache<AnyValue>;
using WithGgml = Cache<AnyValue, CacheKind::ggml>;
using WithBytes = Cache<OneOf<Byte, Float32, SoftHalf, BFloat16>>;
using WithScaled = Cache<AnyValue, CacheKind::scaled>;

} // namespace

#define RESULT_ARGUMENTS                                                                           \
  LOWP_OUT(out), LOWP_HEADS_STEPS(out), LOWP_IN(sinks), LOWP_HEADS_STEPS(sinks),                   \
      LOWP_OUT(partials), u32 kv_heads, u32 query_group, u32 queries, u32 value_size,              \
      u32 block_rows, u32 first_block, u32 blocks, u32 sections
#define RESULTS                                                                                    \
  Results {                                                                                        \
    LOWP_HEADS(out), LOWP_HEADS(sinks), LOWP_AT(float, partials), kv_heads, query_group, queries,  \
        value_size, block_rows, first_block, blocks, sections                                      \
  }

#define ATTENTION(tag, Caches, shape)                                                              \
  LOWP_KERNEL_##shape(attention_##tag)(                                                            \
      RESULT_ARGUMENTS, LOWP_IN(q), LOWP_HEADS_STEPS(q), LOWP_IN(mask), LOWP_HEADS_STEPS(mask),    \
      LOWP_IN(lengths), i64 lengths_step, u32 length_bytes, u32 length, LOWP_OUT(report),          \
      u32 capacity, u32 key_size, u32 task_columns, u32 first_section, u32 causal, u32 window,     \
      float scale, float softcap, float inverse_softcap, LOWP_CACHE_ARGUMENTS(k),                  \
      LOWP_CACHE_ARGUMENTS(v)) {                                                                   \
    const Lengths lengths{LOWP_AT(char, lengths), lengths_step, length_bytes, length,              \
                          LOWP_AT(u32, report)};                                                   \
    const Problem problem{RESULTS,  LOWP_HEADS(q), LOWP_HEADS(mask), lengths,     capacity,        \
                          key_size, task_columns,  first_section,    causal != 0, window,          \
                          scale,    softcap,       inverse_softcap};                               \
    attend(shape(), problem, Caches LOWP_CACHE(k), Caches LOWP_CACHE(v));                          \
  }

LOWP_FOR_SHAPES(ATTENTION, f16, WithHalf)
LOWP_FOR_SHAPES(ATTENTION, soft16, WithoutHalf)
LOWP_FOR_SHAPES(ATTENTION, ggml, WithGgml)
LOWP_FOR_SHAPES(ATTENTION, byte, WithBytes)
LOWP_FOR_SHAPES(ATTENTION, scaled, WithScaled)

LOWP_KERNEL_cpu(attention_combine)(RESULT_ARGUMENTS) {
  for_each_own<cpu>(blocks * block_rows, [&](u32 row) LOWP_LAMBDA {
    for_each_span(0, value_size, false, [&](auto span) LOWP_LAMBDA { RESULTS.combine(row, span); });
  });
}

LOWP_KERNEL_gpu(attention_combine)(RESULT_ARGUMENTS) {
  if (const u32 row = item_id() / value_size; row < blocks * block_rows) {
    RESULTS.combine(row, linear::element(0, item_id() % value_size));
  }
}
