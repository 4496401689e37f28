// q2_k to q6_k: blocks of 256, whose sub-blocks have small integer scales under the block's halves.
//
// Once the scales are rounded, the codes are chosen again to suit them. A sub-block whose scale has
// become zero keeps the codes of its search.
#pragma once

#include <lowp/ggml/search.hpp>

namespace lowp::ggml {

/// The formats whose values are d * scale * code - dmin * min. Codec is fit_affine's plan, and
/// has kTopScale and `sub_scale(scale, min)`, which narrows two integers to their stored bits.
template <class Codec, class Team, class F, int Size>
LOWP_INLINE auto encode_affine(const Team& team, const F (&x)[Size], const F (&weight)[Size]) {
  constexpr float kTopScale = Codec::kTopScale;
  const AffineFit<F> fit = fit_affine<Codec>(x, weight);
  const F top_scale = block_max(team, fit.scale);
  const F top_min = block_max(team, -fit.min);
  const auto as_steps = [&](F v, F top) LOWP_LAMBDA {
    return top > 0.0F ? as<u32>(nearest(kTopScale / top * v)) & 255U : Like<u32, F>(0);
  };
  Encoded<Like<u32, F>, Size> encoded;
  encoded.header = half_bits(top_scale / kTopScale) | half_bits(top_min / kTopScale) << 16;
  encoded.sub_scale = Codec::sub_scale(as_steps(fit.scale, top_scale), as_steps(-fit.min, top_min));

  const Scales<F> stored = Codec::scales(encoded.header);
  const F d = stored.d * to<float>(as<i32>(encoded.sub_scale & 255U));
  const F m = stored.m * to<float>(as<i32>(encoded.sub_scale >> 8));
  encoded.set_codes([&](int i) LOWP_LAMBDA {
    const F ideal = d != 0.0F ? (x[i] + m) / d : fit.inverse * (x[i] - fit.origin);
    return lowp::clamp(nearest(ideal), 0, Codec::kTop);
  });
  return encoded;
}

template <class U> LOWP_INLINE auto affine_values(U codes, Scales<float> s, u32 scale, u32 min) {
  return to<float>(as<i32>(codes)) * (s.d * to<float>(scale)) - s.m * to<float>(min);
}

/// 16 bytes with a scale in the low nibble and a minimum in the high, 2-bit codes, d, dmin.
struct q2_k : sizes::q2_k, HalfScales<80, 2> {
  using Codes = Plane<16, 2, 32>;
  static constexpr int kTop = 3, kTopScale = 15, kTrials = 16;
  static constexpr float kFirstStretch = -0.5F;
  static constexpr bool kAbsoluteError = true;

  template <int N> LOWP_INLINE static auto values(const u8* block, Scales<float> s, u32 i) {
    const u32 byte = block[i / 16];
    return affine_values(Codes::codes<N>(block, i), s, byte & 15U, byte >> 4);
  }

  /// ggml does not clamp these, so a negative scale spills into the minimum.
  template <class U> LOWP_INLINE static U sub_scale(U scale, U min) {
    return (scale & 15U) | (((scale >> 4) | min) & 15U) << 8;
  }

  template <class Team, class F>
  LOWP_INLINE static auto encode(const Team& team, const SubBlock<F, 16>& sub) {
    F weight[16];
    unrolled<16>([&](int i) LOWP_LAMBDA { weight[i] = lowp::abs(sub.x[i]); });
    return encode_affine<q2_k>(team, sub.x, weight);
  }

