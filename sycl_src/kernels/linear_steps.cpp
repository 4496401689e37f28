// The small launches before and after a product.
#include <lowp/linear/packed.hpp>

using namespace lowp;
using namespace lowp::linear;

// Makes the digits of x, a piece for each item. An x of 16 bits is also copied to `wide`, as
// float32.
LOWP_KERNEL_gpu(product_digits)(u64 extent, LOWP_ROWS_OUT(digits), LOWP_ROWS_OUT(wide),
                                LOWP_ROWS_IN(x), u32 x_type, u32 order) {
  const u32 pieces = ceil_div(Extent(extent).columns, kPiece * kSmallTeam) * kSmallTeam;
  const u32 row = item_id() / pieces;
  const u32 column = item_id() % pieces * kPiece;
  if (row >= Extent(extent).rows || column >= Extent(extent).columns) {
    return;
  }
  float piece[kPiece];
  unrolled<kPiece / 8>([&](u32 part) LOWP_LAMBDA {
    const Span<8, Access::checked> span{row, column + 8 * part, 8};
    const auto values = Values<const char> LOWP_VALUES(x).load(span);
    if (Format::unpack(x_type).width() < 32) {
      store(LOWP_ROWS(float, wide).at(span), values);
    }
    unrolled<8>([&](u32 k) LOWP_LAMBDA { piece[8 * part + k] = values[k]; });
  });
  float ordered[kPiece] = {};
  unrolled<static_cast<int>(DigitOrder::pairs_16) + 1>([&](u32 each) LOWP_LAMBDA {
    if (each == order) {
      unrolled<kPiece>([&](u32 k) LOWP_LAMBDA {
        ordered[k] = piece[column_at(static_cast<DigitOrder>(each), k)];
      });
    }
  });
  Digits<u32>{LOWP_ROWS(u32, digits)}.set(row, column, ordered);
}

// out = the sum of `sections` matrices of float32, times any `factors`, one for each column, plus
// any bias.
#define FINISH(name, shape)                                                                        \
  LOWP_KERNEL_##shape(name)(u64 extent, LOWP_ROWS_OUT(out), u32 out_type, LOWP_ROWS_IN(sums),      \
                            u32 sections, LOWP_IN(factors), u32 has_factors, LOWP_ROWS_IN(bias),   \
                            u32 bias_type) {                                                       \
    finish_sums<shape>(Extent(extent), LOWP_VALUES(out), LOWP_ROWS(u32, sums), sections,           \
                       has_factors != 0, LOWP_AT(u32, factors), LOWP_VALUES(bias));                \
  }

namespace {

template <class Shape>
LOWP_INLINE void finish_sums(Extent extent, Values<char> out, Rows<const u32> sums, u32 sections,
                             bool has_factors, const u32* factors, Values<const char> bias) {
  const auto each = [&]<class S>(S span) LOWP_LAMBDA {
    auto total = as<float>(sums.load(span));
#pragma nounroll
    for (u32 section = 1; section < sections; ++section) {
      total += as<float>(sums.load(S{span.row + section * extent.rows, span.column, span.count}));
    }
    finish(out, bias, span,
           has_factors ? total * as<float>(rows_of(factors, 0).load(span)) : total);
  };
  if constexpr (is_cpu<Shape>) {
    for_each_segment(extent, [&](u32 row, u32 first, u32 end) LOWP_LAMBDA {
      for_each_span(first, end, false, [&](auto span) LOWP_LAMBDA {
        span.row = row;
        each(span);
      });
    });
  } else {
    with_gpu_span<float>(extent, each);
  }
}

} // namespace

LOWP_FOR_SHAPES(FINISH, product_finish)

// Rounds a dense float32 tile of weights to float16, with a work-group for each row. A row is first
// multiplied by the power of two that brings its largest finite magnitude to between 2^14 and 2^15,
// so that it fits whatever its size. `factors` gets the power that undoes that.
LOWP_KERNEL_gpu(product_half_tile)(u32 columns, LOWP_OUT(out), LOWP_OUT(factors), LOWP_IN(w)) {
  const auto row = static_cast<u32>(this_item().get_group(0));
  const auto for_each = [&](auto f) LOWP_LAMBDA {
#pragma nounroll
    for (u32 column = 4 * local_id(); column < columns; column += 4 * group_items()) {
      const Span<4, Access::checked> span{row, column,
                                          static_cast<int>(lowp::min(columns - column, 4U))};
      f(span, as<float>(rows_of(LOWP_AT(u32, w), columns).load(span)));
    }
  };
  u32 largest = 0;
  for_each([&](auto /*span*/, auto values) LOWP_LAMBDA {
    unrolled<4>([&](int k) LOWP_LAMBDA {
      const u32 magnitude = as<u32>(lowp::abs(float{values[k]}));
      largest = lowp::max(largest, magnitude < kInfinityBits ? magnitude : 0);
    });
  });
  largest = fold_team(*local_memory<TeamSlots>(), group_items(), largest, Max());
  const int exponent = lowp::max(static_cast<int>(largest >> 23) - 127 - 14, -126);
  if (local_id() == 0) {
    LOWP_AT(float, factors)[row] = pow2(exponent);
  }
  for_each([&](auto span, auto values) LOWP_LAMBDA {
    rows_of(LOWP_AT(u16, out), columns).store(span, Half::encode_number(values * pow2(-exponent)));
  });
}
