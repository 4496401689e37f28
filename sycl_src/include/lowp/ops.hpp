// One functor for each row of ops.def.
//
// operator() works on float32 lanes, to within 4 ulp. A tabled op also has `exact`, for finite x
// other than zero within the function's domain, which decides where the float32 result is too near
// a rounding boundary.
//
// For a GPU, an op may have `usual`: the same bits in fewer instructions, or NaN for an argument
// that it leaves to operator().
#pragma once

#include <lowp/math.hpp>
#include <lowp/wide_math.hpp>

namespace lowp::op {

#define LOWP_UNARY template <class F> LOWP_INLINE F operator()(F x) const
#define LOWP_BINARY template <class F> LOWP_INLINE F operator()(F a, F b) const

/// The op's `usual` if it has one, and else the op itself.
template <class Op, class... X> LOWP_INLINE float usual(const Op& op, X... x) {
  if constexpr (requires { op.usual(x...); }) {
    return op.usual(x...);
  } else {
    return op(x...);
  }
}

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
  LOWP_INLINE static float usual(float x) { return math::usual_root(x); }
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
  LOWP_INLINE static float usual(float x) {
    return math::times_usual_sigmoid(1.0F, lowp::min(x, math::kFarSigmoid));
  }
  static Wide exact(Wide x) { return exact::sigmoid(x); }
};
struct silu {
  LOWP_UNARY { return math::times_sigmoid(x, x); }
  LOWP_INLINE static float usual(float x) {
    return math::times_usual_sigmoid(x, lowp::fmin(x, math::kFarSigmoid));
  }
  static Wide exact(Wide x) { return x * exact::sigmoid(x); }
};

