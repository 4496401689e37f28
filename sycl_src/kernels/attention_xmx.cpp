// Attention on the matrix units. Those modules are named for the type of their operands and for the
// columns of the values that a task takes, and the ones that pack keys and values for the formats
// that they read, as in attention.cpp.
#include <lowp/attention/cache.hpp>
#include <lowp/attention/xmx.hpp>

using namespace lowp;
using namespace lowp::attention;

#define PACK(tag, Caches)                                                                          \
  LOWP_KERNEL_large_gpu(attention_pack_##tag)(LOWP_PROBLEM_ARGUMENTS, LOWP_PACKED_ARGUMENTS,       \
                                              u32 in_half, LOWP_CACHE_ARGUMENTS(k),                \
                                              LOWP_CACHE_ARGUMENTS(v)) {                           \
    pack(LOWP_PROBLEM, LOWP_PACKED, in_half != 0, Caches LOWP_CACHE(k), Caches LOWP_CACHE(v));     \
  }

PACK(f16, WithHalf)
PACK(ggml, WithGgml)
PACK(byte, WithBytes)
PACK(scaled, WithScaled)

#define ATTENTION(tag, Element, columns, width)                                                    \
  LOWP_KERNEL_xmx(attention_##tag##_##columns, width, 256)(                                        \
      LOWP_PROBLEM_ARGUMENTS, LOWP_PACKED_ARGUMENTS, LOWP_OUT(packed_q), u32 query_terms) {        \
    XmxTask<Element, columns, width>(LOWP_PROBLEM, LOWP_PACKED, LOWP_AT(char, packed_q),           \
                                     query_terms)                                                  \
        .run();                                                                                    \
  }

LOWP_FOR_WIDTHS(ATTENTION, f16, Half, 64)
LOWP_FOR_WIDTHS(ATTENTION, f16, Half, 128)
LOWP_FOR_WIDTHS(ATTENTION, bf16, BFloat16, 64)
LOWP_FOR_WIDTHS(ATTENTION, bf16, BFloat16, 128)
