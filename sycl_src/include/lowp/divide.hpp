// GPU: correctly rounded quotients and square roots, from multiplications alone.
//
// A driver's exact division takes 30 to 150 instructions, most of them for rare operands. These
// take a few, and leave the rare operands to the driver. A result has the same bits either way.
#pragma once

#include <lowp/lane_math.hpp>

namespace lowp::math {

/// 1 / d within an ulp, for d in [2^-120, 2^120]. Subtracting d's bits from a constant is within
/// 5.1%, a step of third order brings that to 2^-12.9, and one of Newton's does the rest.
LOWP_INLINE float near_reciprocal(float d) {
  float r = as<float>(0x7EF311C7U - as<u32>(d));
  const float miss = lowp::fma(-d, r, 1.0F);
  r = lowp::fma(lowp::fma(miss, miss, miss), r, r);
  return lowp::fma(lowp::fma(-d, r, 1.0F), r, r);
}

/// 1 / d, correctly rounded, in the same range. One more step does that, but leaves the last bit
/// clear where d's significand is all ones.
LOWP_INLINE float reciprocal(float d) {
  const float r = near_reciprocal(d);
  const u32 is_all_ones = (as<u32>(d) & 0x7FFFFFU) == 0x7FFFFFU ? 1 : 0;
  return as<float>(as<u32>(lowp::fma(lowp::fma(-d, r, 1.0F), r, r)) | is_all_ones);
}

/// `reciprocal` for d in [2^-48, 2^48], and otherwise NaN.
LOWP_INLINE float usual_reciprocal(float d) {
  return reciprocal(as<u32>(d) - as<u32>(0x1p-48F) <= (96U << 23) ? d : kQuietNan);
}

/// n / d, given the `reciprocal` of d. One correction by the remainder rounds it correctly
/// (Brisebarre, Muller and Raina, 2004) where n is 0, or both |n| and |n / d| are at least 2^-100.
/// An overflow gives NaN. The remainder has the sign that keeps -0.
template <class F, class D> LOWP_INLINE F quotient_by(F n, D d, D reciprocal) {
  const F q = n * reciprocal;
  return lowp::fma(lowp::fma(q, d, -n), -reciprocal, q);
}

/// n / d, for a finite n and d in [1, 2^120], where the quotient is above 2^-100 or d is a small
/// integer. A CPU's lanes are simply divided.
template <class F> LOWP_INLINE F quotient(F n, F d) {
  if constexpr (lane_count<F> > 1) {
    return n / d;
  } else {
    return quotient_by(n, d, reciprocal(d));
  }
}

/// n / d, or NaN for operands that are rare.
LOWP_INLINE float usual_quotient(float n, float d) {
  const float size = lowp::abs(d);
  const float q =
      quotient_by(as<float>(as<u32>(n) ^ (as<u32>(d) & kSignBit)), size, usual_reciprocal(size));
  return lowp::fmin(lowp::fabs(n), lowp::fabs(q)) >= 0x1p-100F || n == 0.0F ? q : kQuietNan;
}

/// n, divided by each d in turn, for any operands and any lanes.
template <class F, class... D> LOWP_INLINE F divide(F n, D... d) {
  if constexpr (lane_count<F> == 1) {
    float q = n;
    ((q = usual_quotient(q, d)), ...);
    if (q == q) [[likely]] {
      return q;
    }
  }
  return (n / ... / d);
}

/// 1 / sqrt(x) within 2 ulp, for a normal x or NaN. The first guess is within 3.5%, and each of
/// Newton's steps squares the error.
LOWP_INLINE float near_inverse_root(float x) {
  float y = as<float>(0x5F375A86U - (as<u32>(x) >> 1));
  unrolled<3>([&](int /*step*/)
                  LOWP_LAMBDA { y = lowp::fma(lowp::fma(x * y, -y, 1.0F), 0.5F * y, y); });
  return y;
}

/// sqrt(x) for 0 and for a finite x from 2^-100 on, and otherwise NaN. That one correction rounds
/// it correctly is known from trying every significand.
LOWP_INLINE float usual_root(float x) {
  const float y = near_inverse_root(x);
  const float root = x * y;
  return x >= 0x1p-100F || x == 0.0F ? lowp::fma(lowp::fma(-root, root, x), 0.5F * y, root)
                                     : kQuietNan;
}

} // namespace lowp::math
