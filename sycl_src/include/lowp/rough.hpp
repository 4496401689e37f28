// The tabled ops for a GPU's 16-bit types, whose rounding needs less than float32 gives.
//
// of(op, x) is within 2^-19 of the op's value where `holds` says so. The tests try every input of
// both types, and the formulas use only IEEE operations, so that bound holds on every device.
#pragma once

#include <lowp/element.hpp>
#include <lowp/ops.hpp>

namespace lowp::rough {

struct Value {
  float y;
  bool holds;
};

/// 1 / (1 + e^-z) for z from -80 on.
LOWP_INLINE float sigmoid(float z) {
  return math::near_reciprocal(math::short_exp(-lowp::fmin(z, 30.0F)) + 1.0F);
}

/// e^z - 1 for |z| up to 80.
LOWP_INLINE float expm1(float z) {
  const auto e = math::exponential(z);
  return lowp::fma(e.excess, e.power(), e.power() - 1.0F);
}

template <class Op> LOWP_INLINE Value of(Op op, float x) { return {op(x), x == x}; }

LOWP_INLINE Value of(op::exp /*op*/, float x) { return {math::short_exp(x), lowp::abs(x) < 80.0F}; }
LOWP_INLINE Value of(op::expm1 /*op*/, float x) {
  return {lowp::copysign(expm1(x), x), lowp::abs(x) < 80.0F};
}
LOWP_INLINE Value of(op::elu /*op*/, float x) {
  const float below = lowp::copysign(expm1(x), x);
  return {x > 0.0F ? x : below, x > -80.0F};
}
LOWP_INLINE Value of(op::tanh /*op*/, float x) {
  const float t = expm1(2.0F * lowp::fmin(lowp::abs(x), 10.0F));
  return {lowp::copysign(t * math::near_reciprocal(t + 2.0F), x), x == x};
}
LOWP_INLINE Value of(op::sigmoid /*op*/, float x) { return {sigmoid(x), x > -80.0F}; }
LOWP_INLINE Value of(op::silu /*op*/, float x) { return {x * sigmoid(x), x > -80.0F}; }

// In the next three, the rounding error of the exponent grows with it, and limits the range.

LOWP_INLINE Value of(op::gelu_quick /*op*/, float x) {
  return {x * sigmoid(1.702F * x), x > -9.0F};
}
LOWP_INLINE Value of(op::gelu /*op*/, float x) {
  return {x * sigmoid(x * lowp::fma(x * x, 0x1.2444f2p-4F, 0x1.988454p0F)), x > -3.6F};
}
LOWP_INLINE Value of(op::gelu_erf /*op*/, float x) {
  const float a = lowp::fmin(lowp::abs(x), 5.5F);
  // ln Phi(-a). Error 2^-21.7 up to 3.6; past that, it moves 1 - Phi(-a) by less.
  const float tail = math::short_exp(math::polynomial(
      a, -0x1.62e428p-1F, -0x1.9885ap-1F, -0x1.45dfbap-2F, -0x1.2b6516p-5F, 0x1.4d8e86p-8F,
      -0x1.c4f074p-13F, -0x1.8025a6p-14F, 0x1.87441ep-16F, -0x1.475e72p-19F, 0x1.b2a646p-24F));
  return {x * (x > 0.0F ? 1.0F - tail : tail), x > -3.6F};
}

LOWP_INLINE Value of(op::softplus /*op*/, float x) {
  const float t = math::short_exp(-lowp::fmin(lowp::abs(x), 80.0F));
  return {lowp::fmax(x, 0.0F) + math::log1p(t), x > -80.0F};
}
LOWP_INLINE Value of(op::log /*op*/, float x) {
  return {math::log_of_normal(x, 0), as<u32>(x) - (1U << 23) < kInfinityBits - (1U << 23)};
}
LOWP_INLINE Value of(op::sin /*op*/, float x) {
  return {math::sin<true>(x), lowp::abs(x) <= math::kLargestNear};
}
LOWP_INLINE Value of(op::cos /*op*/, float x) {
  return {math::cos<true>(x), lowp::abs(x) <= math::kLargestNear};
}

/// A code, which is that of the exact value if it is settled.
struct Rounded {
  u32 code;
  bool is_settled;
};

/// It is settled if the points 2^-19 either side round alike: for all but one value in 200.
LOWP_INLINE Rounded rounded(Half /*type*/, Value v) {
  const u32 code = Half::encode_number(v.y * (1.0F - 0x1p-19F));
  return {code, v.holds && (code == Half::encode_number(v.y * (1.0F + 0x1p-19F)))};
}

/// It is settled if no tie is within 32 ulp of float32.
LOWP_INLINE Rounded rounded(BFloat16 /*type*/, Value v) {
  constexpr u32 kMargin = 32;
  const u32 raised = as<u32>(v.y) + 0x8000U + kMargin;
  return {raised >> 16, v.holds && ((raised & 0xFFFFU) > 2 * kMargin)};
}

} // namespace lowp::rough
