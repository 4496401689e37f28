// std::numeric_limits for the narrow floats, derived from each Format. Include <lowp/types.hpp>.
#pragma once

#include <lowp/round.hpp>

#include <limits>

namespace lowp {

template <const Format& F> class Narrow;

namespace detail {

/// floor(log10(2^n * fraction)) for a fraction in [1, 2] whose log2 is `log2_q16` / 2^16.
constexpr int floor_log10(int n, int log2_q16 = 0) {
  constexpr i64 kLog10Of2Q32 = 1292913986;
  return static_cast<int>(((n * i64{65536} + log2_q16) * kLog10Of2Q32) >> 48);
}

/// log2 of the largest value's significand, times 2^16: one bit for each squaring.
constexpr int log2_of_max_significand_q16(Format f) {
  const u64 one = u64{1} << f.mantissa_bits;
  u64 significand_q30 = (one | (f.max_code() & (one - 1))) << (30 - f.mantissa_bits);
  int log2_q16 = 0;
  for (int bit = 0; bit < 16; ++bit) {
    significand_q30 = significand_q30 * significand_q30 >> 30;
    const auto carry = static_cast<int>(significand_q30 >> 31);
    log2_q16 = 2 * log2_q16 + carry;
    significand_q30 >>= carry;
  }
  return log2_q16;
}

} // namespace detail
} // namespace lowp

/// A value that the format lacks is T{}, as the standard has it; the has_ members tell.
template <const lowp::Format& F> class std::numeric_limits<lowp::Narrow<F>> {
  using T = lowp::Narrow<F>;
  static constexpr T code(lowp::u32 bits) {
    return T::from_bits(static_cast<typename T::bits_type>(bits));
  }
  static constexpr bool kHasSubnormals = F.mantissa_bits > 0;

public:
  static constexpr bool is_specialized = true;
  static constexpr bool is_signed = F.has_sign_bit();
  static constexpr bool is_integer = false;
  static constexpr bool is_exact = false;
  static constexpr bool has_infinity = F.has_infinity();
  static constexpr bool has_quiet_NaN = F.has_nan();
  static constexpr bool has_signaling_NaN = F.width() > 8;
  static constexpr std::float_denorm_style has_denorm =
      kHasSubnormals ? std::denorm_present : std::denorm_absent;
  static constexpr bool has_denorm_loss = kHasSubnormals;
  static constexpr std::float_round_style round_style = std::round_to_nearest;
  static constexpr bool is_iec559 = F.exponent_bits == 5 && F.mantissa_bits == 10;
  static constexpr bool is_bounded = true;
  static constexpr bool is_modulo = false;
  static constexpr bool traps = false;
  static constexpr bool tinyness_before = false;

  static constexpr int radix = 2;
  static constexpr int digits = F.mantissa_bits + 1;
  static constexpr int digits10 = lowp::detail::floor_log10(digits - 1);
  static constexpr int max_digits10 = lowp::detail::floor_log10(digits) + 2;
  static constexpr int min_exponent = F.min_exponent() + 1;
  static constexpr int max_exponent = F.max_exponent() + 1;
  static constexpr int min_exponent10 = -lowp::detail::floor_log10(-F.min_exponent());
  static constexpr int max_exponent10 =
      lowp::detail::floor_log10(F.max_exponent(), lowp::detail::log2_of_max_significand_q16(F));

  static constexpr T min() noexcept { return code(kHasSubnormals ? 1U << F.mantissa_bits : 0); }
  static constexpr T max() noexcept { return code(F.max_code()); }
  static constexpr T lowest() noexcept {
    return code(is_signed ? F.sign_mask() | F.max_code() : 0);
  }
  static constexpr T epsilon() noexcept { return lowp::pow2(-F.mantissa_bits); }
  static constexpr T round_error() noexcept { return 0.5F; }
  static constexpr T denorm_min() noexcept { return code(kHasSubnormals ? 1 : 0); }
  static constexpr T infinity() noexcept { return code(has_infinity ? F.max_code() + 1 : 0); }
  static constexpr T quiet_NaN() noexcept { return code(has_quiet_NaN ? F.nan_code() : 0); }
  static constexpr T signaling_NaN() noexcept {
    return code(has_signaling_NaN ? F.max_code() + 1 + (1U << F.mantissa_bits >> 2) : 0);
  }
};
