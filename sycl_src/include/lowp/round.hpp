// The general conversion: any format to any other, in integer arithmetic, with one rounding.
//
// A code is unpacked to sign, exponent and significand, and that is packed into the target. `U` is
// lanes of u32, or of u64 where either format has 64 bits.
#pragma once

#include <lowp/format.hpp>

namespace lowp {

template <class U> struct Unpacked {
  using Bits = Lane<U>;
  using Signed = std::make_signed_t<Bits>;
  using I = Like<Signed, U>;
  static constexpr int kWidth = 8 * sizeof(Bits);
  // Zero, infinity and NaN are exponents far outside every format's range.
  static constexpr Signed kZero = -(1 << 20);
  static constexpr Signed kInfinite = 1 << 20;
  static constexpr Signed kNan = 1 << 21;

  U negative;    ///< 0 or 1
  I exponent;    ///< of the leading one
  U significand; ///< the leading one is its top bit
};

/// The value integer * 2^exponent.
template <class U, class I>
LOWP_INLINE constexpr Unpacked<U> normalize(U negative, U integer, I exponent) {
  using X = Unpacked<U>;
  exponent += X::kWidth - 1;
  if constexpr (lane_count<U> == 1) {
    const int zeros = X::kWidth == 32 ? __builtin_clz(static_cast<u32>(integer | 1U))
                                      : __builtin_clzll(integer | 1U);
    return {negative, integer == 0 ? I(X::kZero) : exponent - zeros, integer << zeros};
  }
#ifdef __clang__
#pragma unroll
#endif
  for (int step = X::kWidth / 2; step > 0; step /= 2) {
    const auto short_of_top = (integer >> (X::kWidth - step)) == 0;
    integer = short_of_top ? integer << step : integer;
    exponent = short_of_top ? exponent - step : exponent;
  }
  return {negative, integer == 0 ? I(X::kZero) : exponent, integer};
}

template <class U> LOWP_INLINE constexpr Unpacked<U> unpack(U codes, Format f) {
  using X = Unpacked<U>;
  using Bits = typename X::Bits;
  using Signed = typename X::Signed;
  using I = typename X::I;
  if (f.is_integer()) {
    const Bits mask = ~Bits{0} >> (X::kWidth - f.width());
    const U negative = (codes >> (f.width() - 1)) & Bits{f.kind == Kind::signed_int};
    return normalize(negative, ((codes ^ -negative) + negative) & mask, I(0));
  }
  const U magnitude = codes & f.magnitude_mask<Bits>();
  // Subnormals share the exponent of the smallest normal, and lack its leading one.
  const Bits first_normal = f.kind == Kind::scale ? 0 : 1;
  const U field = lowp::max(magnitude >> f.mantissa_bits, first_normal);
  X x = normalize((codes & f.sign_mask<Bits>()) != 0 ? U(1) : U(0),
                  magnitude - ((field - Bits{1}) << f.mantissa_bits),
                  as<Signed>(field) - (f.bias + f.mantissa_bits));
  const Bits last_number = f.max_code<Bits>() + (f.has_infinity() ? 1 : 0);
  x.exponent = magnitude > f.max_code<Bits>() ? I(X::kInfinite) : x.exponent;
  x.exponent = magnitude > last_number ? I(X::kNan) : x.exponent;
  if (f.kind == Kind::fnuz) {
    x.exponent = codes == f.sign_mask<Bits>() ? I(X::kNan) : x.exponent;
  }
  return x;
}

/// Truncates and saturates. NaN gives 0.
template <class U> LOWP_INLINE constexpr U pack_integer(Unpacked<U> x, Format f) {
  using X = Unpacked<U>;
  using Bits = typename X::Bits;
  const Bits mask = ~Bits{0} >> (X::kWidth - f.width());
  const U limit = f.kind == Kind::signed_int ? x.negative + (mask >> 1) //
                                             : (x.negative - Bits{1}) & mask;
  const U shift = as<Bits>((X::kWidth - 1) - lowp::clamp(x.exponent, 0, X::kWidth - 1));
  U magnitude = x.exponent >= X::kWidth ? limit : lowp::min(x.significand >> shift, limit);
  magnitude = x.exponent < 0 || x.exponent == X::kNan ? U(0) : magnitude;
  return ((magnitude ^ -x.negative) + x.negative) & mask;
}

/// `noise` is uniform over all of U's bits, and is read by stochastic rounding only.
template <class U>
LOWP_INLINE constexpr U pack_float(Unpacked<U> x, Format f, Rounding rounding, bool saturate,
                                   U noise) {
  using X = Unpacked<U>;
  using Bits = typename X::Bits;
  constexpr int kLast = X::kWidth - 1;
  constexpr Bits kHalf = Bits{1} << kLast;

  const auto exponent = lowp::clamp(x.exponent, f.min_exponent(), f.max_exponent());
  const auto dropped = lowp::max(exponent - x.exponent, 0) + (kLast - f.mantissa_bits);
  // `kept` counts whole ulps, and `rest` is what remains, as a fraction of 2^kWidth.
  const U shift = as<Bits>(dropped) & Bits{kLast};
  const U shifted = x.significand >> shift;
  const U kept = dropped > kLast ? U(0) : shifted;
  U rest = dropped > kLast ? shifted : x.significand << (-shift & Bits{kLast});
  rest = dropped >= 2 * X::kWidth ? U(0) : rest;

  const U threshold = rounding == Rounding::nearest_even ? kHalf - (kept & Bits{1})
                      : rounding == Rounding::stochastic ? noise
                                                         : U(~Bits{0});
  U code = (as<Bits>(exponent - f.min_exponent()) << f.mantissa_bits) + kept;
  code = rest > threshold ? code + Bits{1} : code;
  if (f.kind == Kind::scale) {
    // No code is spent on subnormals, and what is too small becomes the smallest scale.
    code = lowp::max(code, 1) - Bits{1};
  }

  const Bits finite_overflow = f.overflow_code<Bits>(saturate || rounding == Rounding::toward_zero);
  code = x.exponent > f.max_exponent() ? U(finite_overflow) : lowp::min(code, finite_overflow);
  code = x.exponent == X::kInfinite ? U(f.overflow_code<Bits>(saturate)) : code;

  const Bits unsigned_code = f.kind == Kind::fnuz ? 0 : ~Bits{0};
  code = code == unsigned_code ? code : code | (-x.negative & f.sign_mask<Bits>());
  const U nan = x.negative != 0 ? U(f.nan_code<Bits>(true)) : U(f.nan_code<Bits>(false));
  if (f.kind == Kind::scale) {
    code = x.negative != 0 || x.exponent == X::kZero ? nan : code;
  }
  return x.exponent == X::kNan ? nan : code;
}

template <class U>
LOWP_INLINE constexpr U pack(Unpacked<U> x, Format f, Rounding rounding = Rounding::nearest_even,
                             bool saturate = false, U noise = U(0)) {
  return f.is_integer() ? pack_integer(x, f) : pack_float(x, f, rounding, saturate, noise);
}

} // namespace lowp
