// ggml's MXFP4 and NVFP4. Their codes are float4_e2m1. Like ggml, these double each code's value,
// which makes it an integer, and halve the scale.
#pragma once

#include <lowp/ggml/search.hpp>

namespace lowp::ggml {

/// The code nearest to y, which is from 0 to 6, with ties towards zero and the sign of x.
template <class F> LOWP_INLINE Like<i32, F> e2m1_code(F y, F x) {
  using I = Like<i32, F>;
  const I code = y > 0.75F ? lowp::max((as<i32>(y) + (0x1FFFFF - (126 << 23))) >> 22, 2) : I(1);
  return y > 0.25F ? code | (as<i32>(as<u32>(x) >> 28) & 8) : I(0);
}

/// An exponent byte e, nibbles. A value is e2m1 * 2^(e - 127), also for e = 255.
struct ggml_mxfp4 : sizes::ggml_mxfp4, DoubledE2m1<32>, OneStep, InPlane<Plane<1, 4, 16>> {
  using Header = u8;
  static constexpr int kHeaderAt = 0;
  static constexpr bool kHalfScales = false;
  /// The format has no NaN, so a block that held one decodes to infinities.
  static constexpr u32 kSpoiledHeader = 255, kSpoiledCode = 7;

  LOWP_INLINE static u32 header(const u8* block, u32 /*sub*/) { return block[0]; }
  template <class U> LOWP_INLINE static Scales<Like<float, U>> scales(U e) {
    return {as<float>(e < 2U ? (e + 1U) << 21 : (e - 1U) << 23), 0.0F};
  }

  /// floorf(log2f(x)) + 127 for a normal x. The n-th float below 2^k has the logarithm
  /// k - n * 2^-24 / ln 2, which rounds to k while n < 2^p * ln 2, for 2^p the power of two at or
  /// below that logarithm's magnitude.
  template <class F> LOWP_INLINE static Like<i32, F> biased_log2(F x) {
    const auto k = (as<i32>(x) >> 23) - 126;
    const F power = as<float>(as<u32>(to<float>(k > 0 ? k - 1 : -k)) & kInfinityBits);
    return (as<i32>(x) + to<i32>(power * 0.693147F)) >> 23;
  }

  template <class Team, class F>
  LOWP_INLINE static auto encode(const Team& /*team*/, const SubBlock<F, 32>& sub) {
    using I = Like<i32, F>;
    const I exponent = biased_log2(sub.largest) - 2;
    const I e = lowp::max(exponent, 0);
    // ggml's conversion of a negative exponent to a byte is undefined; such a block becomes zeros.
    const F inverse = exponent < 0 ? F(0) : pow2(127 - e);
    // With the largest exponent, 4 and 6 overflow and so are never the nearest.
    const F limit = e == 253 ? F(3) : F(6);
    Encoded<Like<u32, F>, 32> encoded;
    encoded.header = as<u32>(e);
    encoded.set_codes([&](int i) LOWP_LAMBDA {
      return e2m1_code(lowp::min(lowp::abs(sub.x[i] * inverse), limit), sub.x[i]);
    });
    return encoded;
  }

  template <class Writer, class U>
  LOWP_INLINE static void pack(const Writer& writer, const Encoded<U, 32>& encoded) {
    pack_nibbles(writer, 1, encoded);
  }
};

/// Four unsigned e4m3 scales, then 8 bytes of nibbles for each. The scale 0x7F is 0.
struct ggml_nvfp4 : sizes::ggml_nvfp4, DoubledE2m1<16>, OneStep, InPlane<Plane<4, 4, 8>> {
  static constexpr int kHeaderAt = kNoField;
  static constexpr bool kHalfScales = false;
  /// Six times the midpoint between the largest scale, 448, and the next one that it would have.
  static constexpr float kLargestHeld = 6 * 464;
  /// The format has neither NaN nor infinity, so a block that held one decodes to zeros.
  static constexpr u32 kSpoiledHeader = 0, kSpoiledCode = 0;

  /// Half the scale that a code below 0x7F stands for.
  template <class U> LOWP_INLINE static Like<float, U> halved_scale(U code) {
    if constexpr (lane_count<U> == 1) {
      // A GPU multiplies subnormals at full speed.
      return as<float>(code << 20) * 0x1p119F;
    }
    return code < 8U ? to<float>(as<i32>(code)) * 0x1p-10F : as<float>((code << 20) + (119U << 23));
  }

  /// Each sub-block has its own.
  LOWP_INLINE static u32 header(const u8* block, u32 sub) { return block[sub]; }
  template <class U> LOWP_INLINE static Scales<Like<float, U>> scales(U byte) {
    return {halved_scale(byte == 0x7FU ? U(0) : byte & 0x7FU), 0.0F};
  }

  /// ggml's rounding of a scale: ties go up, a subnormal stays one, and all from 248 on become 448.
  template <class F> LOWP_INLINE static Like<u32, F> scale_code(F scale) {
    const auto subnormal = lowp::min(to<i32>(lowp::min(scale, 1.0F) * 512.0F + 0.5F), 7);
    const auto normal = (as<i32>(scale) + ((1 << 19) - (120 << 23))) >> 20;
    return as<u32>(scale < 0x1p-6F ? subnormal : normal < 0x78 ? normal : Like<i32, F>(0x7E));
  }

  template <class Team, class F>
  LOWP_INLINE static auto encode(const Team& /*team*/, const SubBlock<F, 16>& sub) {
    using U = Like<u32, F>;
    Encoded<U, 16> encoded{};
    encoded.sub_scale = scale_code(math::quotient(sub.largest, F(6)));
    const F d = halved_scale(encoded.sub_scale);
    // ggml takes the first of the least rounded distances. Near a tie those are exact, and no
    // quotient is rounded onto one.
    const F scale = d == 0.0F ? F(1) : 2.0F * d; // the values are then below 2^-7
    const F inverse = math::quotient(F(0x1p9F), scale * 0x1p9F);
    encoded.set_codes([&](int i) LOWP_LAMBDA {
      return e2m1_code(lowp::min(math::quotient_by(lowp::fabs(sub.x[i]), scale, inverse), 6.0F),
                       sub.x[i]);
    });
    // Far past the largest scale, rounding makes several distances equal.
    if (any(sub.largest > 0x1p24F)) [[unlikely]] {
      F least[16];
      U codes[16] = {};
      sweep<F, 16>([&](int i) LOWP_LAMBDA { least[i] = lowp::abs(sub.x[i]); });
#pragma nounroll
      for (u32 k = 1; k < 8; ++k) {
        const F value = to<float>(level_of(kLevels, k)) * d;
        sweep<F, 16>([&](int i) LOWP_LAMBDA {
          const F distance = lowp::abs(value - lowp::abs(sub.x[i]));
          codes[i] = distance < least[i] ? (as<u32>(sub.x[i]) >> 28 & 8U) | k : codes[i];
          least[i] = lowp::min(least[i], distance);
        });
      }
      encoded.set_codes([&](int i) LOWP_LAMBDA { return codes[i]; });
    }
    return encoded;
  }

  template <class Staged> LOWP_INLINE static void pack(const Staged& staged) {
    staged.for_each_sub([&](u32 j, const u32* words) LOWP_LAMBDA {
      staged.block[j] = staged.sub_scales[j];
      write(staged.block + 4 + 8 * j, load<2>(words) | load<2>(words + 2) << 4);
    });
  }
};

} // namespace lowp::ggml
