// Quantizes to ggml's formats with importance. The direct ones need their rows' sums of squares
// first.
#include <lowp/ggml/codecs.hpp>
#include <lowp/ggml/quantize.hpp>

#define WEIGHTED_ignored(name)
#define WEIGHTED_used(name) LOWP_GGML_SEARCH(name, weighted, true)
#define WEIGHTED_needed(name) WEIGHTED_used(name)
#undef LOWP_GGML
#define LOWP_GGML(name, type_id, size, sub_size, bytes, method, importance, codes)                 \
  WEIGHTED_##importance(name)
#include <lowp/ggml/formats.def>

using namespace lowp;

namespace {

/// NaN, infinity and magnitudes from this on are left out of a sum. Their blocks are reported as
/// bad, and the rest of the row stays sound.
constexpr float kLeftOut = 0x1p40F;

/// Adds the squares of a row to `sum` one by one, as ggml does. `length` is a multiple of 8.
LOWP_INLINE float add_squares(float sum, const char* x, AnyValue element, u32 row, u32 length) {
  with_element(element, [&]<class E>(E e) LOWP_LAMBDA {
    const auto* values = pointer_to<typename E::Bits>(x) + u64{row} * length;
#pragma nounroll
    for (u32 i = 0; i < length; i += 8) {
      const auto some = e.decode(to<u32>(load<8>(values + i)));
      const auto squares = lowp::abs(some) < kLeftOut ? some * some : Lanes<float, 8>(0);
      unrolled<8>([&](int k) LOWP_LAMBDA { sum += squares[k]; });
    }
  });
  return sum;
}

} // namespace

// `goes_on` is set if the values are the rest of a row whose sum has been begun.
#define ROW_SQUARES(name, shape)                                                                   \
  LOWP_KERNEL_##shape(name)(u32 rows, u32 length, LOWP_OUT(sums), LOWP_IN(x), u32 element,         \
                            u32 goes_on) {                                                         \
    const Share own =                                                                              \
        is_cpu<shape> ? item_share(rows, 1) : Share{item_id(), lowp::min(item_id() + 1, rows)};    \
    for (u32 row = own.first; row < own.end; ++row) {                                              \
      float& sum = LOWP_AT(float, sums)[row];                                                      \
      sum = add_squares(goes_on != 0 ? sum : 0.0F, LOWP_AT(char, x), AnyValue(element), row,       \
                        length);                                                                   \
    }                                                                                              \
  }

LOWP_FOR_SHAPES(ROW_SQUARES, ggml_row_squares)
