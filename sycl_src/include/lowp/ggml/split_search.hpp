// The search of iq1, whose values are -1, 0 or 1, plus or minus 1/8. It tries every way to split a
// sub-block's sorted values into those three levels, and then moves each eight to the grid.
#pragma once

#include <lowp/ggml/neighbours.hpp>

namespace lowp::ggml {

using TernaryGrid = Patterns<8, 3>;
inline constexpr float kShift = 0.125F;

/// Where each value of a sub-block comes in ascending order. Equal values keep their order.
template <class F, int Size> struct Ranks {
  using I = Like<i32, F>;
  I of[Size];

  LOWP_INLINE explicit Ranks(const F (&x)[Size]) {
#pragma nounroll
    for (int i = 0; i < Size; ++i) {
      I before(0);
#pragma nounroll
      for (int j = 0; j < i; ++j) {
        const I in_order = x[j] <= x[i] ? I(1) : I(0);
        before += in_order;
        of[j] += 1 - in_order;
      }
      of[i] = before;
    }
  }

  /// Puts each value(i) in its place.
  template <class Value> LOWP_INLINE void sort(F* sorted, Value value) const {
#pragma nounroll
    for (int i = 0; i < Size; ++i) {
      const F v = value(i);
      unrolled<lane_count<F>>(
          [&](int k) LOWP_LAMBDA { lane_at(sorted[lane_at(of[i], k)], k) = lane(v, k); });
    }
  }
};

/// The best split so far. The sorted values before `low` get -1, and those from `high` on get 1.
template <class F> struct Split {
  using I = Like<i32, F>;
  F merit = -0x1.fffffep127F;
  F scale = 0;
  I choice = -1; ///< low, high and the shifts, a byte each

  /// Bit 1 of `shifts` is set if the first half of the sub-block is shifted down, and bit 0 if the
  /// second is.
  LOWP_INLINE void consider(F sum_qx, F sum_qq, int low, int high, int shifts) {
    const F own_scale = sum_qx / sum_qq;
    const auto better = sum_qq > 0.0F && sum_qx * sum_qx > merit * sum_qq;
    merit = better ? own_scale * sum_qx : merit;
    scale = better ? own_scale : scale;
    choice = better ? I(low | high << 8 | shifts << 16) : choice;
  }
};

/// iq1_s: both halves have the same shift, and the sums are differences of running sums.
template <class F, int Size>
LOWP_INLINE Split<F> split_with_one_shift(const Ranks<F, Size>& ranks, const F (&x)[Size],
                                          const F (&weight)[Size]) {
  F sums_x[Size + 1];
  F sums_w[Size + 1];
  sums_x[0] = sums_w[0] = 0;
  ranks.sort(sums_x + 1, [&](int i) LOWP_LAMBDA { return weight[i] * x[i]; });
  ranks.sort(sums_w + 1, [&](int i) LOWP_LAMBDA { return weight[i]; });
  sweep<F, Size>([&](int j) LOWP_LAMBDA {
    sums_x[j + 1] += sums_x[j];
    sums_w[j + 1] += sums_w[j];
  });
  Split<F> best;
#pragma nounroll
  for (int low = 0; low <= Size; ++low) {
#pragma nounroll
    for (int high = low; high <= Size; ++high) {
      unrolled<2>([&](int down) LOWP_LAMBDA {
        const float q = down != 0 ? -kShift : kShift;
        const F sum_qx = sums_x[low] * (q - 1) + (sums_x[high] - sums_x[low]) * q +
                         (sums_x[Size] - sums_x[high]) * (q + 1);
        const F sum_qq = sums_w[low] * (q - 1) * (q - 1) + (sums_w[high] - sums_w[low]) * q * q +
                         (sums_w[Size] - sums_w[high]) * (q + 1) * (q + 1);
        best.consider(sum_qx, sum_qq, low, high, 3 * down);
      });
    }
  }
  return best;
}

/// iq1_m: each half has its own shift. ggml adds every split's terms up in sorted order, so splits
/// share the sums of the terms that they start with.
template <class F, int Size>
LOWP_INLINE Split<F> split_with_two_shifts(const Ranks<F, Size>& ranks, const F (&x)[Size],
                                           const F (&weight)[Size]) {
  F sorted_x[Size];
  F sorted_w[Size];
  F opposed[Size]; // the shift, if the first half goes up and the second down
  ranks.sort(sorted_x, [&](int i) LOWP_LAMBDA { return x[i]; });
  ranks.sort(sorted_w, [&](int i) LOWP_LAMBDA { return weight[i]; });
  ranks.sort(opposed, [&](int i) LOWP_LAMBDA { return F(i < Size / 2 ? kShift : -kShift); });

  struct Sums {
    F qx[4];
    F qq[4];
  };
  const auto add = [&](Sums& sums, int j, float level) LOWP_LAMBDA {
    const F q[4] = {F(level + kShift), level + opposed[j], level - opposed[j], F(level - kShift)};
    unrolled<4>([&](int shifts) LOWP_LAMBDA {
      sums.qx[shifts] += sorted_w[j] * q[shifts] * sorted_x[j];
      sums.qq[shifts] += sorted_w[j] * q[shifts] * q[shifts];
    });
  };
  Split<F> best;
  Sums below_low{};
#pragma nounroll
  for (int low = 0; low <= Size; ++low) {
    Sums below_high = below_low;
#pragma nounroll
    for (int high = low; high <= Size; ++high) {
      Sums all = below_high;
#pragma nounroll
      for (int j = high; j < Size; ++j) {
        add(all, j, 1.0F);
      }
      unrolled<4>([&](int shifts) LOWP_LAMBDA {
        best.consider(all.qx[shifts], all.qq[shifts], low, high, shifts);
      });
      add(below_high, lowp::min(high, Size - 1), 0.0F);
    }
    add(below_low, lowp::min(low, Size - 1), -1.0F);
  }
  return best;
}

/// What the search of a sub-block finds. An empty one has the lowest points, shifted up, and the
/// scale 0.
template <class F, int Size> struct TernaryFit {
  Like<u32, F> points[Size / 8];
  Like<u32, F> shifts; ///< as for Split::consider
  F scale;

  /// What is added to half the odd numbers of group g.
  LOWP_INLINE F offset(int g) const {
    return (shifts & (g < Size / 16 ? 2U : 1U)) != 0U ? F(-1.5F - kShift) : F(-1.5F + kShift);
  }
  /// The i-th value, before it is scaled.
  LOWP_INLINE F value(int i) const { return 0.5F * odd_at(points[i / 8], i % 8) + offset(i / 8); }
};

/// Finds the best split with one shift or two, and moves its levels to the grid. A sub-block below
/// `empty_below` is empty.
template <int Shifts, class F, int Size>
LOWP_INLINE TernaryFit<F, Size> fit_ternary(const SubBlock<F, Size>& sub, const F (&weight)[Size],
                                            float empty_below, const u32* table) {
  using U = Like<u32, F>;
  using I = Like<i32, F>;
  const Ranks<F, Size> ranks(sub.x);
  Split<F> split;
  if constexpr (Shifts == 1) {
    split = split_with_one_shift(ranks, sub.x, weight);
  } else {
    split = split_with_two_shifts(ranks, sub.x, weight);
  }
  const auto searched = sub.largest >= empty_below && split.choice >= 0;
  const auto mirrored = split.scale < 0.0F;
  TernaryFit<F, Size> fit;
  fit.scale = searched ? lowp::abs(split.scale) : F(0);
  fit.shifts = searched ? as<u32>(split.choice >> 16) ^ (mirrored ? U(3) : U(0)) : U(0);

  U moves(0);
  for_each_part<F, Size / 8>([&](int g) LOWP_LAMBDA {
    const U pattern = TernaryGrid::from_levels([&](int j) LOWP_LAMBDA {
      const I rank = ranks.of[8 * g + j];
      const I level = rank < (split.choice & 255)          ? I(0)
                      : rank < ((split.choice >> 8) & 255) ? I(1)
                                                           : I(2);
      return mirrored ? 2 - level : level;
    });
    fit.points[g] = searched ? pattern : U(TernaryGrid::kLowest);
    const U numbers = TernaryGrid::number(pattern);
    const Group<F> group{sub.x + 8 * g, weight + 8 * g, fit.scale};
    const F offsets = fit.offset(g);
    for_lanes_in(searched, [&](u32 k) LOWP_LAMBDA {
      const Neighbours<TernaryGrid, F> neighbours(table, table[lane_at(numbers, k)]);
      if (neighbours.count != 0) {
        lane_at(fit.points[g], k) = neighbours.nearest_point(group, k, [&](auto odd) LOWP_LAMBDA {
          return lowp::fma(odd, 0.5F, lane_at(offsets, k));
        });
      }
    });
    moves |= fit.points[g] ^ pattern;
  });

  F sum_qx(0);
  F sum_qq(0);
  sweep<F, Size>([&](int i) LOWP_LAMBDA {
    sum_qx += weight[i] * fit.value(i) * sub.x[i];
    sum_qq += weight[i] * fit.value(i) * fit.value(i);
  });
  fit.scale =
      searched && moves != 0U && sum_qx > 0.0F && sum_qq > 0.0F ? sum_qx / sum_qq : fit.scale;
  return fit;
}

} // namespace lowp::ggml
