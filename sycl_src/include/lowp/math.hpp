// float32 functions on lanes, from which the ops are made.
//
// They use only operations that are exact or rounded once, so every device gives the same bits.
// Polynomials are minimax fits for relative error, with their bounds beside them.
#pragma once

#include <lowp/divide.hpp>
#include <lowp/turns.hpp>

namespace lowp::math {

/// c0 + x * (c1 + x * (...)).
template <class F, class... Rest> LOWP_INLINE F polynomial(F x, float c0, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return F(c0);
  } else {
    return lowp::fma(polynomial(x, rest...), x, c0);
  }
}

/// The unevaluated sum high + low, where low is within a few ulp of high's last bit.
template <class F> struct Pair {
  F high;
  F low;
};

template <class F> LOWP_INLINE Pair<F> exact_product(F a, F b) {
  const F high = a * b;
  return {high, lowp::fma(a, b, -high)};
}

/// Knuth's sum. `low` is NaN where `high` is infinite.
template <class F> LOWP_INLINE Pair<F> exact_sum(F a, F b) {
  const F high = a + b;
  const F taken = high - a;
  return {high, (a - (high - taken)) + (b - taken)};
}

/// e^z = (1 + excess) * 2^n.
template <class F> struct Exponential {
  /// Adding 1.5 * 2^23 rounds to an integer, and leaves that integer in the low bits.
  static constexpr float kShifter = 0x1.8p23F + 127.0F;

  F excess;    ///< e^r - 1, for the remainder |r| <= 0.3467 of z by ln 2
  F curvature; ///< e^r - 1 - r
  F shifted;   ///< kShifter + n

  /// 2^(n + offset), which must be a normal float.
  LOWP_INLINE F power(int offset = 0) const {
    return as<float>((as<u32>(shifted) + static_cast<u32>(offset)) << 23);
  }
  /// y * 2^n, in two steps so that n may be in [-252, 254].
  LOWP_INLINE F scaled(F y) const {
    const auto n = as<i32>(as<u32>(shifted) - as<u32>(kShifter));
    return y * pow2(n >> 1) * pow2(n - (n >> 1));
  }
};

inline constexpr float kLn2 = 0x1.62e43p-1F;
inline constexpr float kLn2Low = -0x1.05c61p-29F;

/// For z + low, where |z| <= 174 or z is NaN. Adding -0 to a number costs nothing.
template <class F> LOWP_INLINE Exponential<F> exponential(F z, F low = F(-0.0F)) {
  constexpr float kShifter = Exponential<F>::kShifter;
  const F shifted = lowp::fma(z, 0x1.715476p0F, kShifter);
  const F n = shifted - kShifter;
  const F head = lowp::fma(n, -kLn2, z); // exact
  const F tail = lowp::fma(n, -kLn2Low, low);
  const F r = head + tail;
  // Error 2^-26.1, relative to e^r - 1.
  const F q = polynomial(r, 0x1.fffffep-2F, 0x1.5554b4p-3F, 0x1.5556f2p-5F, 0x1.122544p-7F,
                         0x1.6b9c54p-10F);
  const F square = r * r;
  return {head + lowp::fma(square, q, tail), square * q, shifted};
}

/// e^z * 2^Raise, where that is a normal float, and 0 where it is nearest to 2^-127, plus `addend`.
/// The error is 2^-22 + |z| * 2^-28, or if `Coarse`, 2^-18.
template <int Raise = 0, bool Coarse = false, class F>
LOWP_INLINE F short_exp(F z, F addend = F(-0.0F)) {
  constexpr float kShifter = Exponential<F>::kShifter + Raise;
  const F shifted = lowp::fma(z, 0x1.715476p0F, kShifter);
  const F r = lowp::fma(shifted - kShifter, -kLn2, z);
  // For |r| <= 0.3467. Errors 2^-18.6 and 2^-23.3.
  const F near = Coarse ? polynomial(r, 0x1.ffffe8p-1F, 0x1.fffb32p-1F, 0x1.0005b8p-1F,
                                     0x1.57e132p-3F, 0x1.53a0a6p-5F)
                        : polynomial(r, 1.0F, 0x1.fffff6p-1F, 0x1.fffdc4p-2F, 0x1.555a6cp-3F,
                                     0x1.573abap-5F, 0x1.0fa806p-7F);
  return lowp::fma(near, as<float>(as<u32>(shifted) << 23), addend);
}

