// iq4_nl and iq4_xs: nibbles that pick one of 16 unevenly spaced levels.
#pragma once

#include <lowp/ggml/importance.hpp>

namespace lowp::ggml {

/// The levels, and fit_scale's plan for them.
struct UnevenLevels {
  static constexpr i8 kLevels[16] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                     1,    13,   25,  38,  53,  69,  89,  113};

  /// result(k) for the level k nearest to x, ties upwards. ggml compares two distances, which are
  /// exact near every midpoint, so comparing with the midpoint is the same.
  template <class F, class Result> LOWP_INLINE static auto pick(F x, Result result) {
    auto picked = result(15);
    unrolled<15>([&](int step) LOWP_LAMBDA {
      const int k = 14 - step;
      picked = x < 0.5F * static_cast<float>(kLevels[k] + kLevels[k + 1]) ? result(k) : picked;
    });
    return picked;
  }

  template <class U, class F>
  LOWP_INLINE static void set_codes(Encoded<U, 32>& encoded, const F (&x)[32], F d) {
    const F inverse = reciprocal(d);
    U codes[32];
    sweep<F, 32>([&](int i)
                     LOWP_LAMBDA { codes[i] = pick(inverse * x[i], [](int k) { return U(k); }); });
    encoded.set_codes([&](int i) LOWP_LAMBDA { return codes[i]; });
  }

  /// The trials scale the extreme value to 127, then to -134, -133 and so on to -120.
  static constexpr int kTrials = 16;
  static constexpr bool kLevelLast = false;
  template <class F> LOWP_INLINE static F inverse(int t, F peak) {
    return t == 0 ? 1.0F / (peak / 127.0F) : static_cast<float>(t - 135) / peak;
  }
  template <class F> LOWP_INLINE static F level(F x) {
    return pick(x, [](int k) { return F(kLevels[k]); });
  }
  template <class F> LOWP_INLINE static auto usable(F sum) { return sum > 0.0F; }

  template <class Team, class F>
  LOWP_INLINE static F best_scale(const Team& team, const SubBlock<F, 32>& sub, const auto& guide) {
    F weight[32];
    usual_weights(team, guide, sub.x, 2, weight);
    return fit_scale<UnevenLevels>(sub, weight).scale;
  }
};

struct UnevenIntegers : Integers<-127, 113, 0, 32> {
  static constexpr auto& kLevels = UnevenLevels::kLevels;
};

/// d, nibbles. A value is d * level.
struct iq4_nl : sizes::iq4_nl, HalfScales<0>, OneStep, InPlane<Plane<2, 4, 16>>, UnevenIntegers {
  template <class Team, class F>
  LOWP_INLINE static auto encode(const Team& team, const SubBlock<F, 32>& sub, const auto& guide) {
    const F d = UnevenLevels::best_scale(team, sub, guide);
    Encoded<Like<u32, F>, 32> encoded;
    encoded.header = half_bits(d);
    UnevenLevels::set_codes(encoded, sub.x, d);
    return encoded;
  }

  template <class Writer, class U>
  LOWP_INLINE static void pack(const Writer& writer, const Encoded<U, 32>& encoded) {
    pack_nibbles(writer, 2, encoded);
  }
};

/// d, the top two bits of eight 6-bit scales, their nibbles, the codes. A value is
/// d * (scale - 32) * level.
struct iq4_xs : sizes::iq4_xs, HalfScales<0>, UnevenIntegers {
  using Codes = Plane<8, 4, 16>;

  template <int N> LOWP_INLINE static auto codes(auto words, const u8* block, u32 i, const u8*) {
    return Codes::codes<N>(words, block, i);
  }
  LOWP_INLINE static void set_code(u8* block, u32 i, u32 code) { Codes::set(block, i, code); }

  template <class U>
  LOWP_INLINE static Affine<Like<float, U>> affine(auto words, const u8* block, Scales<float> s,
                                                   U sub) {
    const auto head = words.template at<2>(block);
    const U low = (U(head[1]) >> sub * 4U) & 15U;
    const U high = (U(head[0]) >> (16U + sub * 2U)) & 3U;
    return {to<float>(as<i32>(low | high << 4) - 32) * s.d};
  }

  template <class Team, class F>
  LOWP_INLINE static auto encode(const Team& team, const SubBlock<F, 32>& sub, const auto& guide) {
    const F scale = UnevenLevels::best_scale(team, sub, guide);
    const F d = block_extreme(team, scale) / -32.0F;
    const auto steps = lowp::clamp(nearest(reciprocal(d) * scale), -32, 31);
    Encoded<Like<u32, F>, 32> encoded;
    encoded.header = half_bits(d);
    encoded.sub_scale = as<u32>(steps + 32);
    UnevenLevels::set_codes(encoded, sub.x, d * to<float>(steps));
    return encoded;
  }

  template <class Staged> LOWP_INLINE static void pack(const Staged& staged) {
    Codes::pack(staged);
    staged.once([&]() LOWP_LAMBDA {
      u32 top_bits = 0;
      u32 nibbles = 0;
      unrolled<kSubs>([&](int j) LOWP_LAMBDA {
        top_bits |= staged.sub_scales[j] >> 4 << 2 * j;
        nibbles |= (staged.sub_scales[j] & 15U) << 4 * j;
      });
      write(staged.block + 2, static_cast<u16>(top_bits));
      write(staged.block + 4, nibbles);
    });
  }
};

} // namespace lowp::ggml
