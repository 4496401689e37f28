// GPU: the codes of a span of numbers, none of which is NaN, in fewer instructions than one by one.
#pragma once

#include <lowp/element.hpp>
#include <lowp/rows.hpp>

namespace lowp {

/// Rounds four numbers at a time to a format of 8 bits or fewer.
class WordRounder {
public:
  LOWP_INLINE constexpr explicit WordRounder(Format f, bool saturate = false)
      : rounder_(f, saturate), unused_bits_(8 - f.width()),
        signed_zeros_(f.kind == Kind::fnuz ? 0 : ~0U) {}

  template <class V> LOWP_INLINE InWords<lane_count<V> / 4> operator()(V x) const {
    const auto word = [&](int first) LOWP_LAMBDA {
      const auto bytes = [](auto byte) LOWP_LAMBDA {
        return __builtin_bit_cast(u32, generate<Lanes<u8, 4>>(byte));
      };
      const u32 magnitudes =
          bytes([&](int k) LOWP_LAMBDA { return rounder_.magnitude(x[first + k]); });
      u32 signs = bytes([&](int k) LOWP_LAMBDA {
                    return __builtin_bit_cast(Lanes<u8, 4>, float{x[first + k]})[3];
                  }) &
                  0x80808080U;
      // Adding 127 sets the top bit of each byte that is not 0.
      signs &= (magnitudes + 0x7F7F7F7FU) | signed_zeros_;
      return magnitudes | signs >> unused_bits_;
    };
    return {
        generate<Lanes<u32, lane_count<V> / 4>>([&](int k) LOWP_LAMBDA { return word(4 * k); })};
  }

private:
  ShortRounder rounder_;
  int unused_bits_;
  u32 signed_zeros_;
};

/// A function from a span of numbers to their nearest codes.
template <class Element> LOWP_INLINE auto span_encoder(Element /*element*/) {
  return []<class V>(V x) LOWP_LAMBDA {
    constexpr int N = lane_count<V>;
    if constexpr (N == 1) {
      return Element::encode_number(x);
    } else if constexpr (std::is_same_v<Element, BFloat16>) {
      return InWords<N / 2>{generate<Lanes<u32, N / 2>>([&](int k) LOWP_LAMBDA {
        return Element::rounded(float{x[2 * k]}) >> 16 |
               (Element::rounded(float{x[2 * k + 1]}) & 0xFFFF0000U);
      })};
    } else {
      using Codes = Lanes<typename Element::Bits, N>;
      return in_words(
          generate<Codes>([&](int k) LOWP_LAMBDA { return Element::encode_number(x[k]); }));
    }
  };
}

LOWP_INLINE auto span_encoder(Byte element) { return WordRounder(element.format()); }

/// lowp::encode for a span in which NaN is rare.
template <class Element, class V> LOWP_INLINE auto encode_span(Element element, V x) {
  const auto one = [&](float value) LOWP_LAMBDA { return encode(element, value); };
  if constexpr (std::is_same_v<Element, Float32> || lane_count<V> == 1) {
    return generate<Like<u32, V>>([&](int k) LOWP_LAMBDA { return one(lane(x, k)); });
  } else {
    if (may_hold_nan(x)) [[unlikely]] {
      return in_words(lane_by_lane<Like<typename Element::Bits, V>>(one, x));
    }
    return span_encoder(element)(x);
  }
}

} // namespace lowp
