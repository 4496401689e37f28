// Tiles of activations and of weights for a library's float16 GEMM.
//
// Each row is multiplied by a power of two, so that it fits float16 whatever its size. Values of
// bfloat16 are then exact, unless they are under 2^-31 of the row's largest. A result that could
// have suffered from such a loss is made again from the rows as they were.
#pragma once

#include <lowp/linear/product.hpp>
#include <lowp/team.hpp>

namespace lowp::linear {

/// The exponent of the power of two that a row is divided by, so that its largest finite magnitude
/// lies between 2^14 and 2^15. `for_each(f)` calls f with this item's share of the row's values.
/// The whole work-group must call this.
template <class ForEach> LOWP_INLINE int half_range_exponent(TeamSlots& slots, ForEach for_each) {
  u32 largest = 0;
  for_each([&](float value) LOWP_LAMBDA {
    const u32 magnitude = as<u32>(lowp::abs(value));
    largest = lowp::max(largest, magnitude < kInfinityBits ? magnitude : 0);
  });
  largest = fold_team(slots, group_items(), largest, Max());
  return lowp::max(static_cast<int>(largest >> 23) - 127 - 14, -126);
}

struct RowScaling {
  int exponent;
  /// The sum of the errors of the scaled values that are below float16's normal range.
  float lost;
};

/// A work-group makes one row.
LOWP_INLINE void make_half_row(Rows<u16> out, RowScaling* scalings, Values<const char> x,
                               u32 columns) {
  const auto row = static_cast<u32>(this_item().get_group(0));
  const auto for_each_span = [&](auto f) LOWP_LAMBDA {
#pragma nounroll
    for (u32 column = 8 * local_id(); column < columns; column += 8 * group_items()) {
      const Span<8, Access::checked> span{row, column,
                                          static_cast<int>(lowp::min(columns - column, 8U))};
      f(span, x.load(span));
    }
  };
  TeamSlots& slots = *local_memory<TeamSlots>();
  const int exponent = half_range_exponent(slots, [&](auto f) LOWP_LAMBDA {
    for_each_span([&](auto /*span*/, auto values) LOWP_LAMBDA {
      unrolled<8>([&](int k) LOWP_LAMBDA { f(float{values[k]}); });
    });
  });
  float lost = 0;
  for_each_span([&](auto span, auto values) LOWP_LAMBDA {
    out.store(span, generate<Lanes<u32, 8>>([&](int k) LOWP_LAMBDA {
                const float scaled = values[k] * pow2(-exponent);
                const u32 code = Half::encode_number(scaled);
                if (lowp::abs(scaled) < 0x1p-14F && values[k] != 0) {
                  // A value that the scaling takes to zero must still count.
                  lost += scaled == 0 ? 0x1p-126F : lowp::abs(scaled - Half::decode(code));
                }
                return code;
              }));
  });
  lost = fold_team(slots, group_items(), lost, Plus());
  if (local_id() == 0) {
    scalings[row] = {exponent, lost};
  }
}

/// The rows that a tile was made from, and how each was scaled.
struct HalfTile {
  Values<const char> rows;
  const RowScaling* scalings;
};

/// A span of the results, from the GEMM's sums for it.
template <class F, class S>
LOWP_INLINE F unscaled(F sums, S span, const HalfTile& x, const HalfTile& w, u32 columns) {
  const RowScaling of_x = x.scalings[span.row];
  return generate<F>([&](int k) LOWP_LAMBDA {
    const u32 row = span.column + lowp::min(k, span.count - 1);
    const RowScaling of_w = w.scalings[row];
    // No scaled value passes 2^15, so the losses have then moved the sum by under 2^-15 of itself.
    const float least = (of_x.lost + of_w.lost) * 0x1p30F;
    if (least == 0 || lowp::abs(float{sums[k]}) >= least || k >= span.count) [[likely]] {
      const int exponent = of_x.exponent + of_w.exponent;
      return sums[k] * pow2(exponent >> 1) * pow2(exponent - (exponent >> 1));
    }
    float sum = 0;
#pragma nounroll
    for (u32 column = 0; column < columns; ++column) {
      sum =
          lowp::fma(x.rows.load(element(span.row, column)), w.rows.load(element(row, column)), sum);
    }
    return sum;
  });
}

} // namespace lowp::linear
