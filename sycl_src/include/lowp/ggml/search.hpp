// The searches for a sub-block's scale, for one sub-block in each lane.
//
// A branch of ggml's is a select here. Where it keeps the codes of the best trial, these keep what
// the codes follow from.
#pragma once

#include <lowp/ggml/block.hpp>

namespace lowp::ggml {

/// ggml treats a sub-block whose largest magnitude is below this as zeros.
inline constexpr float kNegligible = 1e-15F;

/// A pass over a sub-block: unrolled on a GPU, whose registers cannot be indexed; a loop on a CPU.
template <class F, int Size, class Body> LOWP_INLINE void sweep(Body body) {
  in_steps_of<Size, lane_count<F> == 1 ? Size : 4>(body);
}

namespace rounding {
inline constexpr float kAnchor = 0x1.8p23F;
inline constexpr i32 kAnchorBits = __builtin_bit_cast(i32, kAnchor);

/// The bits of kAnchor + nearest(x).
template <class F> LOWP_INLINE Like<i32, F> anchored(F x) {
  return (as<i32>(x + kAnchor) & 0x007FFFFF) | (kAnchorBits & ~0x007FFFFF);
}
} // namespace rounding

/// To the nearest integer, ties to even. From 2^22 on it wraps as ggml's does, which shows in the
/// bytes of tiny and huge blocks.
template <class F> LOWP_INLINE Like<i32, F> nearest(F x) {
  return rounding::anchored(x) - rounding::kAnchorBits;
}

/// nearest(x), clamped, as a float.
template <class F> LOWP_INLINE F level(F x, int low, int high) {
  using namespace rounding;
  return as<float>(lowp::clamp(anchored(x), kAnchorBits + low, kAnchorBits + high)) - kAnchor;
}

/// The block's largest `v`, at least +0.
template <class Team, class F> LOWP_INLINE F block_max(const Team& team, F v) {
  return team.fold(v, F(0), [](F a, F b) { return lowp::max(a, b); });
}

/// The block's first `v` of the largest magnitude.
template <class Team, class F> LOWP_INLINE F block_extreme(const Team& team, F v) {
  return team.fold(v, F(0), [](F a, F b) { return lowp::abs(b) > lowp::abs(a) ? b : a; });
}

/// x is near scale * code + min, with the codes level(inverse * (x - origin)).
template <class F> struct AffineFit {
  F scale;
  F min;
  F inverse;
  F origin;
};

/// Weighted least squares on codes from 0 to Plan::kTop. Trial t spreads the range over
/// kTop + kFirstStretch + t / 10 steps, and is judged by absolute or squared error.
template <class Plan, class F, int Size>
LOWP_INLINE AffineFit<F> fit_affine(const F (&x)[Size], const F (&weight)[Size]) {
  constexpr float kTop = Plan::kTop;
  const auto cost = [](F miss) LOWP_LAMBDA {
    return Plan::kAbsoluteError ? lowp::abs(miss) : miss * miss;
  };
  // Adding to -0 changes nothing, not even a sign.
  F sum_w(-0.0F);
  F sum_x(-0.0F);
  sweep<F, Size>([&](int i) LOWP_LAMBDA {
    sum_w += weight[i];
    sum_x += weight[i] * x[i];
  });
  const Range<F> range = range_of(x);
  const F low = lowp::min(range.low, 0.0F);
  const F inverse = kTop / (range.high - low);

  AffineFit<F> best{1.0F / inverse, low, inverse, low};
  F least_error(0);
  sweep<F, Size>([&](int i) LOWP_LAMBDA {
    const F code = level(inverse * (x[i] - low), 0, Plan::kTop);
    least_error += weight[i] * cost(best.scale * code + low - x[i]);
  });

#pragma nounroll
  for (int t = 0; t < Plan::kTrials; ++t) {
    const float steps = Plan::kFirstStretch + 0.1F * static_cast<float>(t) + kTop;
    const F origin = best.min;
    const F trial = steps / (range.high - origin);
    F codes[Size];
    F sum_c(0);
    F sum_cc(0);
    F sum_cx(0);
    sweep<F, Size>([&](int i) LOWP_LAMBDA {
      codes[i] = level(trial * (x[i] - origin), 0, Plan::kTop);
      const F weighted = weight[i] * codes[i];
      sum_c += weighted;
      sum_cc += weighted * codes[i];
      sum_cx += weighted * x[i];
    });
    const F determinant = sum_w * sum_cc - sum_c * sum_c;
    const F free_min = (sum_cc * sum_x - sum_c * sum_cx) / determinant;
    // The stored minimum cannot be positive; the line then goes through zero.
    const auto pinned = free_min > 0.0F;
    const F min = pinned ? F(0) : free_min;
    const F scale =
        (pinned ? sum_cx : sum_w * sum_cx - sum_x * sum_c) / (pinned ? sum_cc : determinant);
    F error(0);
    sweep<F, Size>([&](int i)
                       LOWP_LAMBDA { error += weight[i] * cost(scale * codes[i] + min - x[i]); });
    const auto better = determinant > 0.0F && error < least_error;
    least_error = better ? error : least_error;
    best = {better ? scale : best.scale, better ? min : best.min, better ? trial : best.inverse,
            better ? origin : best.origin};
  }
  const auto flat = range.high == low;
  return {flat ? F(0) : best.scale, flat ? low : best.min, flat ? F(0) : best.inverse,
          flat ? low : best.origin};
}

/// x is near scale * level, with the levels Plan::level(inverse * x).
template <class F> struct ScaleFit {
  F scale;
  F inverse;
};

/// Least squares through zero, weighted by x^2, over the trials Plan::inverse(t, extreme).
template <class Plan, class F, int Size>
LOWP_INLINE ScaleFit<F> fit_scale(const SubBlock<F, Size>& sub) {
  const F peak = extreme(sub);
  ScaleFit<F> best{};
  F merit(0);
#pragma nounroll
  for (int t = 0; t < Plan::kTrials; ++t) {
    const F inverse = Plan::inverse(t, peak);
    F sum_lx(0);
    F sum_ll(0);
    sweep<F, Size>([&](int i) LOWP_LAMBDA {
      const F x = sub.x[i];
      const F level = Plan::level(inverse * x);
      sum_lx += Plan::product(x * x, x, level);
      sum_ll += x * x * level * level;
    });
    const F scale = Plan::usable(sum_ll) ? sum_lx / sum_ll : F(0);
    const auto better = Like<i32, F>(t) == 0 || (sum_ll > 0.0F && sum_lx * sum_lx > merit * sum_ll);
    merit = better ? scale * sum_lx : merit;
    best = {better ? scale : best.scale, better ? inverse : best.inverse};
  }
  return {sub.largest < kNegligible ? F(0) : best.scale, best.inverse};
}

/// The same aim by another road: levels in [-Reach, Reach) change one at a time while that helps.
/// Returns the scale.
template <int Reach, class F, int Size>
LOWP_INLINE F refine_levels(const SubBlock<F, Size>& sub, F (&levels)[Size]) {
  const auto empty = sub.largest < kNegligible;
  const F inverse = float{-Reach} / extreme(sub);
  F sum_lx(0);
  F sum_ll(0);
  sweep<F, Size>([&](int i) LOWP_LAMBDA {
    const F x = sub.x[i];
    levels[i] = empty ? F(-Reach) : level(inverse * x, -Reach, Reach - 1);
    sum_lx += x * x * x * levels[i];
    sum_ll += x * x * levels[i] * levels[i];
  });
  // A lane that a pass leaves alone stays so, and may wait for the others.
  bool changed = true;
#pragma nounroll
  for (int pass = 0; pass < 5 && changed; ++pass) {
    changed = false;
    sweep<F, Size>([&](int i) LOWP_LAMBDA {
      const F x = sub.x[i];
      const F weight = x * x;
      const F others_lx = sum_lx - weight * x * levels[i];
      const F others_ll = sum_ll - weight * levels[i] * levels[i];
      const F trial = level(x * others_ll / others_lx, -Reach, Reach - 1);
      const F lx = others_lx + weight * x * trial;
      const F ll = others_ll + weight * trial * trial;
      const auto better = !empty && others_lx > 0.0F && trial != levels[i] && ll > 0.0F &&
                          lx * lx * sum_ll > sum_lx * sum_lx * ll;
      // Changes are rare. With a branch, the CPU starts the next step before this one's division
      // is done; with selects alone it could not.
      if (any(better)) [[unlikely]] {
        levels[i] = better ? trial : levels[i];
        sum_lx = better ? lx : sum_lx;
        sum_ll = better ? ll : sum_ll;
        changed = true;
      }
    });
  }
  return !empty && sum_ll > 0.0F ? sum_lx / sum_ll : F(0);
}

} // namespace lowp::ggml
