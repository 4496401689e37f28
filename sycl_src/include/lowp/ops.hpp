// One functor for each row of ops.def.
//
// operator() works on float32 lanes, to within 4 ulp. A tabled op also has `exact`, for finite x
// other than zero within the function's domain, which decides where the float32 result is too near
// a rounding boundary.
#pragma once

#include <lowp/math.hpp>
#include <lowp/wide_math.hpp>

namespace lowp::op {

#define LOWP_UNARY template <class F> LOWP_INLINE F operator()(F x) const
#define LOWP_BINARY template <class F> LOWP_INLINE F operator()(F a, F b) const

struct abs {
  LOWP_UNARY { return lowp::abs(x); }
};
struct sgn {
  LOWP_UNARY { return x > 0.0F ? F(1.0F) : x < 0.0F ? F(-1.0F) : lowp::abs(x); }
};
struct neg {
  LOWP_UNARY { return -x; }
};
struct step {
  LOWP_UNARY { return x > 0.0F ? F(1.0F) : x <= 0.0F ? F(0.0F) : x; }
};
struct relu {
  LOWP_UNARY { return x <= 0.0F ? F(0.0F) : x; }
};
struct floor {
  LOWP_UNARY { return lowp::floor(x); }
};
struct ceil {
  LOWP_UNARY { return lowp::ceil(x); }
};
struct round {
  LOWP_UNARY { return lowp::round(x); }
};
struct rint {
  LOWP_UNARY { return lowp::rint(x); }
};
struct trunc {
  LOWP_UNARY { return lowp::trunc(x); }
};
struct sqr {
  LOWP_UNARY { return x * x; }
};
/// Rounding a square root twice is harmless when the first has 2p + 2 bits.
struct sqrt {
  LOWP_UNARY { return lowp::sqrt(x); }
};

struct exp {
  LOWP_UNARY { return math::exp(x); }
  static Wide exact(Wide x) { return exact::exponential(x).value(); }
};
struct expm1 {
  LOWP_UNARY { return math::expm1(x); }
  static Wide exact(Wide x) { return exact::exponential(x).minus_one(); }
};
struct elu {
  LOWP_UNARY { return x > 0.0F ? x : math::expm1(x); }
  static Wide exact(Wide x) { return x.negative != 0 ? expm1::exact(x) : x; }
};
struct tanh {
  LOWP_UNARY { return math::tanh(x); }
  static Wide exact(Wide x) { return exact::tanh_of_half(x.times_pow2(1)); }
};
struct sigmoid {
  LOWP_UNARY { return math::times_sigmoid(F(1.0F), x); }
  static Wide exact(Wide x) { return exact::sigmoid(x); }
};
struct silu {
  LOWP_UNARY { return math::times_sigmoid(x, x); }
  static Wide exact(Wide x) { return x * exact::sigmoid(x); }
};

/// The tanh form, as x * sigmoid(z) with z = 2 sqrt(2 / pi) (x + 0.044715 x^3), which does not
/// cancel. z reaches -100 while the result is still normal, so it is carried in two floats.
struct gelu {
  LOWP_UNARY {
    constexpr math::Pair<float> kLinear{0x1.988454p0F, -0x1.857936p-25F};
    constexpr math::Pair<float> kCubic{0x1.2444f2p-4F, 0x1.49b16ap-29F};
    // Past 14 only the sign of z counts.
    const F t = lowp::clamp(x, -14.0F, 14.0F);
    const auto square = math::exact_product(t, t);
    const F slope = lowp::fma(square.high, kCubic.high, kLinear.high);
    // kShort - slope is exact, since the slope is below 16 and kShort ends in zero bits.
    constexpr float kShort = 0x1.9884p0F;
    F slope_low = lowp::fma(square.high, kCubic.high, kShort - slope);
    slope_low += (kLinear.high - kShort) + kLinear.low;
    slope_low = lowp::fma(square.low, kCubic.high, lowp::fma(square.high, kCubic.low, slope_low));
    const auto z = math::exact_product(t, slope);
    return math::times_sigmoid(x, z.high, lowp::fma(t, slope_low, z.low));
  }
  static Wide exact(Wide x) {
    const Wide linear{0xCC42299EA1B28468, 0};
    const Wide cubic{0x922279526C5A57A5, -4};
    return x * exact::sigmoid(x * (linear + cubic * x * x));
  }
};
struct gelu_erf {
  LOWP_UNARY { return math::times_normal_cdf(x); }
  static Wide exact(Wide x) { return x * exact::normal_cdf(x); }
};
/// x * sigmoid(1.702 x).
struct gelu_quick {
  LOWP_UNARY {
    const auto z = math::exact_product(x, F(0x1.b3b646p0F));
    return math::times_sigmoid(x, z.high, lowp::fma(x, -0x1.78d4fep-26F, z.low));
  }
  static Wide exact(Wide x) { return x * exact::sigmoid(x * Wide{0xD9DB22D0E5604189, 0}); }
};

struct hardsigmoid {
  LOWP_UNARY { return lowp::clamp((x + 3.0F) * (1.0F / 6.0F), 0.0F, 1.0F); }
  static Wide exact(Wide x) { return ramp(x) / 6; }
  /// x + 3, clipped to [0, 6].
  static Wide ramp(Wide x) { return (x + 3).negative != 0 ? 0 : (x - 3).negative != 0 ? x + 3 : 6; }
};
struct hardswish {
  LOWP_UNARY { return lowp::max(x, -3.0F) * hardsigmoid{}(x); }
  // Dividing last keeps the results that are exact ties exact.
  static Wide exact(Wide x) { return x * hardsigmoid::ramp(x) / 6; }
};
struct softplus {
  LOWP_UNARY { return math::softplus(x); }
  static Wide exact(Wide x) {
    return (x.negative != 0 ? Wide(0) : x) + exact::log1p(exp::exact(-x.magnitude()));
  }
};
struct log {
  LOWP_UNARY { return math::log(x); }
  static Wide exact(Wide x) { return exact::log(x); }
};
struct sin {
  LOWP_UNARY { return math::sin(x); }
  static Wide exact(Wide x) { return exact::sine(x, x.negative != 0 ? 2 : 0); }
};
struct cos {
  LOWP_UNARY { return math::cos(x); }
  static Wide exact(Wide x) { return exact::sine(x, 1); }
};

struct leaky_relu {
  float slope;
  // With a slope of 0 the limit at -inf is a zero, not the NaN of the product.
  LOWP_UNARY { return x > 0.0F ? x : lowp::max(x, slope == 0.0F ? -1.0F : -kInfinity) * slope; }
};
struct scale {
  float factor;
  float bias;
  LOWP_UNARY { return lowp::fma(x, factor, bias); }
};
struct clip {
  float low;
  float high;
  LOWP_UNARY { return low != low || high != high ? F(kQuietNan) : lowp::clamp(x, low, high); }
};

/// The caller has taken the softplus of ggml's raw alpha_n and alpha_p.
struct xielu {
  float softplus_n;
  float softplus_p;
  float beta;
  float eps;
  LOWP_UNARY {
    // alpha (e^m - 1 - x) + beta x, with m = min(x, eps) and alpha = beta + softplus_n. The terms
    // are grouped so that they cancel only where the function crosses zero.
    const F m = eps != eps ? F(eps) : lowp::min(x, eps);
    const auto e = math::exponential(lowp::clamp(m, -18.0F, 0.0F));
    const F expm1 = lowp::fma(e.excess, e.power(), e.power() - 1.0F);
    const float alpha = beta + softplus_n;
    const F bend = e.power() == 1.0F ? e.curvature + (m - x) : expm1 - x;
    const F near = lowp::fma(bend, alpha, beta * x);
    const F far = lowp::fma(expm1, alpha, -softplus_n * x);
    const F y = x > 0.0F ? x * lowp::fma(x, softplus_p, beta) : x < -2.0F ? far : near;
    // Both limits are +inf, even where a softplus has underflowed to 0.
    const bool has_underflowed = softplus_n * softplus_p == 0.0F;
    return lowp::abs(x) == (has_underflowed ? kInfinity : kQuietNan) ? F(kInfinity) : y;
  }
};

struct add {
  LOWP_BINARY { return a + b; }
};
struct sub {
  LOWP_BINARY { return a - b; }
};
struct mul {
  LOWP_BINARY { return a * b; }
};
struct div {
  LOWP_BINARY { return a / b; }
};

template <class Activation> struct gated {
  LOWP_BINARY { return Activation{}(a)*b; }
};
using reglu = gated<relu>;
using geglu = gated<gelu>;
using geglu_erf = gated<gelu_erf>;
using geglu_quick = gated<gelu_quick>;
using swiglu = gated<silu>;

/// g * sigmoid(alpha g) * (clip(b, -limit, limit) + 1), with g = min(a, limit).
struct swiglu_oai {
  float alpha;
  float limit;
  LOWP_BINARY {
    const F gate = lowp::min(a, limit);
    const auto z = math::exact_product(gate, F(alpha));
    // With an alpha of 0, an infinite gate has a limit, though z is NaN.
    const F y = alpha == 0.0F ? 0.5F * gate : math::times_sigmoid(gate, z.high, z.low);
    return y * (clip{-limit, limit}(b) + 1.0F);
  }
};

#undef LOWP_UNARY
#undef LOWP_BINARY

/// An op from the first `Count` of these parameters.
template <class Op, int Count> LOWP_INLINE Op make(float a, float b, float c, float d) {
  if constexpr (Count == 0) {
    return {};
  } else if constexpr (Count == 1) {
    return {a};
  } else if constexpr (Count == 2) {
    return {a, b};
  } else {
    return {a, b, c, d};
  }
}

/// An op's row in ops.def.
enum class Code : u8 {
#define LOWP_DIRECT(name) name,
#define LOWP_TABLED(name) name,
#define LOWP_PARAMETRIC(name, count) name,
#define LOWP_ARITHMETIC(name) name,
#define LOWP_GATED(name, count) name,
#include <lowp/ops.def>
};

/// The test of isnan, isinf and isfinite on lanes of codes: whether the bits under `mask` are one
/// of the `count` codes from `first` on, or with `inverted`, none of them.
struct classify {
  u32 mask;
  u32 first;
  u32 count;
  u32 inverted;
  template <class U> LOWP_INLINE U operator()(U codes) const {
    return (codes & mask) - first < count ? U(inverted ^ 1U) : U(inverted);
  }
};

} // namespace lowp::op