  template <class Staged> LOWP_INLINE static void pack(const Staged& staged) {
    Codes::pack(staged);
    staged.once([&]() LOWP_LAMBDA {
      const auto pairs = load<16>(staged.sub_scales);
      write(staged.block, to<u8>(pairs | pairs >> 4));
    });
  }
};

/// d, dmin, 12 bytes of 6-bit scales and minimums, the codes' fifth bits if any, their nibbles.
///
/// Bytes 0-3 of the twelve hold the first four scales and bytes 4-7 their minimums. The other four
/// have their low nibbles in bytes 8-11, and their top two bits above the first four.
template <int Bits> struct SixBitScales : HalfScales<0, 2> {
  using FifthBits = Plane<16, 1, 32>;
  using Nibbles = Plane<Bits == 5 ? 48 : 16, 4, 32>;
  static constexpr int kTop = (1 << Bits) - 1, kTopScale = 63, kTrials = Bits == 5 ? 16 : 21;
  static constexpr float kFirstStretch = Bits == 5 ? -0.5F : -1.0F;
  static constexpr bool kAbsoluteError = false;

  template <int N> LOWP_INLINE static auto values(const u8* block, Scales<float> s, u32 i) {
    auto codes = Nibbles::template codes<N>(block, i);
    if constexpr (Bits == 5) {
      codes |= FifthBits::codes<N>(block, i) << 4;
    }
    const u32 sub = i / 32;
    const auto six_bits = [&](int which) LOWP_LAMBDA {
      const u32 first = block[4 + 4 * which + sub % 4];
      return sub < 4 ? first & 63U : ((block[12 + sub % 4] >> (4 * which)) & 15U) | first >> 6 << 4;
    };
    return affine_values(codes, s, six_bits(0), six_bits(1));
  }

  template <class U> LOWP_INLINE static U sub_scale(U scale, U min) {
    return lowp::min(scale, 63U) | lowp::min(min, 63U) << 8;
  }

  template <class Team, class F>
  LOWP_INLINE static auto encode(const Team& team, const SubBlock<F, 32>& sub) {
    F squares(0);
    sweep<F, 32>([&](int i) LOWP_LAMBDA { squares += sub.x[i] * sub.x[i]; });
    const F rms = lowp::sqrt(squares / 32.0F);
    F weight[32];
    sweep<F, 32>([&](int i) LOWP_LAMBDA { weight[i] = rms + lowp::abs(sub.x[i]); });
    return encode_affine<SixBitScales>(team, sub.x, weight);
  }

  template <class Staged> LOWP_INLINE static void pack(const Staged& staged) {
    Nibbles::pack(staged);
    if constexpr (Bits == 5) {
      FifthBits::pack(staged, 4);
    }
    staged.once([&]() LOWP_LAMBDA {
      const Quad first = load<4>(staged.sub_scales);
      const Quad last = load<4>(staged.sub_scales + 4);
      const Quad topped = first | (last & 0x3030U) << 2;
      write(staged.block + 4, to<u8>(topped));
      write(staged.block + 8, to<u8>(topped >> 8));
      write(staged.block + 12, to<u8>((last & 15U) | last >> 8 << 4));
    });
  }
};

struct q4_k : sizes::q4_k, SixBitScales<4> {};
struct q5_k : sizes::q5_k, SixBitScales<5> {};

/// Codes for the levels [-Reach, Reach) under the step d, or `searched(i)` where d is zero.
template <int Reach, class U, class F, class Searched>
LOWP_INLINE void set_centred_codes(Encoded<U, 16>& encoded, const F (&x)[16], F d,
                                   Searched searched) {
  encoded.set_codes([&](int i) LOWP_LAMBDA {
    return lowp::clamp(nearest(d != 0.0F ? x[i] / d : searched(i)), -Reach, Reach - 1) + Reach;
  });
}

/// The codes' third bits, their low two bits, the 6-bit scales' nibbles and top two bits, d.
/// A value is d * (scale - 32) * (code - 4).
struct q3_k : sizes::q3_k, HalfScales<108> {
  using ThirdBits = Plane<0, 1, 32>;
  using LowBits = Plane<32, 2, 32>;

  template <int N> LOWP_INLINE static auto values(const u8* block, Scales<float> s, u32 i) {
    const u32 scale =
        Plane<96, 4, 8>::codes<1>(block, i / 16) | Plane<104, 2, 4>::codes<1>(block, i / 16) << 4;
    const auto codes = LowBits::codes<N>(block, i) | ThirdBits::codes<N>(block, i) << 2;
    return to<float>(as<i32>(codes) - 4) * (s.d * to<float>(as<i32>(scale) - 32));
  }

