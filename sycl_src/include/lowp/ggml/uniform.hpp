// q4_0, q4_1, q5_0, q5_1 and q8_0: 32 evenly spaced codes under one scale.
#pragma once

#include <lowp/ggml/importance.hpp>

namespace lowp::ggml {

/// Codes of 4 or 5 bits from byte `At` on: a word of fifth bits, if any, then the nibbles.
template <int At, int Bits> struct SmallCodes : OneStep {
  static constexpr int kNibblesAt = Bits == 5 ? At + 4 : At;
  static constexpr int kTop = (1 << Bits) - 1;

  template <int N> LOWP_INLINE static auto codes(auto words, const u8* block, u32 i, const u8*) {
    const auto low = Plane<kNibblesAt, 4, 16>::template codes<N>(words, block, i);
    return Bits == 5 ? low | Plane<At, 1, 1>::template codes<N, 4>(words, block, i) : low;
  }
  LOWP_INLINE static void set_code(u8* block, u32 i, u32 code) {
    Plane<kNibblesAt, 4, 16>::set(block, i, code);
    if constexpr (Bits == 5) {
      Plane<At, 1, 1>::set(block, i, code >> 4);
    }
  }

  template <class Writer, class U>
  LOWP_INLINE static void pack(const Writer& writer, const Encoded<U, 32>& encoded) {
    if constexpr (Bits == 5) {
      U fifth_bits(0);
      unrolled<8>([&](int k) LOWP_LAMBDA {
        // The product has the four bytes' low bits side by side at its top.
        fifth_bits |= (((encoded.words[k] >> 4) & kEachByte) * 0x10204080U) >> 28 << (4 * k);
      });
      writer.template put<u32>(At, fifth_bits);
    }
    pack_nibbles(writer, kNibblesAt, encoded);
  }
};

/// d, codes. A value is (code - middle) * d, and the block's extreme gets code 0.
template <int Bits>
struct Centred : HalfScales<0>,
                 SmallCodes<2, Bits>,
                 Integers<0, (1 << Bits) - 1, 1 << (Bits - 1), 32> {
  using Codes = SmallCodes<2, Bits>;
  static constexpr int kMiddle = 1 << (Bits - 1);

  template <class Team, class F>
  LOWP_INLINE static auto encode(const Team& /*team*/, const SubBlock<F, 32>& sub) {
    const F d = extreme(sub) * (-1.0F / kMiddle);
    const F inverse = finite_reciprocal(d);
    // Where the reciprocal overflows, ggml on x86 ends up with code 0.
    const F offset = inverse == 0.0F && d != 0.0F ? F(0) : F(kMiddle + 0.5F);
    Encoded<Like<u32, F>, 32> encoded;
    encoded.header = half_bits(d);
    encoded.set_codes([&](int i) LOWP_LAMBDA {
      return lowp::min(to<i32>(sub.x[i] * inverse + offset), Codes::kTop);
    });
    return encoded;
  }

  /// With importance, d is searched for, under weights that depend on the whole row.
  template <class Team, class F>
  LOWP_INLINE static auto encode(const Team& /*team*/, const SubBlock<F, 32>& sub,
                                 const Guide<Team, true>& guide) {
    using Levels = EvenLevels<kMiddle>;
    F weight[32];
    guide.weigh(sub.x, guide.row_mean_square(32), weight);
    const ScaleFit<F> fit = fit_scale<Levels>(sub, weight);
    Encoded<Like<u32, F>, 32> encoded;
    encoded.header = half_bits(fit.scale);
    encoded.set_codes([&](int i)
                          LOWP_LAMBDA { return to<i32>(Levels::level_of(fit, sub, i)) + kMiddle; });
    return encoded;
  }
};

/// d, m, codes. A value is code * d + m.
template <int Bits>
struct Shifted : HalfScales<0, 2>, SmallCodes<4, Bits>, IntegersAndMins<0, (1 << Bits) - 1, 32> {
  using Codes = SmallCodes<4, Bits>;

  template <class Team, class F>
  LOWP_INLINE static auto encode(const Team& /*team*/, const SubBlock<F, 32>& sub) {
    const Range<F> range = range_of(sub.x);
    const F d = math::divide(range.high - range.low, float{Codes::kTop});
    const F inverse = finite_reciprocal(d);
    // A range that overflows would give infinity times 0.
    const F origin = d < kInfinity ? range.low : F(0);
    Encoded<Like<u32, F>, 32> encoded;
    encoded.header = half_bits(d) | half_bits(range.low) << 16;
    encoded.set_codes([&](int i)
                          LOWP_LAMBDA { return to<i32>((sub.x[i] - origin) * inverse + 0.5F); });
    return encoded;
  }

  /// With importance, d and m are searched for, under weights that depend on the whole row.
  template <class Team, class F>
  LOWP_INLINE static auto encode(const Team& /*team*/, const SubBlock<F, 32>& sub,
                                 const Guide<Team, true>& guide) {
    F weight[32];
    guide.weigh(sub.x, guide.row_mean_square(32), weight);
    const AffineFit<F> fit = fit_affine<FineAffine<Codes::kTop>>(sub.x, weight);
    Encoded<Like<u32, F>, 32> encoded;
    encoded.header = half_bits(fit.scale) | half_bits(fit.min) << 16;
    encoded.set_codes([&](int i) LOWP_LAMBDA {
      return lowp::clamp(nearest(fit.inverse * (sub.x[i] - fit.origin)), 0, Codes::kTop);
    });
    return encoded;
  }
};

struct q4_0 : sizes::q4_0, Centred<4> {};
struct q5_0 : sizes::q5_0, Centred<5> {};
struct q4_1 : sizes::q4_1, Shifted<4> {};
struct q5_1 : sizes::q5_1, Shifted<5> {};

/// d, signed bytes. A value is byte * d.
struct q8_0 : sizes::q8_0,
              HalfScales<0>,
              OneStep,
              InPlane<Plane<2, 8, 32>>,
              Integers<-128, 127, 0, 32> {
  template <class Team, class F>
  LOWP_INLINE static auto encode(const Team& /*team*/, const SubBlock<F, 32>& sub) {
    const F d = math::divide(sub.largest, 127.0F);
    const F inverse = finite_reciprocal(d);
    Encoded<Like<u32, F>, 32> encoded;
    encoded.header = half_bits(d);
    encoded.set_codes([&](int i) LOWP_LAMBDA { return round_away(sub.x[i] * inverse) & 255; });
    return encoded;
  }

  template <class Writer, class U>
  LOWP_INLINE static void pack(const Writer& writer, const Encoded<U, 32>& encoded) {
    writer.put_quad(2, encoded.words);
    writer.put_quad(18, encoded.words + 4);
  }
};

} // namespace lowp::ggml
