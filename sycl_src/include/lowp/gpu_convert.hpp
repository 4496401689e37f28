// A GPU's shortest conversions between float32 and a narrower format.
#pragma once

#include <lowp/format.hpp>
#include <lowp/lane_math.hpp>

namespace lowp {

/// A code that is moved to float32's lowest exponents has its subnormals where float32 has them, so
/// one multiplication by `rebias` widens every number. A GPU multiplies subnormals at full speed,
/// and a CPU does not.
class SubnormalWidener {
public:
  LOWP_INLINE constexpr explicit SubnormalWidener(Format f)
      : rebias(pow2(127 - f.bias)), shift_(8 - f.exponent_bits),
        kept_(kSignBit | f.magnitude_mask() << (23 - f.mantissa_bits)),
        largest_(as<float>(f.max_code() << (23 - f.mantissa_bits))) {}

  /// The value of the code in the top bits of `word`, divided by `rebias`. It is wrong for NaN and
  /// infinity.
  LOWP_INLINE float small(u32 word) const {
    return as<float>(as<u32>(as<i32>(word) >> shift_) & kept_);
  }

  /// The value itself, or NaN for a code past the largest.
  LOWP_INLINE float checked(u32 word) const {
    return lowp::fabs(small(word)) <= largest_ ? small(word) * rebias : kQuietNan;
  }

  float rebias;

private:
  u32 shift_;
  u32 kept_;
  float largest_;
};

/// For formats of up to 16 bits whose exponents are far fewer than float32's.
class ShortRounder {
public:
  LOWP_INLINE constexpr explicit ShortRounder(Format f, bool saturate = false)
      : dropped_(23 - f.mantissa_bits),
        overflow_(as<float>((f.overflow_code(saturate) << dropped_) +
                            (static_cast<u32>(127 - f.bias) << 23))),
        smallest_normal_(pow2(f.min_exponent())) {}

  /// The code nearest to |x|, which is not NaN, in the low 16 bits. The others hold no particular
  /// value.
  LOWP_INLINE u32 magnitude(float x) const {
    const float within = lowp::fmin(lowp::fabs(x), overflow_);
    const float power = lowp::fmax(as<float>(as<u32>(within) & kInfinityBits), smallest_normal_);
    // The sum's ulp is that of the result, so its low bits are the rounded significand.
    const u32 significand = as<u32>(lowp::fma(power, pow2(dropped_), within));
    return significand + (as<u32>(power) >> dropped_) - (as<u32>(smallest_normal_) >> dropped_);
  }

private:
  int dropped_;
  float overflow_;
  float smallest_normal_;
};

} // namespace lowp