/// The tanh form, as x * sigmoid(z) with z = 2 sqrt(2 / pi) (x + 0.044715 x^3), which does not
/// cancel. z reaches -100 while the result is still normal, so it is carried in two floats.
struct gelu {
  /// z, for |t| up to 14.
  template <class F> LOWP_INLINE static math::Pair<F> argument(F t) {
    constexpr math::Pair<float> kLinear{0x1.988454p0F, -0x1.857936p-25F};
    constexpr math::Pair<float> kCubic{0x1.2444f2p-4F, 0x1.49b16ap-29F};
    const auto square = math::exact_product(t, t);
    const F slope = lowp::fma(square.high, kCubic.high, kLinear.high);
    // kShort - slope is exact, since the slope is below 16 and kShort ends in zero bits.
    constexpr float kShort = 0x1.9884p0F;
    F slope_low = lowp::fma(square.high, kCubic.high, kShort - slope);
    slope_low += (kLinear.high - kShort) + kLinear.low;
    slope_low = lowp::fma(square.low, kCubic.high, lowp::fma(square.high, kCubic.low, slope_low));
    const auto z = math::exact_product(t, slope);
    return {z.high, lowp::fma(t, slope_low, z.low)};
  }
  LOWP_UNARY {
    // Past 14 only the sign of z counts.
    const auto z = argument(lowp::clamp(x, -14.0F, 14.0F));
    return math::times_sigmoid(x, z.high, z.low);
  }
  LOWP_INLINE static float usual(float x) {
    const auto z = argument(lowp::fmin(x, 9.0F));
    return math::times_usual_sigmoid(x, z.high, z.low);
  }
  static Wide exact(Wide x) {
    const Wide linear{0xCC42299EA1B28468, 0};
    const Wide cubic{0x922279526C5A57A5, -4};
    return x * exact::sigmoid(x * (linear + cubic * x * x));
  }
};
struct gelu_erf {
  LOWP_UNARY { return math::times_normal_cdf(x); }
  LOWP_INLINE static float usual(float x) {
    const float tail = math::raised_normal_tail(lowp::fmin(lowp::abs(x), 14.5F));
    // x - tail, or -tail. The factor is 1 or 0, so a zero keeps its sign, and -inf gives NaN.
    return lowp::fma(tail, -0x1p-32F, x * (x < 0.0F ? 0.0F : 1.0F));
  }
  static Wide exact(Wide x) { return x * exact::normal_cdf(x); }
};
/// x * sigmoid(1.702 x).
struct gelu_quick {
  template <class F> LOWP_INLINE static math::Pair<F> argument(F x) {
    const auto z = math::exact_product(x, F(0x1.b3b646p0F));
    return {z.high, lowp::fma(x, -0x1.78d4fep-26F, z.low)};
  }
  LOWP_UNARY {
    const auto z = argument(x);
    return math::times_sigmoid(x, z.high, z.low);
  }
  LOWP_INLINE static float usual(float x) {
    const auto z = argument(lowp::fmin(x, 38.0F));
    return math::times_usual_sigmoid(x, z.high, z.low);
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
  /// With m = min(x, eps), and `clipped` that in [-18, 0]. An infinite x may give NaN.
  template <class F> LOWP_INLINE F formula(F x, F m, F clipped) const {
    // alpha (e^m - 1 - x) + beta x, with alpha = beta + softplus_n. The terms are grouped so that
    // they cancel only where the function crosses zero.
    const auto e = math::exponential(clipped);
    const F expm1 = lowp::fma(e.excess, e.power(), e.power() - 1.0F);
    const float alpha = beta + softplus_n;
    const F bend = e.power() == 1.0F ? e.curvature + (m - x) : expm1 - x;
    const F near = lowp::fma(bend, alpha, beta * x);
    const F far = lowp::fma(expm1, alpha, -softplus_n * x);
    const F positive = x * lowp::fma(x, softplus_p, beta);
    const F negative = x < -2.0F ? far : near;
    return x > 0.0F ? positive : negative;
  }
  LOWP_UNARY {
    const F m = eps != eps ? F(eps) : lowp::min(x, eps);
    const F y = formula(x, m, lowp::clamp(m, -18.0F, 0.0F));
    // Both limits are +inf, even where a softplus has underflowed to 0.
    const bool has_underflowed = softplus_n * softplus_p == 0.0F;
    return lowp::abs(x) == (has_underflowed ? kInfinity : kQuietNan) ? F(kInfinity) : y;
  }
  LOWP_INLINE float usual(float x) const {
    // m counts only where x <= 0.
    const float m = lowp::fmin(x, lowp::fmin(eps, 0.0F));
    const xielu op{softplus_n, softplus_p, eps != eps ? eps : beta, eps};
    return op.formula(x, m, lowp::fmax(m, -18.0F));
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
  LOWP_INLINE static float usual(float a, float b) { return math::usual_quotient(a, b); }
};

/// A gated op is gate(a) * factor(b).
template <class Activation> struct gated {
  template <class F> LOWP_INLINE static F gate(F a) { return Activation{}(a); }
  template <class F> LOWP_INLINE static F factor(F b) { return b; }
  LOWP_BINARY { return gate(a) * b; }
  LOWP_INLINE static float usual(float a, float b) { return op::usual(Activation{}, a) * b; }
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
  template <class F> LOWP_INLINE F gate(F a) const {
    const F g = lowp::min(a, limit);
    const auto z = math::exact_product(g, F(alpha));
    // With an alpha of 0, an infinite gate has a limit, though z is NaN.
    return alpha == 0.0F ? 0.5F * g : math::times_sigmoid(g, z.high, z.low);
  }
  template <class F> LOWP_INLINE F factor(F b) const { return clip{-limit, limit}(b) + 1.0F; }
  LOWP_BINARY {
    const F y = gate(a);
    return y * factor(b);
  }
  LOWP_INLINE float usual(float a, float b) const {
    const float g = lowp::min(a, limit);
    const auto z = math::exact_product(g, alpha);
    const bool is_near = lowp::abs(z.high) <= math::kFarSigmoid;
    return math::times_near_sigmoid(is_near ? g : kQuietNan, z.high, z.low) * factor(b);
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
