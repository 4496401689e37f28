// The search of iq2 and iq3, which store signs apart and take magnitudes from a grid. Each trial
// rounds the magnitudes under a scale, moves every group to the grid, and fits the scale again.
//
// A Plan has
//
//   Grid                     its Patterns
//   kReach, kStep            trial t, from -kReach to kReach, takes the top magnitude to the top
//                            odd number + t * kStep
//   kEvenSigns               whether each eight values have an even count of negative signs
//   kEmptyBelow              a sub-block below this magnitude is not searched
//   kRevisit                 which groups are rounded once more, under the best trial's scale
//   kFitsTop                 whether the top magnitude is fitted, rather than the largest
#pragma once

#include <lowp/ggml/neighbours.hpp>

namespace lowp::ggml {

enum class Revisit : u8 {
  moved,        ///< those that the best trial had to move to the grid
  all_if_moved, ///< all, if it moved any or no trial was any good
  all,
};

/// What the search of a sub-block finds.
template <class F, int Size, int GroupSize> struct GridFit {
  using U = Like<u32, F>;
  U points[Size / GroupSize];
  U signs[Size / 8]; ///< a bit for each value
  F scale;           ///< not negative; for an empty sub-block it is 0, as are the signs
};

/// Takes the signs off eight values, and returns them. To make their count even, the value that
/// matters least gets the wrong sign, and so a negative magnitude.
template <bool Even, class F>
LOWP_INLINE Like<u32, F> take_signs(const F* x, const F* weight, F* magnitude) {
  using U = Like<u32, F>;
  U signs(0);
  U odd(0);
  U weakest(1);
  F least = weight[0] * x[0] * x[0];
  unrolled<8>([&](int i) LOWP_LAMBDA {
    signs |= x[i] < 0.0F ? U(1U << i) : U(0);
    odd = x[i] < 0.0F ? ~odd : odd;
    const F matters = weight[i] * x[i] * x[i];
    weakest = matters < least ? U(1U << i) : weakest;
    least = lowp::min(least, matters);
  });
  signs ^= Even ? weakest & odd : U(0);
  unrolled<8>([&](int i) LOWP_LAMBDA { magnitude[i] = (signs & (1U << i)) != 0U ? -x[i] : x[i]; });
  return signs;
}

/// The points of a sub-block's groups as its scale shrinks from trial to trial. Most trials leave
/// a group's pattern and its nearest neighbour as they were, and then nothing is looked up.
template <class Grid, class F, int Size> struct GridWalk {
  using U = Like<u32, F>;
  static constexpr int kGroups = Size / Grid::kSize;
  F x[Size];
  F weight[Size]; ///< for choosing among neighbours
  F total_weight[kGroups];
  U patterns[kGroups];
  U points[kGroups];
  F floors[kGroups]; ///< a point holds for its pattern while the scale is above this

  /// Rounds group g under `inverse`, and moves it to the grid in the lanes of `wanted`. `largest`
  /// bounds the magnitudes.
  template <class Mask>
  LOWP_INLINE void step(const u32* table, int g, F inverse, F scale, F largest, Mask wanted) {
    const Group<F> group{x + g * Grid::kSize, weight + g * Grid::kSize, scale};
    const U pattern = Grid::from_levels([&](int i) LOWP_LAMBDA {
      return lowp::clamp(nearest(0.5F * (inverse * group.x[i] - 1.0F)), 0, Grid::kLevels - 1);
    });
    const auto stale = wanted && (pattern != patterns[g] || !(scale > floors[g]));
    patterns[g] = pattern;
    points[g] = stale ? pattern : points[g];
    floors[g] = stale ? F(-kInfinity) : floors[g];

    const U numbers = Grid::number(pattern);
    const F span = scale * float{2 * Grid::kLevels - 1} + largest;
    // The last term covers what underflows.
    const F margins = total_weight[g] * span * span * 0x1p-16F + 0x1p-100F;
    for_lanes_in(stale, [&](u32 k) LOWP_LAMBDA {
      const Neighbours<Grid, F> neighbours(table, table[lane_at(numbers, k)]);
      if (neighbours.count != 0) {
        const auto found = neighbours.lasting_point(group, k, lane_at(margins, k));
        lane_at(points[g], k) = found.point;
        lane_at(floors[g], k) = found.floor;
      }
    });
  }
};

template <class Plan, class F, int Size>
LOWP_INLINE auto fit_magnitudes(const SubBlock<F, Size>& sub, const F (&weight)[Size],
                                const u32* table) {
  using Grid = typename Plan::Grid;
  using U = Like<u32, F>;
  using I = Like<i32, F>;
  constexpr int kGroups = Size / Grid::kSize;
  constexpr float kTopOdd = 2 * Grid::kLevels - 1;
  GridFit<F, Size, Grid::kSize> fit;
  GridWalk<Grid, F, Size> walk;

  for_each_part<F, Size / 8>([&](int k) LOWP_LAMBDA {
    fit.signs[k] = take_signs<Plan::kEvenSigns>(sub.x + 8 * k, weight + 8 * k, walk.x + 8 * k);
  });
  F top(0);
  for_each_part<F, kGroups>([&](int g) LOWP_LAMBDA {
    walk.total_weight[g] = 0;
    unrolled<Grid::kSize>([&](int j) LOWP_LAMBDA {
      const int i = g * Grid::kSize + j;
      top = lowp::max(top, walk.x[i]);
      walk.weight[i] = lowp::sqrt(weight[i]);
      walk.total_weight[g] += walk.weight[i];
    });
    walk.patterns[g] = 0;
    walk.points[g] = fit.points[g] = Grid::kLowest;
    walk.floors[g] = 0;
  });
  auto searched = top >= Plan::kEmptyBelow;
  fit.scale = top / kTopOdd;
  if constexpr (Plan::kFitsTop) {
    F steps[Size];
    fit.scale = fit_steps<Grid::kLevels + 1>(walk.x, weight, steps);
    top = fit.scale * float{Grid::kLevels};
    searched = searched && top > 0.0F;
  }

  F merit(0);
  U moved(Plan::kRevisit == Revisit::moved ? 0U : ~0U); // a bit for each group
  // The last round is the revisit, which starts from the best trial's points.
#pragma nounroll
  for (int t = -Plan::kReach; t <= Plan::kReach + 1; ++t) {
    const bool revisits = t > Plan::kReach;
    const F inverse = revisits ? 1.0F / fit.scale : (kTopOdd + to<float>(t) * Plan::kStep) / top;
    const F scale = revisits ? fit.scale : 1.0F / inverse;
    // With an infinite inverse, ggml on x86 ends up with level 0.
    const F rounding = inverse < kInfinity ? inverse : F(0);
    U wanted = searched ? U(~0U) : U(0);
    if (revisits) {
      const U chosen = Plan::kRevisit == Revisit::moved ? moved : moved != 0U ? U(~0U) : U(0);
      wanted &= fit.scale > 0.0F ? chosen : U(0);
    }
    U moves(0);
    for_each_part<F, kGroups>([&](int g) LOWP_LAMBDA {
      if (revisits) {
        walk.points[g] = fit.points[g];
        walk.patterns[g] = 0;
      }
      walk.step(table, g, rounding, scale, sub.largest, (wanted & (1U << g)) != 0U);
    });
    F sum_qx(0);
    F sum_qq(0);
    for_each_part<F, kGroups>([&](int g) LOWP_LAMBDA {
      moves |= walk.points[g] != walk.patterns[g] ? U(1U << g) : U(0);
      unrolled<Grid::kSize>([&](int j) LOWP_LAMBDA {
        const int i = g * Grid::kSize + j;
        const F q = odd_at(walk.points[g], j);
        sum_qx += weight[i] * walk.x[i] * q;
        sum_qq += weight[i] * q * q;
      });
    });
    const auto kept =
        wanted != 0U && (I(revisits) != 0 || (sum_qq > 0.0F && sum_qx * sum_qx > merit * sum_qq));
    fit.scale = kept && sum_qq > 0.0F ? sum_qx / sum_qq : fit.scale;
    merit = kept ? fit.scale * sum_qx : merit;
    if constexpr (Plan::kRevisit != Revisit::all) {
      moved = kept ? moves : moved;
    }
    unrolled<kGroups>([&](int g)
                          LOWP_LAMBDA { fit.points[g] = kept ? walk.points[g] : fit.points[g]; });
  }

  unrolled<Size / 8>([&](int k) LOWP_LAMBDA {
    fit.signs[k] = searched ? (fit.scale < 0.0F ? fit.signs[k] ^ 255U : fit.signs[k]) : U(0);
  });
  fit.scale = searched ? lowp::abs(fit.scale) : F(0);
  return fit;
}

} // namespace lowp::ggml
