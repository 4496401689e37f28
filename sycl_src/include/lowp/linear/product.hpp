// What every kernel of out = x @ weights.T + bias knows besides the weights.
// lowp_sycl/linear/launch.py is the other half of this contract.
#pragma once

#include <lowp/any_element.hpp>
#include <lowp/constants.hpp>
#include <lowp/spans.hpp>
#include <lowp/unroll.hpp>

/// `weights_extent` is (m, k), and `x_extent` is (batches, n). The rows of x, of the bias and of
/// the output count through all batches. `share` is the rows of weights for an item or a
/// work-group. A `bias_type` of 0 stands for no bias.
#define LOWP_PRODUCT_ARGUMENTS                                                                     \
  lowp::u64 weights_extent, lowp::u64 x_extent, lowp::u32 share, LOWP_ROWS_OUT(out),               \
      lowp::u32 out_type, LOWP_ROWS_IN(x), lowp::u32 x_type, LOWP_ROWS_IN(bias),                   \
      lowp::u32 bias_type
#define LOWP_PRODUCT                                                                               \
  lowp::linear::Product {                                                                          \
    lowp::Extent(weights_extent), lowp::Extent(x_extent), share,                                   \
        {LOWP_ROWS(char, out), lowp::AnyValue(out_type)},                                          \
        {LOWP_ROWS(char, x), lowp::AnyValue(x_type)},                                              \
        {LOWP_ROWS(char, bias), lowp::AnyValue(bias_type)},                                        \
  }

namespace lowp::linear {

/// A matrix of float32, float16 or bfloat16. `Char` is char or const char.
template <class Char> struct Values {
  Rows<Char> rows;
  AnyValue type;

  /// Lanes past the span's end are zero.
  template <class S> LOWP_INLINE Lanes<float, S::lanes> load(S span) const {
    return with_element(type, [&]<class E>(E e) LOWP_LAMBDA {
      return e.decode(rows_of(pointer_to<typename E::Bits>(rows.data), rows.stride).load(span));
    });
  }

  template <class S, class F> LOWP_INLINE void store(S span, F values) const {
    with_element(type, [&]<class E>(E e) LOWP_LAMBDA {
      rows_of(pointer_to<typename E::Bits>(rows.data), rows.stride).store(span, encode(e, values));
    });
  }
};

LOWP_INLINE Span<1, Access::single> element(u32 row, u32 column) { return {row, column, 1}; }

/// The part of a product that one item, or on a GPU one work-group, computes.
struct Task {
  u32 batch;
  u32 first_row; ///< of the weights
  u32 rows;
  u32 first_x_row;
  u32 x_rows; ///< from 1 to kRowsOfX

  /// A kernel that always takes kRowsOfX rows repeats the last one, and drops those results.
  LOWP_INLINE u32 x_row(u32 b) const { return first_x_row + lowp::min(b, x_rows - 1); }
};

struct Product {
  Extent weights;
  Extent batches;
  u32 share;
  Values<char> out;
  Values<const char> x;
  Values<const char> bias;

  /// Tasks with neighbouring numbers read the same weights, which are then in the cache.
  LOWP_INLINE Task task(u32 number) const {
    const u32 n = batches.columns;
    const u32 x_parts = ceil_div(n, kRowsOfX);
    const u32 parts = ceil_div(weights.rows, share);
    const u32 x_row = number % x_parts * kRowsOfX;
    const u32 row = number / x_parts % parts * share;
    const u32 batch = number / x_parts / parts;
    return {batch, row, lowp::min(weights.rows - row, share), batch * n + x_row,
            lowp::min(n - x_row, kRowsOfX)};
  }

  /// Adds the bias to sums, and rounds them once. A span's columns are rows of the weights.
  template <class S, class F> LOWP_INLINE void finish(S span, F sums) const {
    out.store(span, bias.type.word == 0 ? sums : sums + bias.load(span));
  }
};

/// Where each batch's float weights start. The batches form a matrix with rows of `inner`.
struct BatchSteps {
  u32 inner;
  i64 outer_step;
  i64 inner_step;

  LOWP_INLINE i64 offset(u32 batch) const {
    return batch / inner * outer_step + batch % inner * inner_step;
  }
};

} // namespace lowp::linear

#define LOWP_BATCH_ARGUMENTS lowp::u32 inner_batches, lowp::i64 outer_step, lowp::i64 inner_step
#define LOWP_BATCH_OFFSET(task)                                                                    \
  lowp::linear::BatchSteps{inner_batches, outer_step, inner_step}.offset((task).batch)
