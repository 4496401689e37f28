// The arithmetic of attention's online softmax, for scores and values of any size.
//
// The fast path rounds each score, product * factor + mask, to float32. That is close enough while
// the row's largest score is small. Otherwise the fallback subtracts the largest score's product
// and mask from each key's own, so that no score is rounded.
#pragma once

#include <lowp/math.hpp>

namespace lowp::attention {

inline constexpr float kLargestFloat = 0x1.fffffep127F;

/// Whether a row whose largest rounded score is `top` needs the fallback. Up to the default limit,
/// a score that counts is rounded by at most 2^-18, which leaves an NMSE of about 5e-12.
template <class F> LOWP_INLINE auto is_far(F top, float limit = 64.0F) {
  return lowp::abs(top) > limit && top != -kInfinity;
}

/// e^(score - top), for a `top` that is no smaller. It is 0 for a score of -infinity.
template <class F> LOWP_INLINE F weight(F score, float top) {
  return math::short_exp(lowp::max(score - (top > -kInfinity ? top : 0.0F), -88.0F));
}

/// The unevaluated product * factor + added. For a hidden key, `added` is -infinity and `product`
/// may be NaN. A score that is a float already has a product of 0.
template <class F> struct Score {
  F product = 0.0F;
  F added = -kInfinity;
};

struct Scaling {
  /// The softcap if there is one, and else the scale.
  float factor;

  /// Only a hidden key gives -infinity, so that a score which overflows is far.
  template <class F> LOWP_INLINE F rounded(Score<F> s) const {
    const F found = lowp::max(lowp::fma(s.product, factor, s.added), -kLargestFloat);
    return s.added == -kInfinity ? s.added : found;
  }

  /// a - b, within an ulp or two however much cancels. Halves cannot overflow.
  template <class F> LOWP_INLINE F difference(Score<F> a, Score<F> b) const {
    F found = a.added - b.added;
    if (any(a.product != 0.0F || b.product != 0.0F)) {
      const auto products = math::exact_sum(0.5F * a.product, -0.5F * b.product);
      const auto added = math::exact_sum(0.5F * a.added, -0.5F * b.added);
      const F high = lowp::fma(products.high, factor, added.high);
      const F low = lowp::fma(products.low, factor, added.low);
      found = 2.0F * (lowp::abs(high) < kInfinity ? high + low : high);
    }
    return is_hidden(a) ? F(-kInfinity) : is_hidden(b) ? F(kInfinity) : found;
  }

  /// `a`, unless `b` is larger.
  template <class F> LOWP_INLINE Score<F> larger(Score<F> a, Score<F> b) const {
    const auto takes_b = difference(b, a) > 0.0F;
    return {takes_b ? b.product : a.product, takes_b ? b.added : a.added};
  }

  /// Of all lanes.
  template <class F> LOWP_INLINE Score<float> largest(Score<F> s) const {
    if constexpr (lane_count<F> == 1) {
      return s;
    } else {
      using Half = Score<HalfOf<F>>;
      return largest(larger(Half{s.product.lo, s.added.lo}, Half{s.product.hi, s.added.hi}));
    }
  }

  /// e^(s - top), for a `top` that is no smaller.
  template <class F> LOWP_INLINE F exact_weight(Score<F> s, Score<F> top) const {
    return math::short_exp(lowp::clamp(difference(s, top), -88.0F, 0.0F));
  }

private:
  /// By its mask, or by a product that is itself infinite.
  template <class F> LOWP_INLINE auto is_hidden(Score<F> s) const {
    return s.added == -kInfinity || s.product == lowp::copysign(kInfinity, 0.0F - factor);
  }
};

/// A row whose sums of values overflow is summed again with its weights times this. A weight is at
/// most 1, and there are at most 2^24 keys.
inline constexpr float kLowered = 0x1p-25F;

/// sums / weights, or zeros for a row that has seen nothing. If `is_lowered`, the sums are those
/// under kLowered. A mean of finite values is finite, however it was rounded.
template <class F> LOWP_INLINE F mean(F sums, float weights, bool is_lowered = false) {
  const F found = sums * (weights > 0.0F ? math::quotient(1.0F, weights) : weights);
  if (!is_lowered) [[likely]] {
    return found;
  }
  const F raised = lowp::clamp(found * (1 / kLowered), -kLargestFloat, kLargestFloat);
  return lowp::abs(found) < kInfinity ? raised : found;
}

} // namespace lowp::attention
