// The small launches before and after a product.
#include <lowp/linear/half_tiles.hpp>
#include <lowp/linear/xmx_activations.hpp>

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
  put_in_order(static_cast<DigitOrder>(order), piece);
  Digits<u32>{LOWP_ROWS(u32, digits)}.set(row, column, piece);
}

#define TERMS(tag, Element)                                                                        \
  LOWP_KERNEL_large_gpu(product_terms_##tag)(LOWP_TERMS_ARGUMENTS, LOWP_ROWS_IN(x), u32 x_type,    \
                                             u32 columns, u32 order) {                             \
    TermsOfRow<Element>(LOWP_TERMS, static_cast<DigitOrder>(order)).make(LOWP_VALUES(x), columns); \
  }

TERMS(f16, Half)
TERMS(bf16, BFloat16)

// out = the sum of `sections` matrices of float32, plus any bias.
#define FINISH(name, shape)                                                                        \
  LOWP_KERNEL_##shape(name)(u64 extent, LOWP_ROWS_OUT(out), u32 out_type, LOWP_ROWS_IN(sums),      \
                            u32 sections, LOWP_ROWS_IN(bias), u32 bias_type) {                     \
    finish_sums<shape>(Extent(extent), LOWP_VALUES(out), LOWP_ROWS(u32, sums), sections,           \
                       LOWP_VALUES(bias));                                                         \
  }

namespace {

template <class Shape>
LOWP_INLINE void finish_sums(Extent extent, Values<char> out, Rows<const u32> sums, u32 sections,
                             Values<const char> bias) {
  const auto each = [&]<class S>(S span) LOWP_LAMBDA {
    auto total = as<float>(sums.load(span));
#pragma nounroll
    for (u32 section = 1; section < sections; ++section) {
      total += as<float>(sums.load(S{span.row + section * extent.rows, span.column, span.count}));
    }
    finish(out, bias, span, total);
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

LOWP_KERNEL_gpu(product_half_tile)(u32 columns, LOWP_OUT(out), LOWP_OUT(scalings), LOWP_ROWS_IN(x),
                                   u32 x_type) {
  make_half_row({LOWP_AT(u16, out), columns}, LOWP_AT(RowScaling, scalings), LOWP_VALUES(x),
                columns);
}

LOWP_KERNEL_gpu(product_finish_halves)(u64 extent, u32 columns, LOWP_ROWS_OUT(out), u32 out_type,
                                       LOWP_ROWS_IN(sums), LOWP_ROWS_IN(bias), u32 bias_type,
                                       LOWP_ROWS_IN(x), u32 x_type, LOWP_IN(x_scalings),
                                       LOWP_ROWS_IN(w), u32 w_type, LOWP_IN(w_scalings)) {
  const HalfTile x{LOWP_VALUES(x), LOWP_AT(RowScaling, x_scalings)};
  const HalfTile w{LOWP_VALUES(w), LOWP_AT(RowScaling, w_scalings)};
  with_gpu_span<float>(Extent(extent), [&](auto span) LOWP_LAMBDA {
    const auto found = as<float>(LOWP_ROWS(u32, sums).load(span));
    finish(LOWP_VALUES(out), LOWP_VALUES(bias), span, unscaled(found, span, x, w, columns));
  });
}
