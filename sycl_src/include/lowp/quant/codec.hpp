// Codecs turn scaled values into codes, to nearest even and saturating, and codes into values.
#pragma once

#include <lowp/encode_span.hpp>

namespace lowp::quant {

class IntegerCodec {
  /// The ulp of a sum with this is 1, so its low bits are the rounded value in two's complement.
  static constexpr float kAnchor = 0x1.8p23F;

public:
  constexpr explicit IntegerCodec(Format f)
      : mask_((1U << f.mantissa_bits) - 1),
        sign_(f.kind == Kind::signed_int ? 1U << (f.mantissa_bits - 1) : 0) {}

  /// How far the codes reach both above and below the middle one: 127 for int8 and uint8.
  constexpr float largest() const { return static_cast<float>(mask_ >> 1); }
  constexpr float lowest_code() const { return -static_cast<float>(sign_); }
  constexpr float highest_code() const { return static_cast<float>(mask_ - sign_); }

  /// The distance between the values on either side of `magnitude`.
  template <class F> LOWP_INLINE F step_at(F /*magnitude*/) const { return 1; }

  /// The zero point is added after rounding. NaN gets the code of 0.
  template <class F, class Z> LOWP_INLINE Like<u32, F> encode(F x, Z zero_point) const {
    const F within = lowp::clamp(x != x ? F(0) : x, F(lowest_code() - zero_point),
                                 F(highest_code() - zero_point));
    return as<u32>((within + kAnchor) + zero_point) & mask_;
  }

  /// GPU: the same for a span without NaN. The bits above a code hold no particular value.
  template <class F, class Z> LOWP_INLINE Like<u32, F> encode_numbers(F x, Z zero_point) const {
    return generate<Like<u32, F>>([&](int k) LOWP_LAMBDA {
      const float sum = (x[k] + kAnchor) + lane(zero_point, k);
      return as<u32>(
          lowp::fmin(lowp::fmax(sum, kAnchor + lowest_code()), kAnchor + highest_code()));
    });
  }

  template <class U> LOWP_INLINE Like<float, U> decode(U codes) const {
    return to<float>(as<i32>(((codes & mask_) ^ sign_) - sign_));
  }

private:
  u32 mask_;
  u32 sign_;
};

/// For formats of 8 bits or fewer.
class FloatCodec {
public:
  LOWP_INLINE constexpr explicit FloatCodec(Format f)
      : converter_(f), rounder_(f, true), word_rounder_(f, true), nan_code_(f.nan_code()),
        largest_(converter_.widen(f.max_code())) {}

  constexpr float largest() const { return largest_; }

  template <class F> LOWP_INLINE F step_at(F magnitude) const {
    return rounder_.step_at(magnitude);
  }

  template <class F, class Z> LOWP_INLINE Like<u32, F> encode(F x, Z /*zero_point*/) const {
    return x != x ? Like<u32, F>(nan_code_) : rounder_.code(x);
  }
  template <class F, class Z> LOWP_INLINE auto encode_numbers(F x, Z /*zero_point*/) const {
    return word_rounder_(x);
  }

  template <class U> LOWP_INLINE Like<float, U> decode(U codes) const {
    return converter_.widen(codes);
  }

private:
  Converter converter_;
  ByteRounder rounder_;
  WordRounder word_rounder_;
  u32 nan_code_;
  float largest_;
};

/// One of the codec's two values around `x`, by the rule of lp.cast: the one further from zero if
/// the way to it that `x` has covered, as a fraction of 2^32, exceeds `noise`. Saturating is left
/// to `encode`.
template <class Codec, class F>
LOWP_INLINE F round_stochastically(const Codec& codec, F x, Like<u32, F> noise) {
  // This is past every codec's range, and keeps infinity out of the conversions.
  constexpr float kFar = 0x1p20F;
  const F magnitude = lowp::abs(x) < kFar ? lowp::abs(x) : F(kFar);
  const F step = codec.step_at(magnitude);
  // The step is a power of two, and this is its reciprocal.
  const F steps = magnitude * as<float>(0x7F000000U - as<u32>(step));
  const F whole = to<float>(to<i32>(steps));
  const F rounded = (to<u32>((steps - whole) * 0x1p32F) > noise ? whole + 1.0F : whole) * step;
  return x != x ? x : as<float>(as<u32>(rounded) | (as<u32>(x) & kSignBit));
}

} // namespace lowp::quant
