// Changes how a quantized tensor's codes or columns are arranged, with no arithmetic.
#include <lowp/ggml/codecs.hpp>

using namespace lowp;

namespace {

/// Replaces the codes of `blocks` blocks with `codes`, a byte for each. The scales stay.
template <class Shape>
LOWP_INLINE void set_codes(u32 blocks, u8* data, const u8* codes, u32 ggml_type) {
  for_each_own<Shape>(blocks, [&](u32 block) LOWP_LAMBDA {
    const auto if_it_is = [&]<class Codec>(u32 number) LOWP_LAMBDA {
      if constexpr (requires { Codec::set_code(data, 0, 0); }) {
        if (number == ggml_type) {
#pragma nounroll
          for (u32 i = 0; i < Codec::kSize; ++i) {
            Codec::set_code(data + u64{block} * Codec::kBytes, i, codes[block * Codec::kSize + i]);
          }
        }
      }
    };
#undef LOWP_GGML
#define LOWP_GGML(name, number, ...) if_it_is.template operator()<ggml::name>(number);
#include <lowp/ggml/formats.def>
  });
}

/// For dense matrices: out[:, j] = x[:, order[j]], or with `is_inverse`, out[:, order[j]] = x[:,
/// j]. An element takes `halves` times 16 bits.
template <class Shape>
LOWP_INLINE void reorder(u32 size, u32 columns, u16* out, const u16* x, const u32* order,
                         u32 halves, bool is_inverse) {
  for_each_own<Shape>(size, [&](u32 index) LOWP_LAMBDA {
    const u32 column = index % columns;
    const u32 other = index - column + lowp::min(order[column], columns - 1);
    const u32 target = (is_inverse ? other : index) * halves;
    const u32 source = (is_inverse ? index : other) * halves;
    out[target] = x[source];
    out[target + halves - 1] = x[source + halves - 1];
  });
}

} // namespace

#define RECODE(set_name, reorder_name, shape)                                                      \
  LOWP_KERNEL_##shape(set_name)(u32 blocks, LOWP_OUT(data), LOWP_IN(codes), u32 ggml_type) {       \
    set_codes<shape>(blocks, LOWP_AT(u8, data), LOWP_AT(u8, codes), ggml_type);                    \
  }                                                                                                \
  LOWP_KERNEL_##shape(reorder_name)(u32 size, u32 columns, LOWP_OUT(out), LOWP_IN(x),              \
                                    LOWP_IN(order), u32 halves, u32 is_inverse) {                  \
    reorder<shape>(size, columns, LOWP_AT(u16, out), LOWP_AT(u16, x), LOWP_AT(u32, order), halves, \
                   is_inverse != 0);                                                               \
  }

LOWP_FOR_SHAPES(RECODE, ggml_set_codes, reorder_columns)