  template <class Team, class F>
  LOWP_INLINE static auto encode(const Team& team, const SubBlock<F, 16>& sub) {
    using U = Like<u32, F>;
    F levels[16];
    const F scale = refine_levels<4>(sub, levels);
    const F top = block_extreme(team, scale);
    const F inverse = -32.0F / top;
    const auto steps = lowp::clamp(as<i32>(as<u32>(nearest(inverse * scale)) << 24) >> 24, -32, 31);
    Encoded<U, 16> encoded;
    encoded.header = top != 0.0F ? half_bits(1.0F / inverse) : U(0);
    encoded.sub_scale = top != 0.0F ? as<u32>(steps + 32) : U(0);
    const F d = half_value(encoded.header) * to<float>(steps);
    set_centred_codes<4>(encoded, sub.x, d, [&](int i) LOWP_LAMBDA { return levels[i]; });
    return encoded;
  }

  template <class Staged> LOWP_INLINE static void pack(const Staged& staged) {
    LowBits::pack(staged);
    ThirdBits::pack(staged, 2);
    staged.once([&]() LOWP_LAMBDA {
      const u32* scales = staged.sub_scales;
      write(staged.block + 96, to<u8>((load<8>(scales) & 15U) | load<8>(scales + 8) << 4));
      const auto top_bits = [&](int k)
                                LOWP_LAMBDA { return load<4>(scales + 4 * k) >> 4 << 2 * k; };
      write(staged.block + 104, to<u8>(top_bits(0) | top_bits(1) | top_bits(2) | top_bits(3)));
    });
  }
};

/// The codes' nibbles, their top two bits, 16 signed scales, d. A value is d * scale * (code - 32).
struct q6_k : sizes::q6_k, HalfScales<208> {
  using Nibbles = Plane<0, 4, 64>;
  using TopBits = Plane<128, 2, 32>;

  template <int N> LOWP_INLINE static auto values(const u8* block, Scales<float> s, u32 i) {
    const auto codes = Nibbles::codes<N>(block, i) | TopBits::codes<N>(block, i) << 4;
    return to<float>(as<i32>(codes) - 32) * (s.d * to<float>(read<i8>(block + 192 + i / 16)));
  }

  /// The extreme goes to -32, then to -31.1, -31.2 and so on to -32.9.
  struct Plan {
    static constexpr int kTrials = 19;
    template <class F> LOWP_INLINE static F inverse(int t, F peak) {
      const int tenths = t == 0 ? 0 : t < 10 ? t - 10 : t - 9;
      return -(32.0F + 0.1F * static_cast<float>(tenths)) / peak;
    }
    template <class F> LOWP_INLINE static F level(F x) { return ggml::level(x, -32, 31); }
    template <class F> LOWP_INLINE static F product(F w, F x, F level) { return w * x * level; }
    template <class F> LOWP_INLINE static auto usable(F sum) { return sum != 0.0F; }
  };

  template <class Team, class F>
  LOWP_INLINE static auto encode(const Team& team, const SubBlock<F, 16>& sub) {
    using U = Like<u32, F>;
    const ScaleFit<F> fit = fit_scale<Plan>(sub);
    const F top = block_extreme(team, fit.scale);
    const auto blank = lowp::abs(top) < kNegligible;
    const F inverse = -128.0F / top;
    Encoded<U, 16> encoded;
    encoded.header = blank ? U(0) : half_bits(1.0F / inverse);
    encoded.sub_scale = blank ? U(0) : as<u32>(lowp::min(nearest(inverse * fit.scale), 127));
    const F d = half_value(encoded.header) * to<float>(as<i32>(encoded.sub_scale << 24) >> 24);
    const auto empty = blank || sub.largest < kNegligible;
    set_centred_codes<32>(encoded, sub.x, d, [&](int i) LOWP_LAMBDA {
      return empty ? F(-32) : fit.inverse * sub.x[i];
    });
    return encoded;
  }

  template <class Staged> LOWP_INLINE static void pack(const Staged& staged) {
    Nibbles::pack(staged);
    TopBits::pack(staged, 4);
    staged.once(
        [&]() LOWP_LAMBDA { write(staged.block + 192, to<u8>(load<16>(staged.sub_scales))); });
  }
};

} // namespace lowp::ggml
