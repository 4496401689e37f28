// q2_k to q6_k: blocks of 256, whose sub-blocks have small integer scales under the block's float16
// ones.
//
// Once the scales are rounded, the codes are chosen again to suit them. A sub-block whose scale has
// become zero keeps the codes of its search.
#pragma once

#include <lowp/ggml/importance.hpp>
#include <lowp/ggml/refine.hpp>

namespace lowp::ggml {

/// A sub-block's scale or minimum as a byte of steps, and the step as a half.
template <class U> struct Stepped {
  U steps;
  U step;
};

/// Without importance, the block's largest `v` gets `Top` steps.
template <int Top, class Team, class F>
LOWP_INLINE Stepped<Like<u32, F>> step_by_largest(const Team& team, F v) {
  const F top = block_max(team, v);
  return {top > 0.0F ? as<u32>(nearest(float{Top} / top * v)) & 255U : Like<u32, F>(0),
          half_bits(top / float{Top})};
}

/// With importance, the step is fitted to all the block's `v`, under the sub-blocks' total weights.
template <class Codec, class Team, class F>
LOWP_INLINE Stepped<Like<u32, F>> step_by_fit(const Team& team, F v,
                                              const F (&totals)[Team::kSubs]) {
  F all[Team::kSubs];
  F steps[Team::kSubs];
  collect(team, v, all);
  const F step = fit_steps<Codec::kTopScale>(all, totals, steps);
  const auto steps_of = [&](auto j) LOWP_LAMBDA { return as<u32>(to<i32>(choose(steps, j))); };
  return {Codec::fitted_steps(steps_of, members<Team>()), half_bits(step)};
}

/// The formats whose values are d * scale * code - dmin * min. Codec is fit_affine's plan without
/// importance, and has
///
///   kTopScale, kSpreadFactor     the largest integer scale; the factor for block_spread
///   plain_weights(x, weight)     the weights without importance
///   fitted_steps(steps_of, j)    what becomes of steps_of(j), a byte from fit_steps
///   sub_scale(scale, min)        narrows two bytes to their stored bits
template <class Codec, class Team, class F, int Size>
LOWP_INLINE auto encode_affine(const Team& team, const F (&x)[Size], const auto& guide) {
  F weight[Size];
  AffineFit<F> fit;
  Stepped<Like<u32, F>> scale;
  Stepped<Like<u32, F>> min;
  if constexpr (HasImportance<decltype(guide)>) {
    guide.weigh(x, block_spread(team, x, Codec::kSpreadFactor), weight);
    fit = fit_affine<FineAffine<Codec::kTop>>(x, weight);
    F totals[Team::kSubs];
    collect(team, sum_of(weight), totals);
    // A loop, so that one copy of the code fits the minimums and then the scales.
    scale = {};
#pragma nounroll
    for (int round = 0; round < 2; ++round) {
      min = scale;
      scale = step_by_fit<Codec>(team, round == 0 ? -fit.min : fit.scale, totals);
    }
  } else {
    Codec::plain_weights(x, weight);
    fit = fit_affine<Codec>(x, weight);
    scale = step_by_largest<Codec::kTopScale>(team, fit.scale);
    min = step_by_largest<Codec::kTopScale>(team, -fit.min);
  }
  Encoded<Like<u32, F>, Size> encoded;
  encoded.header = scale.step | min.step << 16;
  encoded.sub_scale = Codec::sub_scale(scale.steps, min.steps);

  const Scales<F> stored = Codec::scales(encoded.header);
  const F d = stored.d * to<float>(as<i32>(encoded.sub_scale & 255U));
  const F m = stored.m * to<float>(as<i32>(encoded.sub_scale >> 8));
  encoded.set_codes([&](int i) LOWP_LAMBDA {
    const F ideal = d != 0.0F ? (x[i] + m) / d : fit.inverse * (x[i] - fit.origin);
    return lowp::clamp(nearest(ideal), 0, Codec::kTop);
  });
  return encoded;
}

template <class U>
LOWP_INLINE Affine<Like<float, U>> scale_and_min(Scales<float> s, U scale, U min) {
  return {to<float>(as<i32>(scale)) * s.d, to<float>(as<i32>(min)) * -s.m};
}

/// 16 bytes with a scale in the low nibble and a minimum in the high, 2-bit codes, d, dmin.
struct q2_k : sizes::q2_k, HalfScales<80, 2>, IntegersAndMins<0, 3, 16> {
  using Codes = Plane<16, 2, 32>;
  static constexpr int kTop = 3, kTopScale = 15, kTrials = 16;
  static constexpr float kFirstStretch = -0.5F, kStretch = 0.1F, kSpreadFactor = 1;
  static constexpr bool kAbsoluteError = true;

  template <int N> LOWP_INLINE static auto codes(auto words, const u8* block, u32 i, const u8*) {
    return Codes::codes<N>(words, block, i);
  }
  LOWP_INLINE static void set_code(u8* block, u32 i, u32 code) { Codes::set(block, i, code); }

