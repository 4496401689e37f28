// The searches for a sub-block's scale, for one sub-block in each lane.
//
// Lanes cannot branch apart, so where ggml branches, these compute both sides and select. And where
// ggml keeps the codes of the best trial, these keep the numbers from which to compute them again.
#pragma once

#include <lowp/ggml/team.hpp>

namespace lowp::ggml {

/// ggml treats a sub-block whose largest magnitude is below this as zeros.
inline constexpr float kNegligible = 1e-15F;

/// A pass over a sub-block: unrolled on a GPU, whose registers cannot be indexed; a loop on a CPU.
template <class F, int Size, class Body> LOWP_INLINE void sweep(Body body) {
  in_steps_of<Size, lane_count<F> == 1 ? Size : 4>(body);
}

/// The same for a few large parts of a sub-block, of which a CPU's loop takes one at a time.
template <class F, int Count, class Body> LOWP_INLINE void for_each_part(Body body) {
  in_steps_of<Count, lane_count<F> == 1 ? Count : 1>(body);
}

template <class F, int Size> LOWP_INLINE F sum_of(const F (&terms)[Size]) {
  F sum(0);
  sweep<F, Size>([&](int i) LOWP_LAMBDA { sum += terms[i]; });
  return sum;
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

/// The same in fewer instructions, for an x below 2^22 in magnitude. Clamping the bits as integers
/// leaves a CPU's multipliers free.
template <class F> LOWP_INLINE F small_level(F x, int low, int high) {
  using namespace rounding;
  return as<float>(lowp::clamp(as<i32>(x + kAnchor), kAnchorBits + low, kAnchorBits + high)) -
         kAnchor;
}

/// The block's largest `v`, at least +0.
template <class Team, class F> LOWP_INLINE F block_max(const Team& team, F v) {
  return team.fold(v, F(0), Max());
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
/// kTop + kFirstStretch + t * kStretch steps, and is judged by absolute or squared error.
template <class Plan, class F, int Size>
LOWP_INLINE AffineFit<F> fit_affine(const F (&x)[Size], const F (&weight)[Size]) {
  constexpr float kTop = Plan::kTop;
  const auto cost = [](F miss) LOWP_LAMBDA {
    return Plan::kAbsoluteError ? lowp::abs(miss) : miss * miss;
  };
  // ggml starts each sum from its first term. Starting from -0 gives the same bits.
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
    const float steps = Plan::kFirstStretch + Plan::kStretch * static_cast<float>(t) + kTop;
    const F origin = best.min;
    const F trial = steps / (range.high - origin);
    F codes[Size];
    F sum_c(0);
    F sum_cc(0);
    F sum_cx(0);
    const auto add_up = [&](auto rounded) LOWP_LAMBDA {
      sweep<F, Size>([&](int i) LOWP_LAMBDA {
        codes[i] = rounded(trial * (x[i] - origin), 0, Plan::kTop);
        const F weighted = weight[i] * codes[i];
        sum_c += weighted;
        sum_cc += weighted * codes[i];
        sum_cx += weighted * x[i];
      });
    };
    // A GPU would hold both passes unrolled, so it always takes the general one.
    const F furthest = lowp::max(lowp::abs(range.high - origin), lowp::abs(range.low - origin));
    if (lane_count<F> == 1 || any(!(lowp::abs(trial) * furthest < 0x1p21F))) {
      add_up([](F v, int from, int to) LOWP_LAMBDA { return level(v, from, to); });
    } else {
      add_up([](F v, int from, int to) LOWP_LAMBDA { return small_level(v, from, to); });
    }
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

/// fit_affine's plan for every format that has importance.
template <int Top> struct FineAffine {
  static constexpr int kTop = Top, kTrials = 37;
  static constexpr float kFirstStretch = -0.9F, kStretch = 0.05F;
  static constexpr bool kAbsoluteError = false;
};

/// x is near scale * level, with the levels Plan::level(inverse * x).
template <class F> struct ScaleFit {
  F scale;
  F inverse;
};

/// The weighted sums of level * x and of level^2, which give the best scale for those levels.
template <class F> struct LevelSums {
  F lx;
  F ll;
};

/// Gives the LevelSums of x under any inverse scale.
template <class Plan, class F, int Size> struct LevelSummer {
  const F (&x)[Size];
  const F (&weight)[Size];
  F weighted_x[Size];

  LOWP_INLINE LevelSummer(const F (&x)[Size], const F (&weight)[Size]) : x(x), weight(weight) {
    sweep<F, Size>([&](int i) LOWP_LAMBDA { weighted_x[i] = weight[i] * x[i]; });
  }

  LOWP_INLINE LevelSums<F> operator()(F inverse) const {
    LevelSums<F> sums{};
    sweep<F, Size>([&](int i) LOWP_LAMBDA {
      const F level = Plan::level(inverse * x[i]);
      sums.lx += Plan::kLevelLast ? weighted_x[i] * level : weight[i] * level * x[i];
      sums.ll += weight[i] * level * level;
    });
    return sums;
  }
};

/// The best of the trials Plan::inverse(t, extreme), whose LevelSums are sums_of(t, inverse). A
/// turn of the loop makes `Step` trials.
template <class Plan, int Step, class F, int Size, class Sums>
LOWP_INLINE ScaleFit<F> best_trial(const SubBlock<F, Size>& sub, Sums sums_of) {
  const F peak = extreme(sub);
  ScaleFit<F> best{};
  F merit(0);
  in_steps_of<Plan::kTrials, Step>([&](int t) LOWP_LAMBDA {
    const F inverse = Plan::inverse(t, peak);
    const auto [lx, ll] = sums_of(t, inverse);
    const F scale = Plan::usable(ll) ? lx / ll : F(0);
    const auto better = Like<i32, F>(t) == 0 || (ll > 0.0F && lx * lx > merit * ll);
    merit = better ? scale * lx : merit;
    best = {better ? scale : best.scale, better ? inverse : best.inverse};
  });
  return {sub.largest < kNegligible ? F(0) : best.scale, best.inverse};
}

/// Weighted least squares through zero.
template <class Plan, class F, int Size>
LOWP_INLINE ScaleFit<F> fit_scale(const SubBlock<F, Size>& sub, const F (&weight)[Size]) {
  const LevelSummer<Plan, F, Size> sums(sub.x, weight);
  return best_trial<Plan, 1>(sub, [&](int /*t*/, F inverse) LOWP_LAMBDA { return sums(inverse); });
}

/// fit_scale for values that all sub-blocks of a block have in common. They share the trials out.
template <class Plan, class Team, class F, int Size>
LOWP_INLINE ScaleFit<F> fit_scale_together(const Team& team, const SubBlock<F, Size>& common,
                                           const F (&weight)[Size]) {
  constexpr int kSubs = Team::kSubs, kRounds = (Plan::kTrials + kSubs - 1) / kSubs;
  F lx[kRounds][kSubs];
  F ll[kRounds][kSubs];
  const F peak = extreme(common);
  const LevelSummer<Plan, F, Size> sums(common.x, weight);
  for_each_part<F, kRounds>([&](int round) LOWP_LAMBDA {
    const auto t = as<i32>(members<Team>()) + round * kSubs;
    const LevelSums<F> own = sums(Plan::inverse(t, peak));
    collect(team, own.lx, lx[round]);
    collect(team, own.ll, ll[round]);
  });
  // Unrolled on a GPU, so that the sums stay in registers.
  constexpr int kStep = lane_count<F> == 1 ? Plan::kTrials : 1;
  return best_trial<Plan, kStep>(common, [&](int t, F /*inverse*/) LOWP_LAMBDA {
    return LevelSums<F>{lx[t / kSubs][t % kSubs], ll[t / kSubs][t % kSubs]};
  });
}

/// fit_scale's plan for the levels [-Reach, Reach). With a Reach of 32, the trials scale the
/// extreme value to -32, then to -31.1, -31.2 and so on to -32.9.
template <int Reach> struct EvenLevels {
  static constexpr int kTrials = 19;
  static constexpr bool kLevelLast = true; ///< in ggml's product of weight, x and level
  template <class I, class F> LOWP_INLINE static F inverse(I t, F peak) {
    const I tenths = t == 0 ? I(0) : t < 10 ? t - 10 : t - 9;
    return -(float{Reach} + 0.1F * to<float>(tenths)) / peak;
  }
  /// Only an empty sub-block, whose levels are not used, has a large x here.
  template <class F> LOWP_INLINE static F level(F x) { return small_level(x, -Reach, Reach - 1); }
  template <class F> LOWP_INLINE static auto usable(F sum) { return sum != 0.0F; }

  /// The level that `fit` gives the i-th value. An empty sub-block gets the lowest.
  template <class F, int Size>
  LOWP_INLINE static F level_of(const ScaleFit<F>& fit, const SubBlock<F, Size>& sub, int i) {
    return sub.largest < kNegligible ? F(-Reach) : level(fit.inverse * sub.x[i]);
  }
};

/// Fits x, which is seldom negative, as scale * steps with at most `Top` steps, and returns the
/// scale. The best of nine trials is refined one value at a time. ggml keeps the steps in bytes, so
/// negative ones wrap.
template <int Top, class F, int Size>
LOWP_INLINE F fit_steps(const F (&x)[Size], const F (&weight)[Size], F (&steps)[Size]) {
  using I = Like<i32, F>;
  const auto rounded = [](F ideal) LOWP_LAMBDA { return lowp::min(nearest(ideal), Top); };
  F top(0);
  sweep<F, Size>([&](int i) LOWP_LAMBDA { top = lowp::max(top, x[i]); });
  const auto empty = top < kNegligible;

  F inverse(0);
  F least_error(0);
#pragma nounroll
  for (int t = 0; t < 9; ++t) {
    const int tenths = t == 0 ? 0 : t < 5 ? t - 5 : t - 4;
    const F trial = (0.1F * static_cast<float>(tenths) + Top) / top;
    const F scale = 1.0F / trial;
    F error(0);
    sweep<F, Size>([&](int i) LOWP_LAMBDA {
      const F miss = x[i] - scale * to<float>(rounded(trial * x[i]) & (t == 0 ? 255 : -1));
      error += weight[i] * miss * miss;
    });
    const auto better = I(t) == 0 || error < least_error;
    least_error = better ? error : least_error;
    inverse = better ? trial : inverse;
  }

  F sum_sx(0);
  F sum_ss(0);
  sweep<F, Size>([&](int i) LOWP_LAMBDA {
    const I step = empty ? I(0) : rounded(inverse * x[i]);
    steps[i] = to<float>(step & 255);
    sum_sx += weight[i] * x[i] * to<float>(step);
    sum_ss += weight[i] * to<float>(step) * to<float>(step);
  });
  bool changed = true;
#pragma nounroll
  for (int pass = 0; pass < 5 && changed; ++pass) {
    changed = false;
    sweep<F, Size>([&](int i) LOWP_LAMBDA {
      const F others_sx = sum_sx - weight[i] * x[i] * steps[i];
      const F others_ss = sum_ss - weight[i] * steps[i] * steps[i];
      const I step = rounded(x[i] * others_ss / others_sx);
      const F trial = to<float>(step);
      const F sx = others_sx + weight[i] * x[i] * trial;
      const F ss = others_ss + weight[i] * trial * trial;
      const auto better = others_sx > 0.0F && others_ss > 0.0F && trial != steps[i] &&
                          sx * sx * sum_ss > sum_sx * sum_sx * ss;
      // Changes are rare. With a branch, the CPU starts the next step before this one's division
      // is done; with selects alone it could not.
      if (any(better)) [[unlikely]] {
        steps[i] = better ? to<float>(step & 255) : steps[i];
        sum_sx = better ? sx : sum_sx;
        sum_ss = better ? ss : sum_ss;
        changed = true;
      }
    });
  }
  return sum_ss > 0.0F ? sum_sx / sum_ss : F(0);
}

} // namespace lowp::ggml
