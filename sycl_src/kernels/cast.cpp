// Casts between the float types that compute, to nearest even: through float32, which holds every
// value of each.
#include <lowp/byte_table.hpp>
#include <lowp/encode_span.hpp>
#include <lowp/rows.hpp>

using namespace lowp;

namespace {

template <class Shape, class From, class To>
LOWP_INLINE void cast(Extent extent, Rows<typename To::Bits> out, Rows<const typename From::Bits> x,
                      From from, To target, bool saturate) {
  const Format f = target.format();
  const float limit = target.decode(f.max_code());
  const u32 sign = from.format().sign_mask();
  const u32 positive_nan = f.nan_code(false);
  const u32 negative_nan = f.nan_code(true);
  const auto run = [&](auto bound) LOWP_LAMBDA {
    const auto each = [&](auto codes) LOWP_LAMBDA {
      using U = decltype(codes);
      const auto value = from.decode(codes);
      // The sign is read from the code: a device's half conversion need not keep a NaN's.
      const U nan = (codes & sign) != 0U ? U(negative_nan) : U(positive_nan);
      return value != value ? nan : target.encode_number(bound(value));
    };
    if constexpr (is_cpu<Shape>) {
      transform<Shape, typename From::Bits>(extent, out, each, x);
    } else if constexpr (std::is_same_v<From, Byte>) {
      transform<Shape, u8>(extent, out, tabulated(each), x);
    } else {
      const auto value = [&](u32 code) LOWP_LAMBDA { return from.decode(code); };
      const auto codes = [&, encode = span_encoder(target)]<class V>(V values) LOWP_LAMBDA {
        return encode(generate<V>([&](int k) LOWP_LAMBDA { return bound(values[k]); }));
      };
      transform<Shape, typename From::Bits>(extent, out, Shortcut{each, value, codes}, x);
    }
  };
  if constexpr (is_cpu<Shape> && std::is_same_v<To, Byte>) {
    // In the usual formats, NaN is a magnitude like any other, and zero has a sign.
    if (f.kind == Kind::ieee || f.kind == Kind::fn) {
      const ByteRounder rounder(f, saturate);
      const u32 to_top = 32 - from.format().width();
      const auto each = [&](auto codes) LOWP_LAMBDA {
        const auto value = from.decode(codes);
        const auto magnitude =
            value != value ? decltype(codes)(positive_nan) : rounder.magnitude(value);
        return magnitude | rounder.sign(codes << to_top);
      };
      transform<Shape, typename From::Bits>(extent, out, each, x);
      return;
    }
  }
  if (is_cpu<Shape> && !std::is_same_v<To, Byte> && !saturate) {
    run([](auto value) LOWP_LAMBDA { return value; });
  } else {
    const float top = saturate ? limit : kInfinity;
    run([&](auto value) LOWP_LAMBDA { return lowp::clamp(value, -top, top); });
  }
}

} // namespace

#define CAST_IN_SHAPE(from_tag, From, to_tag, To, shape)                                           \
  LOWP_KERNEL_##shape(cast_##from_tag##_##to_tag)(u64 extent, LOWP_ROWS_OUT(out), LOWP_ROWS_IN(x), \
                                                  u32 source, u32 target, u32 saturate) {          \
    cast<shape>(Extent(extent), LOWP_ROWS(To::Bits, out), LOWP_ROWS(From::Bits, x), From(source),  \
                To(target), saturate != 0);                                                        \
  }
#define CAST(...) LOWP_FOR_SHAPES(CAST_IN_SHAPE, __VA_ARGS__)

// A device has either Half or SoftHalf, so those two never meet.
#define CAST_FROM_FLOAT16(tag, Element)                                                            \
  CAST(tag, Element, f32, Float32)                                                                 \
  CAST(tag, Element, tag, Element) CAST(tag, Element, bf16, BFloat16) CAST(tag, Element, byte, Byte)

CAST_FROM_FLOAT16(f16, Half)
CAST_FROM_FLOAT16(soft16, SoftHalf)
LOWP_FOR_ELEMENTS(CAST, f32, Float32)
LOWP_FOR_ELEMENTS(CAST, bf16, BFloat16)
LOWP_FOR_ELEMENTS(CAST, byte, Byte)
