// The arithmetic of each Scaling: from extremes to a scale, and with that from values to codes and
// back.
#pragma once

#include <lowp/divide.hpp>
#include <lowp/element.hpp>
#include <lowp/quant/codec.hpp>
#include <lowp/quant/extremes.hpp>
#include <lowp/quant/packed.hpp>

/// `extra` holds the zero points, or nvfp4's tensor scale. `element` is the format of the codes.
#define LOWP_SCHEME_ARGUMENTS                                                                      \
  LOWP_OUT(scales), LOWP_OUT(extra), lowp::u32 element, lowp::u32 options

namespace lowp::quant {

struct Options {
  Scaling scaling;
  ScaleMode mode;
  bool has_zero_point;
  bool symmetric;
  /// Whether codes narrower than a byte take a byte each.
  bool unpacked;
  /// Whether a scaled format stores its scales in 16 bits, and if so, whether as bfloat16.
  bool short_scales;
  bool bfloat16_scales;
  /// Whether an integer's scale takes the sign that gives the largest magnitude the lowest code.
  /// That needs the extremes of both sides, so `symmetric` is false.
  bool signed_scales;

  /// From bit 0: two bits of scaling, two of mode, then the flags.
  constexpr explicit Options(u32 word)
      : scaling(static_cast<Scaling>(word & 3U)), mode(static_cast<ScaleMode>((word >> 2) & 3U)),
        has_zero_point((word & 16U) != 0), symmetric((word & 32U) != 0),
        unpacked((word & 64U) != 0), short_scales((word & 128U) != 0),
        bfloat16_scales((word & 256U) != 0), signed_scales((word & 512U) != 0) {}
};

/// A scale and a zero point as they are stored, but that a scale of 16 bits is widened to float32.
template <class U> struct ScaleCodes {
  U scale;
  U zero_point;
};

/// A value is divided by `factor` under Scaling::scaled, and multiplied by it under the others.
template <class F> struct Encoding {
  F factor;
  F zero_point;
  /// GPU: the usual_reciprocal of a factor that divides.
  F inverse = 0;
  /// GPU: whether the values have been looked at. `inverse` is then NaN if one is not finite.
  bool is_checked = false;
  template <int N> LOWP_INLINE Encoding<Lanes<F, N>> in_lanes() const {
    return {factor, zero_point, inverse};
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
  const F residual = lowp::fma(lowp::fabs(a), lowp::abs(b) * boost, -(lowp::fabs(product) * boost));
  const U truncated = residual < 0.0F ? as<u32>(product) - 1U : as<u32>(product);
  return as<float>(lowp::fabs(residual) > 0.0F ? truncated | 1U : truncated);
}

template <class Codec> class Scheme {
  static constexpr bool kInteger = std::is_same_v<Codec, IntegerCodec>;
  static constexpr u32 kMxNan = 255;
  static constexpr Format kBlockScale = formats::float8_e4m3fn;
  /// An mxint8 code counts 64ths.
  static constexpr int kMxFractionBits = kInteger ? 6 : 0;

public:
  LOWP_INLINE Scheme(char* scales, char* extra, Format format, Options options)
      : scales_(scales), extra_(extra), format_(format), options_(options), codec_(format),
        tensor_scale_(is_nvfp4() ? *pointer_to<float>(extra) : 1.0F),
        scale_widener_(is_nvfp4()                ? kBlockScale
                       : !options.short_scales   ? formats::float32
                       : options.bfloat16_scales ? formats::bfloat16
                                                 : formats::float16) {}

  LOWP_INLINE bool symmetric() const { return !kInteger || options_.symmetric; }

  /// The width is chosen among constants, so that the compiler drops the widths that this codec
  /// never has.
  LOWP_INLINE Packed packed(u8* data) const {
    const int width = options_.unpacked ? 8 : format_.width();
    return {data, width == 8 ? 8 : width == 4 ? 4 : kInteger ? 16 : 6};
  }

  template <class U> LOWP_INLINE ScaleCodes<U> choose(Extremes<U> extremes) const {
    if (options_.scaling == Scaling::mx) {
      return {choose_mx(extremes.above), 0};
    }
    if (is_nvfp4()) {
      const auto scale = math::divide(as<float>(extremes.above), 6.0F, tensor_scale_);
      return {narrow(lowp::max(scale, 0x1p-6F), kBlockScale, true), 0};
    }
    if (kInteger && options_.signed_scales) {
      return choose_signed(extremes);
    }
    return choose_scaled(extremes);
  }

  template <class S, class U> LOWP_INLINE void store(S span, ScaleCodes<U> stored) const {
    if (has_byte_scales()) {
      put(pointer_to<u8>(scales_), span, stored.scale);
      return;
    }
    if (options_.short_scales) {
      put(pointer_to<u16>(scales_), span, shortened(as<float>(stored.scale)));
    } else {
      put(pointer_to<u32>(scales_), span, stored.scale);
    }
    if (has_zero_point() && format_.width() == 16) {
      put(pointer_to<u16>(extra_), span, stored.zero_point);
    } else if (has_zero_point()) {
      put(pointer_to<u8>(extra_), span, stored.zero_point);
    }
  }

  template <class S> LOWP_INLINE ScaleCodes<Lanes<u32, S::lanes>> load(S span) const {
    if (has_byte_scales()) {
      return {get(pointer_to<u8>(scales_), span), 0};
    }
    const auto scale = options_.short_scales ? as<u32>(widened(get(pointer_to<u16>(scales_), span)))
                                             : get(pointer_to<u32>(scales_), span);
    return {scale, load_zero_point(span)};
  }

  template <class U> LOWP_INLINE Encoding<Like<float, U>> encoding(ScaleCodes<U> stored) const {
    using F = Like<float, U>;
    if (options_.scaling == Scaling::mx) {
      // The reciprocal of 2^127 is a subnormal.
      const U bits = stored.scale == 254U ? U(1U << 22) : (254U - stored.scale) << 23;
      return {stored.scale == kMxNan ? F(kQuietNan) : as<float>(bits), 0};
    }
    if (is_nvfp4()) {
      const F factor = math::divide(F(1), tensor_scale_, widen(stored.scale, kBlockScale));
      return {factor < kInfinity ? factor : F(0), 0};
    }
    const F scale = as<float>(stored.scale);
    const F size = kInteger ? lowp::abs(scale) : scale;
    const F inverse =
        generate<F>([&](int k) LOWP_LAMBDA { return math::usual_reciprocal(lane(size, k)); });
    return {scale, zero_point(stored), kInteger ? lowp::copysign(inverse, scale) : inverse};
  }

  /// The codes of a span. With `noise`, which is uniform over its 32 bits, rounding is stochastic.
  template <class F, class G, class... Noise>
  LOWP_INLINE auto encode(F x, Encoding<G> by, Noise... noise) const {
    if constexpr (lane_count<F> != kGpuLanes) {
      return encode_any(x, by, noise...);
    } else {
      // Where quotient_by is not exact, the quotient is below 2^-52, and any rounding makes it 0.
      const F scaled =
          divides() ? math::quotient_by(x, by.factor, by.inverse) : times_factor(x, by);
      if (by.is_checked ? may_hold_nan(by.inverse) : may_hold_nan(scaled)) [[unlikely]] {
        const auto one = [&](float value, float factor, float zero_point,
                             auto... bits) LOWP_LAMBDA {
          return encode_any(value, Encoding<float>{factor, zero_point}, bits...);
        };
        const auto codes = lane_by_lane<Like<u32, F>>(one, x, by.factor, by.zero_point, noise...);
        if constexpr (kInteger) {
          return codes;
        } else {
          return in_words(to<u8>(codes));
        }
      }
      return codec_.encode_numbers(rounded(scaled, noise...), by.zero_point);
    }
  }

  template <class U> LOWP_INLINE Decoding<Like<float, U>> decoding(ScaleCodes<U> stored) const {
    using F = Like<float, U>;
    if (options_.scaling == Scaling::mx) {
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

  /// GPU: decoding(load(one_at(index))) with no branch on the type of the scale, for a product's
  /// inner loop. An infinite scale becomes NaN.
  LOWP_INLINE Decoding<float> quick_decoding(u32 index) const {
    if (options_.scaling == Scaling::mx) {
      return decoding(load(one_at(index)));
    }
    if (is_nvfp4()) {
      return {0, scale_widener_.checked(u32{pointer_to<u8>(scales_)[index]} << 24), tensor_scale_};
    }
    // A scale of 16 bits is read twice, and the widener drops the lower copy.
    const u32 second = options_.short_scales ? 0 : 1;
    const u16* const halves = pointer_to<u16>(scales_) + (index << second);
    const float scale = scale_widener_.checked(u32{halves[second]} << 16 | halves[0]);
    return {zero_point(ScaleCodes<u32>{0, load_zero_point(one_at(index))}), 1, scale};
  }

  /// The values of `codes`, rounded to nearest or to odd.
  template <class U, class G>
  LOWP_INLINE Like<float, U> decode(U codes, Decoding<G> by, bool to_odd = false) const {
    return times_scale(unscaled(codes), by, to_odd);
  }

  /// The two steps of `decode`.
  template <class U> LOWP_INLINE Like<float, U> unscaled(U codes) const {
    return codec_.decode(codes);
  }
  template <class F, class G>
  LOWP_INLINE F times_scale(F value, Decoding<G> by, bool to_odd) const {
    const F exact =
        kInteger ? lowp::fma(value, by.exact, -by.zero_point * by.exact) : value * by.exact;
    // A product with a power of two is exact already.
    const bool direct = !to_odd || options_.scaling == Scaling::mx;
    return direct ? exact * by.scale : product_to_odd(exact, F(by.scale));
  }

  /// Whether float32 holds every value exactly: 9 bits of an integer times 11 of a scale.
  LOWP_INLINE bool has_exact_values() const {
    return kInteger && options_.short_scales && format_.width() <= 8;
  }

private:
  LOWP_INLINE bool is_nvfp4() const { return !kInteger && options_.scaling == Scaling::nvfp4; }
  LOWP_INLINE bool has_byte_scales() const { return options_.scaling == Scaling::mx || is_nvfp4(); }
  LOWP_INLINE bool has_zero_point() const { return kInteger && options_.has_zero_point; }

  template <class S> LOWP_INLINE Lanes<u32, S::lanes> load_zero_point(S span) const {
    if (!has_zero_point()) {
      return 0;
    }
    return format_.width() == 16 ? get(pointer_to<u16>(extra_), span)
                                 : get(pointer_to<u8>(extra_), span);
  }

  template <class U> LOWP_INLINE Like<float, U> zero_point(ScaleCodes<U> stored) const {
    return kInteger ? codec_.decode(stored.zero_point) : Like<float, U>(0);
  }

  LOWP_INLINE bool divides() const { return options_.scaling == Scaling::scaled; }

  template <class F, class G> LOWP_INLINE static F times_factor(F x, Encoding<G> by) {
    return x * by.factor * pow2(kMxFractionBits);
  }

  /// `scaled` itself, if the codec is to round it to nearest.
  template <class F, class... Noise> LOWP_INLINE F rounded(F scaled, Noise... noise) const {
    if constexpr (sizeof...(noise) == 0) {
      return scaled;
    } else {
      return round_stochastically(codec_, scaled, noise...);
    }
  }

  template <class F, class G, class... Noise>
  LOWP_INLINE Like<u32, F> encode_any(F x, Encoding<G> by, Noise... noise) const {
    if (divides()) {
      return codec_.encode(rounded(x / by.factor, noise...), by.zero_point);
    }
    return codec_.encode(rounded(times_factor(x, by), noise...), 0.0F);
  }

  /// Between float32 and the codes of a scale of 16 bits.
  template <class F> LOWP_INLINE Like<u32, F> shortened(F scale) const {
    return options_.bfloat16_scales ? lowp::encode(BFloat16(), scale)
                                    : lowp::encode(SoftHalf(), scale);
  }
  template <class U> LOWP_INLINE Like<float, U> widened(U codes) const {
    return options_.bfloat16_scales ? BFloat16::decode(codes) : SoftHalf::decode(codes);
  }

  /// The scale that covers `range` in so many steps. NaN or infinity among the values makes it NaN,
  /// and so does a scale past its type's range.
  template <class F> LOWP_INLINE F scale_for(F range, F steps) const {
    F scale = math::divide(range, steps);
    scale = scale == 0.0F ? F(1) : scale;
    if (options_.short_scales) {
      // One that would round to zero becomes the smallest of its type.
      scale = widened(lowp::max(shortened(scale), 1U));
    }
    return scale < kInfinity ? scale : F(kQuietNan);
  }

  template <class U> LOWP_INLINE ScaleCodes<U> choose_signed(Extremes<U> extremes) const {
    using F = Like<float, U>;
    const F range = as<float>(lowp::max(extremes.above, extremes.below));
    const F size = scale_for(range, F(codec_.largest() + 1.0F));
    const F with_sign = extremes.above > extremes.below ? -size : size;
    return {as<u32>(size < kInfinity ? with_sign : size), 0};
  }

  template <class U> LOWP_INLINE ScaleCodes<U> choose_scaled(Extremes<U> extremes) const {
    using F = Like<float, U>;
    const F below = as<float>(extremes.below);
    F range = as<float>(extremes.above);
    F steps = codec_.largest() * (options_.scaling == Scaling::nvfp4_tensor ? 448.0F : 1.0F);
    if (!symmetric()) {
      // Halving both sides keeps the quotient when the range passes float32's.
      const F half = range + below < kInfinity ? F(1) : F(0.5F);
      range = range * half + below * half;
      steps = (2.0F * steps + 1.0F) * half;
    }
    const F scale = scale_for(range, steps);
    if constexpr (kInteger) {
      const F middle = codec_.highest_code() - codec_.largest();
      const F zero_point = symmetric() ? middle : codec_.lowest_code() + math::divide(below, scale);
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
      const auto ratio =
          math::divide(as<float>(largest), codec_.largest() * pow2(-kMxFractionBits));
      const auto tiny = ratio < 0x1p-126F;
      const U bits = as<u32>(tiny ? ratio * 0x1p64F : ratio);
      exponent = as<i32>(bits >> 23) - (tiny ? I(64) : I(0));
      const auto whole = to<float>(exponent - 127);
      const auto fraction = to<float>(as<i32>(bits & kMantissa)) * 0x1.715476p-23F;
      exponent = whole + fraction > whole ? exponent + 1 : exponent;
    } else {
      const int fraction_bits = kInteger ? kMxFractionBits : format_.mantissa_bits;
      const u32 carry = options_.mode == ScaleMode::ceil   ? kMantissa
                        : options_.mode == ScaleMode::even ? 1U << (22 - fraction_bits)
                                                           : 0;
      exponent = as<i32>((largest + carry) >> 23) - (kInteger ? 0 : format_.max_exponent());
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
  Format format_;
  Options options_;
  Codec codec_;
  float tensor_scale_;
  SubnormalWidener scale_widener_;
};

/// The scheme, with constants in place of the options that are the same for every format of this
/// Scaling, so that the compiler can fold them.
template <Scaling Fixed, class Codec, bool MayBeSigned = true>
LOWP_INLINE Scheme<Codec> scheme_of(char* scales, char* extra, u32 element, u32 word) {
  Options options(word);
  options.scaling = Fixed;
  options.unpacked = false;
  options.signed_scales &= MayBeSigned && Fixed == Scaling::scaled;
  options.symmetric |= Fixed != Scaling::scaled;
  if constexpr (Fixed == Scaling::nvfp4) {
    return {scales, extra, formats::float4_e2m1fn, options};
  } else if constexpr (Fixed == Scaling::mx && std::is_same_v<Codec, IntegerCodec>) {
    return {scales, extra, {0, 8, 0, Kind::signed_int}, options};
  } else {
    return {scales, extra, Format::unpack(element), options};
  }
}

} // namespace lowp::quant

// Calls M(..., tag, Codec) for each codec.
#define LOWP_FOR_CODECS(M, ...)                                                                    \
  M(__VA_ARGS__, integer, lowp::quant::IntegerCodec) M(__VA_ARGS__, float, lowp::quant::FloatCodec)
#define LOWP_SCHEME(Codec)                                                                         \
  lowp::quant::Scheme<Codec>(LOWP_AT(char, scales), LOWP_AT(char, extra),                          \
                             lowp::Format::unpack(element), lowp::quant::Options(options))
#define LOWP_FIXED_SCHEME(scaling, ...)                                                            \
  lowp::quant::scheme_of<lowp::Scaling::scaling, __VA_ARGS__>(                                     \
      LOWP_AT(char, scales), LOWP_AT(char, extra), element, options)
