// The description of a number format, from which its codes and limits follow.
#pragma once

#include <lowp/constants.hpp>

namespace lowp {

/// From the top: sign, exponent, mantissa. A code narrower than a byte is in the byte's low bits.
struct Format {
  int exponent_bits;
  int mantissa_bits;
  int bias;
  Kind kind;

  /// As a kernel argument: kind in bits 0-3, exponent bits in 4-7, mantissa bits in 8-15, then
  /// bias.
  LOWP_INLINE static constexpr Format unpack(u32 word) {
    return {static_cast<int>((word >> 4) & 15U), static_cast<int>((word >> 8) & 255U),
            static_cast<int>(word >> 16), static_cast<Kind>(word & 15U)};
  }

  LOWP_INLINE constexpr bool is_integer() const { return kind >= Kind::signed_int; }
  LOWP_INLINE constexpr bool has_sign_bit() const { return kind < Kind::scale; }
  LOWP_INLINE constexpr bool has_infinity() const { return kind == Kind::ieee; }
  LOWP_INLINE constexpr bool has_nan() const { return kind != Kind::finite && !is_integer(); }
  LOWP_INLINE constexpr int width() const {
    return exponent_bits + mantissa_bits + (has_sign_bit() ? 1 : 0);
  }

  /// The exponent of the smallest normal value.
  LOWP_INLINE constexpr int min_exponent() const { return kind == Kind::scale ? -bias : 1 - bias; }
  /// The exponent of the largest finite value.
  LOWP_INLINE constexpr int max_exponent() const {
    return (1 << exponent_bits) - 1 - bias - (kind == Kind::ieee || kind == Kind::scale ? 1 : 0);
  }

  // Codes of floating-point formats, in an unsigned type that is wide enough.

  template <class U = u32> LOWP_INLINE constexpr U magnitude_mask() const {
    return (U{1} << (exponent_bits + mantissa_bits)) - 1;
  }
  template <class U = u32> LOWP_INLINE constexpr U sign_mask() const {
    return has_sign_bit() ? magnitude_mask<U>() + 1 : 0;
  }
  template <class U = u32> LOWP_INLINE constexpr U max_code() const {
    const U reserved = kind == Kind::ieee                        ? U{1} << mantissa_bits
                       : kind == Kind::fn || kind == Kind::scale ? 1
                                                                 : 0;
    return magnitude_mask<U>() - reserved;
  }
  /// What too large a magnitude becomes: infinity, else NaN, else the largest finite value.
  template <class U = u32> LOWP_INLINE constexpr U overflow_code(bool saturate) const {
    return max_code<U>() + (saturate || kind == Kind::finite ? 0 : 1);
  }
  /// What NaN is written as. A format without NaN gets the zero of the opposite sign, as in
  /// ml_dtypes.
  template <class U = u32> LOWP_INLINE constexpr U nan_code(bool negative = false) const {
    if (kind == Kind::fnuz || kind == Kind::finite) {
      return kind == Kind::finite && negative ? 0 : sign_mask<U>();
    }
    const U code = width() > 8 ? max_code<U>() + 1 + (U{1} << (mantissa_bits - 1)) //
                               : magnitude_mask<U>();
    return negative ? code | sign_mask<U>() : code;
  }
};

namespace formats {
#define LOWP_FORMAT(name, exponent_bits, mantissa_bits, bias, kind)                                \
  inline constexpr Format name{exponent_bits, mantissa_bits, bias, Kind::kind};
#include <lowp/formats.def>
LOWP_FORMAT(float32, 8, 23, 127, ieee)
LOWP_FORMAT(float64, 11, 52, 1023, ieee)
#undef LOWP_FORMAT
} // namespace formats

} // namespace lowp
