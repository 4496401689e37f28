// q3_k's search. It minimizes the same weighted error as fit_scale, but not over trial scales: it
// goes round the sub-block, and changes one level at a time for as long as that helps.
#pragma once

#include <lowp/ggml/search.hpp>

namespace lowp::ggml {

/// ggml goes round at most this often, and stops after a round that changes nothing.
inline constexpr int kRefiningPasses = 5;

/// The sums of a sub-block whose levels are in [-Reach, Reach), under the weights x^2.
template <int Reach, class F> struct Refinement {
  LevelSums<F> sums{};

  LOWP_INLINE static LevelSums<F> terms(F x, F level) {
    return {x * x * x * level, x * x * level * level};
  }

  /// One step: tries the level that x has under the scale that suits all the other values. Returns
  /// whether any lane changed.
  LOWP_INLINE bool improve(F x, F& current) {
    const LevelSums<F> own = terms(x, current);
    const LevelSums<F> others{sums.lx - own.lx, sums.ll - own.ll};
    const F trial = level(x * others.ll / others.lx, -Reach, Reach - 1);
    const LevelSums<F> tried = terms(x, trial);
    const F lx = others.lx + tried.lx;
    const F ll = others.ll + tried.ll;
    const auto better = others.lx > 0.0F && trial != current && ll > 0.0F &&
                        lx * lx * sums.ll > sums.lx * sums.lx * ll;
    current = better ? trial : current;
    sums = {better ? lx : sums.lx, better ? ll : sums.ll};
    return any(better);
  }

  /// GPU: every step, as in ggml.
  LOWP_INLINE void take_all_steps(const F (&x)[16], F (&levels)[16]) {
    bool changed = true;
#pragma nounroll
    for (int pass = 0; pass < kRefiningPasses && changed; ++pass) {
      changed = false;
      unrolled<16>([&](int i) LOWP_LAMBDA { changed |= improve(x[i], levels[i]); });
    }
  }

  /// CPU: the same result. Most steps would find the same level again in every lane, which shows
  /// without a division. After 16 steps without a change, none can follow.
  LOWP_INLINE void take_needed_steps(const F (&x)[16], F (&levels)[16]) {
    // All terms have one sign, so a lane with a negative sum never changes.
    const auto may_change = sums.lx > 0.0F;
#pragma nounroll
    for (u32 step = 0, end = 16; step < end; ++step) {
      const u32 i = step % 16;
      const LevelSums<F> own = terms(x[i], levels[i]);
      const F dividend = x[i] * (sums.ll - own.ll);
      const F divisor = sums.lx - own.lx;
      // A quotient between these two rounds to the level that the value has.
      const F low = levels[i] == -Reach ? F(-0x1p20F) : levels[i] - 0.499F;
      const F high = levels[i] == Reach - 1 ? F(0x1p20F) : levels[i] + 0.499F;
      if (any(may_change && !(dividend > low * divisor && dividend < high * divisor)))
          [[unlikely]] {
        end = improve(x[i], levels[i]) ? lowp::min(step + 1 + 16, kRefiningPasses * 16U) : end;
      }
    }
  }
};

/// Fills `levels`, and returns the scale.
template <int Reach, class F>
LOWP_INLINE F refine_levels(const SubBlock<F, 16>& sub, F (&levels)[16]) {
  const auto empty = sub.largest < kNegligible;
  const F inverse = float{-Reach} / extreme(sub);
  Refinement<Reach, F> fit;
  sweep<F, 16>([&](int i) LOWP_LAMBDA {
    const F x = sub.x[i];
    levels[i] = empty ? F(-Reach) : level(inverse * x, -Reach, Reach - 1);
    const LevelSums<F> own = fit.terms(x, levels[i]);
    fit.sums = {fit.sums.lx + own.lx, fit.sums.ll + own.ll};
  });
  // With a sum that is not a number, no step changes an empty sub-block.
  fit.sums.lx = empty ? F(kQuietNan) : fit.sums.lx;
  if constexpr (lane_count<F> == 1) {
    fit.take_all_steps(sub.x, levels);
  } else {
    fit.take_needed_steps(sub.x, levels);
  }
  return !empty && fit.sums.ll > 0.0F ? fit.sums.lx / fit.sums.ll : F(0);
}

} // namespace lowp::ggml
