// Each family's arithmetic: from extremes to a scale, and with that from values to codes and back.
#pragma once

#include <lowp/element.hpp>
#include <lowp/quant/codec.hpp>
#include <lowp/quant/extremes.hpp>
#include <lowp/quant/packed.hpp>

/// `extra` holds the zero points, or nvfp4's tensor scale.
#define LOWP_SCHEME_ARGUMENTS                                                                      \
  LOWP_OUT(scales), LOWP_OUT(extra), lowp::u32 element, lowp::u32 options

namespace lowp::quant {

enum class Family : u8 {
  scaled,       ///< float32 scales and optional zero points, as in ONNX
  mx,           ///< e8m0 scales
  nvfp4,        ///< e4m3 scales under a tensor scale
  nvfp4_tensor, ///< that tensor scale itself
};
enum class ScaleMode : u8 { floor, ceil, even, rceil };

struct Options {
  Family family;
  ScaleMode mode;
  bool has_zero_point;
  bool symmetric;
  /// Whether codes narrower than a byte take a byte each.
  bool unpacked;

  /// From bit 0: two bits of family, two of mode, then the flags.
  constexpr explicit Options(u32 word)
      : family(static_cast<Family>(word & 3U)), mode(static_cast<ScaleMode>((word >> 2) & 3U)),
        has_zero_point((word & 16U) != 0), symmetric((word & 32U) != 0),
        unpacked((word & 64U) != 0) {}
};

/// A scale and a zero point as they are stored.
template <class U> struct Stored {
  U scale;
  U zero_point;
};

/// A value is divided by `factor` in the scaled family, and multiplied by it in the others.
template <class F> struct Encoding {
  F factor;
  F zero_point;
  template <int N> LOWP_INLINE Encoding<Lanes<F, N>> in_lanes() const {
    return {factor, zero_point};
  }
};

/// The value is (code - zero_point) * exact * scale, of which only the last product can round.
template <class F> struct Decoding {
  F zero_point;
  F exact;
  F scale;
  template <int N> LOWP_INLINE Decoding<Lanes<F, N>> in_lanes() const {
    return {zero_point, exact, scale};
  }
};

/// a * b rounded to odd, so that rounding it again to 16 bits rounds the exact product once.
template <class F> LOWP_INLINE F product_to_odd(F a, F b) {
  using U = Like<u32, F>;
  const F product = a * b;
  // The residual of a tiny product would underflow.
  const F boost = lowp::abs(b) < 1.0F ? F(0x1p40F) : F(1);
  const F residual = lowp::fma(lowp::abs(a), lowp::abs(b) * boost, -(lowp::abs(product) * boost));
  const U truncated = residual < 0.0F ? as<u32>(product) - 1U : as<u32>(product);
  return as<float>(residual < 0.0F || residual > 0.0F ? truncated | 1U : truncated);
}

template <class Codec> class Scheme {
  static constexpr bool kInteger = std::is_same_v<Codec, IntegerCodec>;
  static constexpr u32 kMxNan = 255;
  static constexpr Format kBlockScale = formats::float8_e4m3fn;
  /// An mxint8 code counts 64ths.
  static constexpr int kMxFractionBits = kInteger ? 6 : 0;

public:
  LOWP_INLINE Scheme(char* scales, char* extra, Format element, Options options)
      : scales_(scales), extra_(extra), element_(element), options_(options), codec_(element),
        tensor_scale_(is_nvfp4() ? *pointer_to<float>(extra) : 1.0F) {}

  LOWP_INLINE bool symmetric() const { return !kInteger || options_.symmetric; }

  /// Spelt out, so that a kernel has no code for the widths that its codec lacks.
  LOWP_INLINE Packed packed(u8* data) const {
    const int width = options_.unpacked ? 8 : element_.width();
    return {data, width == 8 ? 8 : width == 4 ? 4 : kInteger ? 16 : 6};
  }

  template <class U> LOWP_INLINE Stored<U> choose(Extremes<U> extremes) const {
    if (options_.family == Family::mx) {
      return {choose_mx(extremes.above), 0};
    }
    if (is_nvfp4()) {
      const auto scale = as<float>(extremes.above) / 6.0F / tensor_scale_;
      return {narrow(lowp::max(scale, 0x1p-6F), kBlockScale, true), 0};
    }
    return choose_scaled(extremes);
  }

  template <class S, class U> LOWP_INLINE void store(S span, Stored<U> stored) const {
    if (has_byte_scales()) {
      put(pointer_to<u8>(scales_), span, stored.scale);
      return;
    }
    put(pointer_to<u32>(scales_), span, stored.scale);
    if (has_zero_point() && element_.width() == 16) {
      put(pointer_to<u16>(extra_), span, stored.zero_point);
    } else if (has_zero_point()) {
      put(pointer_to<u8>(extra_), span, stored.zero_point);
    }
  }

  template <class S> LOWP_INLINE Stored<Lanes<u32, S::lanes>> load(S span) const {
    if (has_byte_scales()) {
      return {get(pointer_to<u8>(scales_), span), 0};
    }
    const auto scale = get(pointer_to<u32>(scales_), span);
    if (!has_zero_point()) {
      return {scale, 0};
    }
    return {scale, element_.width() == 16 ? get(pointer_to<u16>(extra_), span)
                                          : get(pointer_to<u8>(extra_), span)};
  }

  template <class U> LOWP_INLINE Encoding<Like<float, U>> encoding(Stored<U> stored) const {
    using F = Like<float, U>;
    if (options_.family == Family::mx) {
      // The reciprocal of 2^127 is a subnormal.
      const U bits = stored.scale == 254U ? U(1U << 22) : (254U - stored.scale) << 23;
      return {stored.scale == kMxNan ? F(kQuietNan) : as<float>(bits), 0};
    }
    if (is_nvfp4()) {
      const F factor = (1.0F / tensor_scale_) / widen(stored.scale, kBlockScale);
      return {factor < kInfinity ? factor : F(0), 0};
    }
    return {as<float>(stored.scale), zero_point(stored)};
  }

  template <class F, class G> LOWP_INLINE Like<u32, F> encode(F x, Encoding<G> by) const {
    if (options_.family == Family::scaled) {
      return codec_.encode(x / by.factor, by.zero_point);
    }
    return codec_.encode(x * by.factor * pow2(kMxFractionBits), 0.0F);
  }

  template <class U> LOWP_INLINE Decoding<Like<float, U>> decoding(Stored<U> stored) const {
    using F = Like<float, U>;
    if (options_.family == Family::mx) {
      // 2^-127, the scale of a block of zeros, is split in two: a subnormal factor is slow.
      const F scale = as<float>(lowp::max(stored.scale, 1U) << 23);
      const F half = stored.scale == 0U ? F(0.5F) : F(1);
      return {0, half * pow2(-kMxFractionBits), stored.scale == kMxNan ? F(kQuietNan) : scale};
    }
    if (is_nvfp4()) {
      return {0, widen(stored.scale, kBlockScale), tensor_scale_};
    }
    return {zero_point(stored), 1, as<float>(stored.scale)};
  }

  /// The codes of `Element` that are nearest to the values of `codes`.
  template <class Element, class U, class G> LOWP_INLINE U decode(U codes, Decoding<G> by) const {
    using F = Like<float, U>;
    const F value = codec_.decode(codes);
    const F exact = (kInteger ? value - by.zero_point : value) * by.exact;
    // A product with a power of two is exact already.
    const bool direct = std::is_same_v<Element, Float32> || options_.family == Family::mx;
    return lowp::encode(Element(), direct ? exact * by.scale : product_to_odd(exact, F(by.scale)));
  }

private:
  LOWP_INLINE bool is_nvfp4() const { return !kInteger && options_.family == Family::nvfp4; }
  LOWP_INLINE bool has_byte_scales() const { return options_.family == Family::mx || is_nvfp4(); }
  LOWP_INLINE bool has_zero_point() const { return kInteger && options_.has_zero_point; }

  template <class U> LOWP_INLINE Like<float, U> zero_point(Stored<U> stored) const {
    return kInteger ? codec_.decode(stored.zero_point) : Like<float, U>(0);
  }

  /// NaN or infinity among the values makes the scale NaN.
  template <class U> LOWP_INLINE Stored<U> choose_scaled(Extremes<U> extremes) const {
    using F = Like<float, U>;
    const F below = as<float>(extremes.below);
    F range = as<float>(extremes.above);
    F steps = codec_.largest() * (options_.family == Family::nvfp4_tensor ? 448.0F : 1.0F);
    if (!symmetric()) {
      // Halving both sides keeps the quotient when the range passes float32's.
      const F half = range + below < kInfinity ? F(1) : F(0.5F);
      range = range * half + below * half;
      steps = (2.0F * steps + 1.0F) * half;
    }
    F scale = range / steps;
    scale = scale == 0.0F ? F(1) : scale;
    scale = scale < kInfinity ? scale : F(kQuietNan);
    if constexpr (kInteger) {
      const F middle = codec_.highest_code() - codec_.largest();
      const F zero_point = symmetric() ? middle : codec_.lowest_code() + below / scale;
      return {as<u32>(scale), codec_.encode(zero_point, 0.0F)};
    } else {
      return {as<u32>(scale), 0};
    }
  }

  template <class U> LOWP_INLINE U choose_mx(U largest) const {
    using I = Like<i32, U>;
    constexpr u32 kMantissa = (1U << 23) - 1;
    I exponent;
    if (options_.mode == ScaleMode::rceil) {
      // ceil(log2(ratio)) with the logarithm rounded to float32 first, as torchao has it: a ratio
      // a few ulps above a power of two stays at that power. Near one, log2(1 + f) is f log2(e).
      const auto ratio = as<float>(largest) / (codec_.largest() * pow2(-kMxFractionBits));
      const auto tiny = ratio < 0x1p-126F;
      const U bits = as<u32>(tiny ? ratio * 0x1p64F : ratio);
      exponent = as<i32>(bits >> 23) - (tiny ? I(64) : I(0));
      const auto whole = to<float>(exponent - 127);
      const auto fraction = to<float>(as<i32>(bits & kMantissa)) * 0x1.715476p-23F;
      exponent = whole + fraction > whole ? exponent + 1 : exponent;
    } else {
      const int fraction_bits = kInteger ? kMxFractionBits : element_.mantissa_bits;
      const u32 carry = options_.mode == ScaleMode::ceil   ? kMantissa
                        : options_.mode == ScaleMode::even ? 1U << (22 - fraction_bits)
                                                           : 0;
      exponent = as<i32>((largest + carry) >> 23) - (kInteger ? 0 : element_.max_exponent());
      if constexpr (kInteger) {
        // Only mxint8 has a scale that tells subnormals apart. They reach 2^-127 at half of 2^-126.
        const u32 subnormal_carry = options_.mode == ScaleMode::ceil ? kMantissa >> 1 : carry >> 1;
        exponent = largest <= kMantissa ? as<i32>((largest + subnormal_carry) >> 23) : exponent;
      }
    }
    return largest >= kInfinityBits ? U(kMxNan) : as<u32>(lowp::clamp(exponent, 0, 254));
  }

  char* scales_;
  char* extra_;
  Format element_;
  Options options_;
  Codec codec_;
  float tensor_scale_;
};

} // namespace lowp::quant

// Calls M(..., tag, Codec) for each codec.
#define LOWP_FOR_CODECS(M, ...)                                                                    \
  M(__VA_ARGS__, integer, lowp::quant::IntegerCodec) M(__VA_ARGS__, float, lowp::quant::FloatCodec)
// Calls M(..., tag, Element) for each type that is quantized from and dequantized to.
#define LOWP_FOR_VALUES(M, ...) M(__VA_ARGS__, f32, lowp::Float32) LOWP_FOR_16_BIT(M, __VA_ARGS__)
#define LOWP_SCHEME(Codec)                                                                         \
  lowp::quant::Scheme<Codec>(LOWP_AT(char, scales), LOWP_AT(char, extra),                          \
                             lowp::Format::unpack(element), lowp::quant::Options(options))