template <class F> LOWP_INLINE F exp(F x) {
  // e^-104 rounds to 0, and e^89 overflows.
  const auto e = exponential(lowp::clamp(x, -104.0F, 89.0F));
  return e.scaled(e.excess + 1.0F);
}

template <class F> LOWP_INLINE F expm1(F x) {
  // Halved, since 2^128 is no float. Below -18 the result is -1.
  const auto e = exponential(lowp::clamp(x, -18.0F, 89.0F));
  const F half_power = e.power(-1);
  const F y = 2.0F * lowp::fma(e.excess, half_power, half_power - 0.5F);
  return lowp::abs(x) < 0x1p-25F ? x : y;
}

template <class F> LOWP_INLINE F tanh(F x) {
  // With t = e^2|x| - 1, tanh |x| = t / (t + 2), which rounds to 1 from 9.02 on.
  const auto e = exponential(2.0F * lowp::min(lowp::abs(x), 10.0F));
  const F t = lowp::fma(e.excess, e.power(), e.power() - 1.0F);
  return lowp::copysign(quotient(t, t + 2.0F), x);
}

/// Past this |z|, 1 + e^-|z| is 1 by far, and a quotient by 1 + e^|z| could underflow.
inline constexpr float kFarSigmoid = 64.0F;

/// times_sigmoid for a finite x, and z from -kFarSigmoid to 80.
template <class F> LOWP_INLINE F times_near_sigmoid(F x, F z, F z_low = F(0.0F)) {
  const auto e = exponential(-z, -z_low);
  return quotient(x, lowp::fma(e.excess + 1.0F, e.power(), 1.0F));
}

/// times_sigmoid for z up to 80, or else NaN.
LOWP_INLINE float times_usual_sigmoid(float x, float z, float z_low = 0.0F) {
  return times_near_sigmoid(z >= -kFarSigmoid ? x : kQuietNan, z, z_low);
}

/// x / (1 + e^-z), with z carried in two floats.
template <class F> LOWP_INLINE F times_sigmoid(F x, F z, F z_low = F(0.0F)) {
  F y = times_near_sigmoid(x, z, z_low);
  const auto is_far = lowp::abs(z) > kFarSigmoid;
  if (any(is_far)) [[unlikely]] {
    // x e^z, with the exponent applied last, so that a large x can lift it out of underflow. Below
    // -174, e^z is under 2^-251, and x may be infinite.
    const auto tiny = exponential(z, z_low);
    const F tail = z < -174.0F ? F(0.0F) : tiny.scaled(lowp::fma(x, tiny.excess, x));
    y = is_far ? (z > 0.0F ? x : lowp::copysign(tail, x)) : y;
  }
  return y;
}

/// a * Phi(-a) * 2^32 for a in [0, 14.5], where Phi is the standard normal distribution function.
template <class F> LOWP_INLINE F raised_normal_tail(F a) {
  // With u = a / (a + 3), a * Phi(-a) = u * G(u) * e^(-a^2 / 2), where G falls smoothly from 1.5 to
  // 0.48.
  const F u = quotient(a, a + 3.0F);
  const F v = u - 0.5F;
  constexpr float kCentre = 0x1.754a76p-1F; // G(0.5)
  // Error 2^-28.8.
  const F rest =
      lowp::fma(v,
                polynomial(v, -0x1.04c72ap0F, 0x1.d71388p-1F, -0x1.832c86p-2F, -0x1.56d846p-3F,
                           0x1.c8a1d8p-3F, 0x1.0cd58p-4F, -0x1.0d8b24p-3F, -0x1.004214p-4F,
                           0x1.0aefbp-4F, 0x1.b89506p-5F),
                -0x1.cb5216p-26F);
  const Pair<F> z = exact_product(-0.5F * a, a);
  const auto e = exponential(z.high, z.low);
  const F product = u * (kCentre + lowp::fma(kCentre + rest, e.excess, rest));
  return product * e.power(32);
}

/// x * Phi(x).
template <class F> LOWP_INLINE F times_normal_cdf(F x) {
  // From 14.5 on, the tail rounds to 0.
  const F tail = raised_normal_tail(lowp::min(lowp::abs(x), 14.5F));
  return lowp::copysign(lowp::fma(tail, -0x1p-32F, lowp::max(x, 0.0F)), x);
}