  template <class U>
  LOWP_INLINE static auto affine(auto /*words*/, const u8* block, Scales<float> s, U sub) {
    const U byte = byte_at(block, sub);
    return scale_and_min(s, byte & 15U, byte >> 4);
  }

  /// ggml does not clamp these, so a negative scale spills into the minimum.
  template <class U> LOWP_INLINE static U sub_scale(U scale, U min) {
    return (scale & 15U) | (((scale >> 4) | min) & 15U) << 8;
  }

  template <class Steps, class U> LOWP_INLINE static U fitted_steps(Steps steps_of, U j) {
    return steps_of(j);
  }

  template <class F> LOWP_INLINE static void plain_weights(const F (&x)[16], F (&weight)[16]) {
    unrolled<16>([&](int i) LOWP_LAMBDA { weight[i] = lowp::abs(x[i]); });
  }

  template <class Team, class F>
  LOWP_INLINE static auto encode(const Team& team, const SubBlock<F, 16>& sub, const auto& guide) {
    return encode_affine<q2_k>(team, sub.x, guide);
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
template <int Bits>
struct SixBitScales : HalfScales<0, 2>, IntegersAndMins<0, (1 << Bits) - 1, 32> {
  /// Sub-blocks with the same parity lie in the same nibble of their bytes.
  static constexpr u32 kSubsApart = 2;
  using FifthBits = Plane<16, 1, 32>;
  using Nibbles = Plane<Bits == 5 ? 48 : 16, 4, 32>;
  static constexpr int kTop = (1 << Bits) - 1, kTopScale = 63, kTrials = Bits == 5 ? 16 : 21;
  static constexpr float kFirstStretch = Bits == 5 ? -0.5F : -1.0F, kStretch = 0.1F;
  static constexpr float kSpreadFactor = 2;
  static constexpr bool kAbsoluteError = false;

  template <int N> LOWP_INLINE static auto codes(auto words, const u8* block, u32 i, const u8*) {
    const auto low = Nibbles::template codes<N>(words, block, i);
    return Bits == 5 ? low | FifthBits::codes<N, 4>(words, block, i) : low;
  }
  LOWP_INLINE static void set_code(u8* block, u32 i, u32 code) {
    Nibbles::set(block, i, code);
    if constexpr (Bits == 5) {
      FifthBits::set(block, i, code >> 4);
    }
  }

  template <class U>
  LOWP_INLINE static auto affine(auto words, const u8* block, Scales<float> s, U sub) {
    const Quad head = words.template at<4>(block);
    if constexpr (lane_count<U> == 8) {
      // All the scales, and then all the minimums: their low four bits, and their top two.
      using Both = Lanes<u32, 16>;
      const Both low =
          head.s1111333322223333 >> Both{0, 8, 16, 24, 0, 8, 16, 24, 0, 8, 16, 24, 4, 12, 20, 28};
      const Both top =
          head.s1111111122222222 >> Both{0, 8, 16, 24, 2, 10, 18, 26, 0, 8, 16, 24, 2, 10, 18, 26};
      const auto both = to<float>(as<i32>((low & 15U) | (top & 48U)));
      return Affine<Lanes<float, 8>>{both.lo * s.d, both.hi * -s.m};
    } else {
      const auto six_bits = [&](u32 which) LOWP_LAMBDA -> U {
        // Four scales, or four minimums, in the bytes of a word.
        const u32 first = head[1 + which];
        const u32 four =
            sub >= 4U ? (head[3] >> 4 * which & 15 * kEachByte) | (first >> 2 & 48 * kEachByte)
                      : first & 63 * kEachByte;
        return four >> sub % 4U * 8U & 63U;
      };
      return scale_and_min(s, six_bits(0), six_bits(1));
    }
  }

  template <class U> LOWP_INLINE static U sub_scale(U scale, U min) {
    return lowp::min(scale, 63U) | lowp::min(min, 63U) << 8;
  }

  /// For q4_k ggml does not clamp these, so a negative one among the first four spills into the top
  /// bits of the fourth after it.
  template <class Steps, class U> LOWP_INLINE static U fitted_steps(Steps steps_of, U j) {
    if constexpr (Bits == 5) {
      return steps_of(j);
    } else {
      return (steps_of(j) & 63U) | (j >= 4U ? steps_of(j - 4U) >> 6 << 4 : U(0));
    }
  }

  template <class F> LOWP_INLINE static void plain_weights(const F (&x)[32], F (&weight)[32]) {
    F squares(0);
    sweep<F, 32>([&](int i) LOWP_LAMBDA { squares += x[i] * x[i]; });
    const F rms = lowp::sqrt(squares / 32.0F);
    sweep<F, 32>([&](int i) LOWP_LAMBDA { weight[i] = rms + lowp::abs(x[i]); });
  }

  template <class Team, class F>
  LOWP_INLINE static auto encode(const Team& team, const SubBlock<F, 32>& sub, const auto& guide) {
    return encode_affine<SixBitScales>(team, sub.x, guide);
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
struct q3_k : sizes::q3_k, HalfScales<108>, Integers<0, 7, 4, 16> {
  using ThirdBits = Plane<0, 1, 32>;
  using LowBits = Plane<32, 2, 32>;

  template <int N> LOWP_INLINE static auto codes(auto words, const u8* block, u32 i, const u8*) {
    return LowBits::codes<N>(words, block, i) | ThirdBits::codes<N, 2>(words, block, i);
  }
  LOWP_INLINE static void set_code(u8* block, u32 i, u32 code) {
    LowBits::set(block, i, code);
    ThirdBits::set(block, i, code >> 2);
  }

  template <class U>
  LOWP_INLINE static Affine<Like<float, U>> affine(auto /*words*/, const u8* block, Scales<float> s,
                                                   U sub) {
    // The block's last 16 bytes have the scales' nibbles from 2 on, and their top bits from 10 on.
    const U low = (byte_at(block + 94, 2U + sub % 8U) >> (sub / 8U * 4U)) & 15U;
    const U high = (byte_at(block + 94, 10U + sub % 4U) >> (sub / 4U * 2U)) & 3U;
    return {to<float>(as<i32>(low | high << 4) - 32) * s.d};
  }

  // Each of these two gives the levels of its search, the header and the integer scale.

  template <class Team, class F, class U>
  LOWP_INLINE static void search_plainly(const Team& team, const SubBlock<F, 16>& sub,
                                         F (&levels)[16], Encoded<U, 16>& encoded) {
    const F scale = refine_levels<4>(sub, levels);
    const F top = block_extreme(team, scale);
    const F inverse = -32.0F / top;
    const auto steps = lowp::clamp(as<i32>(as<u32>(nearest(inverse * scale)) << 24) >> 24, -32, 31);
    encoded.header = top != 0.0F ? half_bits(1.0F / inverse) : U(0);
    encoded.sub_scale = top != 0.0F ? as<u32>(steps + 32) : U(0);
  }

  /// The block's scales are fitted as the values of a sub-block are.
  template <class Team, class F, class U>
  LOWP_INLINE static void search_with_importance(const Team& team, const SubBlock<F, 16>& sub,
                                                 const auto& guide, F (&levels)[16],
                                                 Encoded<U, 16>& encoded) {
    F weight[16];
    guide.weigh(sub.x, block_spread(team, sub.x, 2), weight);
    const ScaleFit<F> fit = fit_scale<EvenLevels<4>>(sub, weight);
    sweep<F, 16>([&](int i) LOWP_LAMBDA { levels[i] = EvenLevels<4>::level_of(fit, sub, i); });

    SubBlock<F, 16> scales;
    F totals[16];
    collect(team, fit.scale, scales.x);
    collect(team, sum_of(weight), totals);
    scales.largest = 0;
    sweep<F, 16>([&](int j) LOWP_LAMBDA {
      scales.largest = lowp::max(scales.largest, lowp::abs(scales.x[j]));
    });
    const ScaleFit<F> block = fit_scale_together<EvenLevels<32>>(team, scales, totals);
    const F steps = EvenLevels<32>::level(block.inverse * fit.scale);
    encoded.header = half_bits(block.scale);
    encoded.sub_scale = scales.largest < kNegligible ? U(0) : as<u32>(to<i32>(steps) + 32);
  }

  template <class Team, class F>
  LOWP_INLINE static auto encode(const Team& team, const SubBlock<F, 16>& sub, const auto& guide) {
    F levels[16];
    Encoded<Like<u32, F>, 16> encoded;
    if constexpr (HasImportance<decltype(guide)>) {
      search_with_importance(team, sub, guide, levels, encoded);
    } else {
      search_plainly(team, sub, levels, encoded);
    }
    const F d = half_value(encoded.header) * to<float>(as<i32>(encoded.sub_scale) - 32);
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
struct q6_k : sizes::q6_k, HalfScales<208>, Integers<0, 63, 32, 16> {
  using Nibbles = Plane<0, 4, 64>;
  using TopBits = Plane<128, 2, 32>;

  template <int N> LOWP_INLINE static auto codes(auto words, const u8* block, u32 i, const u8*) {
    return Nibbles::codes<N>(words, block, i) | TopBits::codes<N, 4>(words, block, i);
  }
  LOWP_INLINE static void set_code(u8* block, u32 i, u32 code) {
    Nibbles::set(block, i, code);
    TopBits::set(block, i, code >> 4);
  }

  template <class U>
  LOWP_INLINE static Affine<Like<float, U>> affine(auto /*words*/, const u8* block, Scales<float> s,
                                                   U sub) {
    return {to<float>(as<i8>(to<u8>(byte_at(block + 192, sub)))) * s.d};
  }

  template <class Team, class F>
  LOWP_INLINE static auto encode(const Team& team, const SubBlock<F, 16>& sub, const auto& guide) {
    using U = Like<u32, F>;
    F weight[16];
    if constexpr (HasImportance<decltype(guide)>) {
      guide.read_importance(weight);
    } else {
      unrolled<16>([&](int i) LOWP_LAMBDA { weight[i] = sub.x[i] * sub.x[i]; });
    }
    const ScaleFit<F> fit = fit_scale<EvenLevels<32>>(sub, weight);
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
