// add, sub, mul and div, and the predicates.
//
// Rounding to float32 first is harmless for equal narrow types, whose significands have at most 11
// bits: 24 >= 2 * 11 + 2. Division has its own modules, since only they need exact division.
#include <lowp/elementwise.hpp>

using namespace lowp;

namespace {

/// a * b if `sign` is 0, else a + sign * b.
struct SumOrProduct {
  float sign;
  /// Bits 4 and 5 of `inputs` hold sign + 1.
  LOWP_INLINE explicit SumOrProduct(u32 inputs) : sign(static_cast<float>(inputs >> 4 & 3U) - 1) {}
  template <class F> LOWP_INLINE F operator()(F a, F b) const {
    return sign == 0.0F ? a * b : lowp::fma(b, sign, a);
  }
};

} // namespace

#define ARITHMETIC_IN_SHAPE(tags, Out, A, B, shape)                                                \
  LOWP_BINARY_KERNEL(sum_or_product_##tags, shape, Out, A, B, 0, SumOrProduct(inputs))             \
  LOWP_BINARY_KERNEL(div_##tags, shape, Out, A, B, 0, op::div{})
#define ARITHMETIC(...) LOWP_FOR_SHAPES(ARITHMETIC_IN_SHAPE, __VA_ARGS__)
#define EQUAL(unused, tag, Element) ARITHMETIC(tag##_##tag, Element, Element, Element)
#define MIXED(unused, tag, Element)                                                                \
  ARITHMETIC(tag##_f32, Float32, Element, Float32) ARITHMETIC(f32_##tag, Float32, Float32, Element)

LOWP_FOR_ELEMENTS(EQUAL, )
LOWP_FOR_NARROW(MIXED, )

#define CLASSIFY(T, shape)                                                                         \
  LOWP_KERNEL_##shape(classify_##T)(u64 extent, LOWP_ROWS_OUT(out), LOWP_ROWS_IN(x), u32 mask,     \
                                    u32 first, u32 count, u32 inverted) {                          \
    transform<shape, T>(Extent(extent), LOWP_ROWS(u8, out),                                        \
                        op::classify{mask, first, count, inverted}, LOWP_ROWS(T, x));              \
  }

LOWP_FOR_SHAPES(CLASSIFY, u8)
LOWP_FOR_SHAPES(CLASSIFY, u16)
LOWP_FOR_SHAPES(CLASSIFY, u32)