/// log(1 + t) for t in [0, 1].
template <class F> LOWP_INLINE F log1p(F t) {
  // Error 2^-27.5.
  const F q =
      polynomial(t, -0x1.ffffd2p-2F, 0x1.554dd8p-2F, -0x1.ff2518p-3F, 0x1.9353f2p-3F,
                 -0x1.3a62aap-3F, 0x1.b52c4ap-4F, -0x1.d7cf8ep-5F, 0x1.4a6fd6p-6F, -0x1.b1ee3ep-9F);
  return lowp::fma(t * q, t, t);
}

template <class F> LOWP_INLINE F softplus(F x) {
  const F t = exp(-lowp::abs(x));
  return lowp::max(x, 0.0F) + log1p(t);
}

/// log(x * 2^shift), for a normal x > 0.
template <class F, class I> LOWP_INLINE F log_of_normal(F x, I shift) {
  // x = (1 + t) * 2^k, with 1 + t in [2/3, 4/3).
  const auto k = as<i32>(as<u32>(x) - 0x3F2AAAABU) >> 23;
  const F t = as<float>(as<u32>(x) - (as<u32>(k) << 23)) - 1.0F;
  // Error 2^-27.7.
  const F q = polynomial(t, -0.5F, 0x1.555506p-2F, -0x1.fffef4p-3F, 0x1.99d05ep-3F, -0x1.559d36p-3F,
                         0x1.1ed424p-3F, -0x1.f32078p-4F, 0x1.1e73ap-3F, -0x1.07e5f4p-3F);
  return lowp::fma(to<float>(k + shift), kLn2, lowp::fma(t * q, t, t));
}

template <class F> LOWP_INLINE F log(F x) {
  using I = Like<i32, F>;
  // A subnormal's bits are an integer times 2^-149.
  const auto subnormal = x < 0x1p-126F;
  const F y = log_of_normal(subnormal ? to<float>(as<i32>(x)) : x, subnormal ? I(-149) : I(0));
  const F edge = x == 0.0F ? F(-kInfinity) : x < 0.0F ? F(kQuietNan) : x;
  return as<u32>(x) - 1U < kInfinityBits - 1U ? y : edge;
}

/// Three floats of pi / 2 leave an error of n * 2^-73, and no float is within 2^-30 of a multiple.
inline constexpr float kLargestNear = 0x1p16F;

/// sin(|x| + phase * pi / 2). If `Near`, it holds only for |x| up to kLargestNear.
template <bool Near = false, class F> LOWP_INLINE F sine(F x, u32 phase) {
  constexpr float kHalfPi = 0x1.921fb6p0F;
  constexpr float kHalfPiLow = -0x1.777a5cp-25F;
  constexpr float kShifter = 0x1.8p23F;
  const F a = lowp::abs(x);
  const F shifted = lowp::fma(a, 0x1.45f306p-1F, kShifter);
  const F n = shifted - kShifter;
  F r = lowp::fma(n, 0x1.ee59dap-50F, lowp::fma(n, -kHalfPiLow, lowp::fma(n, -kHalfPi, a)));
  auto quadrant = as<u32>(shifted);

  if (!Near && any(a > kLargestNear)) {
#pragma nounroll
    for (int k = 0; k < lane_count<F>; ++k) {
      if (lane(a, k) > kLargestNear && lane(a, k) < kInfinity) {
        const QuarterTurns turns = quarter_turns(lane(a, k));
        const auto high = static_cast<float>(turns.fraction_q62);
        const auto low = static_cast<float>(turns.fraction_q62 - static_cast<i64>(high));
        const float angle = lowp::fma(high, kHalfPi, lowp::fma(high, kHalfPiLow, low * kHalfPi));
        set_lane(r, k, angle * 0x1p-62F);
        set_lane(quadrant, k, turns.whole);
      }
    }
  }

  quadrant += phase;
  const F s = r * r;
  // For |r| <= 0.8. Errors 2^-27.8 and 2^-32.6.
  const F odd =
      lowp::fma(s * polynomial(s, -0x1.555544p-3F, 0x1.1106b4p-7F, -0x1.99122ap-13F), r, r);
  const F even = polynomial(s, 1.0F, -0.5F, 0x1.555548p-5F, -0x1.6c0af4p-10F, 0x1.999116p-16F);
  return as<float>(as<u32>((quadrant & 1U) != 0U ? even : odd) ^ ((quadrant & 2U) << 30));
}

template <bool Near = false, class F> LOWP_INLINE F sin(F x) {
  return as<float>(as<u32>(sine<Near>(x, 0)) ^ (as<u32>(x) & kSignBit));
}
template <bool Near = false, class F> LOWP_INLINE F cos(F x) { return sine<Near>(x, 1); }

} // namespace lowp::math
