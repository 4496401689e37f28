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

/// For formats of 8 bits or fewer. It holds what `narrow` and `widen` would derive from the format
/// in each turn of a loop that has branches.
class FloatCodec {
public:
  constexpr explicit FloatCodec(Format f)
      : dropped_(23 - f.mantissa_bits), sign_shift_(32 - f.width()), sign_(f.sign_mask()),
        max_code_(f.max_code()), nan_code_(f.nan_code()),
        infinity_code_(f.has_infinity() ? f.max_code() + 1 : ~0U),
        unsigned_code_(f.kind == Kind::fnuz ? 0 : ~0U), largest_(widen(f.max_code(), f)),
        smallest_normal_(as<u32>(pow2(f.min_exponent()))),
        smallest_(pow2(f.min_exponent() - f.mantissa_bits)) {}

  constexpr float largest() const { return largest_; }

  template <class F, class Z> LOWP_INLINE Like<u32, F> encode(F x, Z /*zero_point*/) const {
    using U = Like<u32, F>;
    const U magnitude = lowp::min(as<u32>(x) & ~kSignBit, as<u32>(largest_));
    // Adding a number with the ulp of the result leaves the rounded significand in the low bits.
    // Those start from an even number, which takes the bias out of the exponent added next.
    const U power = lowp::max(magnitude, smallest_normal_) & kInfinityBits;
    const U anchor = power + ((dropped_ << 23) + (-(smallest_normal_ >> dropped_) & 0xFFU));
    const U code =
        (as<u32>(as<float>(magnitude) + as<float>(anchor)) + (power >> dropped_)) & 0xFFU;
    const U with_sign =
        code == unsigned_code_ ? code : code | ((as<u32>(x) >> sign_shift_) & sign_);
    return x != x ? U(nan_code_) : with_sign;
  }

  template <class U> LOWP_INLINE Like<float, U> decode(U codes) const {
    const U magnitude = codes & (sign_ - 1);
    const U normal = (magnitude << dropped_) + (smallest_normal_ - (1U << 23));
    const U subnormal = as<u32>(to<float>(as<i32>(magnitude)) * smallest_);
    U bits = as<i32>(normal) < as<i32>(smallest_normal_) ? subnormal : normal;
    bits = as<i32>(magnitude) > as<i32>(max_code_) ? U(kQuietNanBits) : bits;
    bits = magnitude == infinity_code_ ? U(kInfinityBits) : bits;
    bits = codes == (sign_ | unsigned_code_) ? U(kQuietNanBits) : bits;
    return as<float>(bits | ((codes << sign_shift_) & kSignBit));
  }

private:
  u32 dropped_;
  u32 sign_shift_;
  u32 sign_;
  u32 max_code_;
  u32 nan_code_;
  u32 infinity_code_; ///< no code, if there is no infinity
  u32 unsigned_code_; ///< the magnitude that takes no sign: 0 if -0 is NaN, else none
  float largest_;
  u32 smallest_normal_; ///< as the bits of a float32
  float smallest_;
};

} // namespace lowp::quant
