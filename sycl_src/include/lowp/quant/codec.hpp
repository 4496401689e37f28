// Codecs turn scaled values into codes, to nearest even and saturating, and codes into values.
#pragma once

#include <lowp/convert.hpp>

namespace lowp::quant {

class IntegerCodec {
public:
  constexpr explicit IntegerCodec(Format f)
      : mask_((1U << f.mantissa_bits) - 1),
        sign_(f.kind == Kind::signed_int ? 1U << (f.mantissa_bits - 1) : 0) {}

  /// The largest magnitude on both sides of the middle code.
  constexpr float largest() const { return static_cast<float>(mask_ >> 1); }
  constexpr float lowest_code() const { return -static_cast<float>(sign_); }
  constexpr float highest_code() const { return static_cast<float>(mask_ - sign_); }

  /// The zero point is added after rounding. NaN gets the code of 0.
  template <class F, class Z> LOWP_INLINE Like<u32, F> encode(F x, Z zero_point) const {
    // The ulp of the sum is 1, so its low bits are the rounded value in two's complement.
    constexpr float kAnchor = 0x1.8p23F;
    const F within = lowp::clamp(x != x ? F(0) : x, F(lowest_code() - zero_point),
                                 F(highest_code() - zero_point));
    return as<u32>((within + kAnchor) + zero_point) & mask_;
  }

  template <class U> LOWP_INLINE Like<float, U> decode(U codes) const {
    return to<float>(as<i32>(((codes & mask_) ^ sign_) - sign_));
  }

private:
  u32 mask_;
  u32 sign_;
};

class FloatCodec {
public:
  constexpr explicit FloatCodec(Format f) : format_(f) {}

  constexpr float largest() const { return widen(format_.max_code(), format_); }

  template <class F, class Z> LOWP_INLINE Like<u32, F> encode(F x, Z /*zero_point*/) const {
    return narrow(x, format_, true);
  }

  template <class U> LOWP_INLINE Like<float, U> decode(U codes) const {
    return widen(codes, format_);
  }

private:
  Format format_;
};

} // namespace lowp::quant
