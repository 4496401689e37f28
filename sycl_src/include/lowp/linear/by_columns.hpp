// A product with float weights that have any strides. It is fast where they lie column by column,
// as the second matrix of a plain a @ b does.
//
// An item takes a strip of outputs: on a CPU up to kStripColumns, and on a GPU one, beside its
// neighbour's. For kDepth columns of weights at a time, it adds their products to the strip's sums.
#pragma once

#include <lowp/linear/product.hpp>
#include <lowp/team.hpp>

#define LOWP_FLOAT_ARGUMENTS LOWP_ROWS_IN(w), lowp::i64 column_stride, lowp::u32 word

namespace lowp::linear {

/// The weight at (row, column) is `row * row_stride + column * column_stride` elements on.
template <class Element> struct StridedWeights {
  const typename Element::Bits* data;
  i64 row_stride;
  i64 column_stride;
  Element element;

  /// CPU: prefetches some rows of a column, if they are adjacent.
  LOWP_INLINE void look_ahead(Share rows, u32 column) const {
    prefetch(data + column * column_stride + rows.first, 0,
             row_stride == 1 ? (rows.end - rows.first) * sizeof(*data) : 0);
  }

  /// Those of one column, in the rows that are the span's columns.
  template <class S> LOWP_INLINE Lanes<float, S::lanes> load(S span, u32 column) const {
    const auto* const first = data + column * column_stride + span.column * row_stride;
    if (S::lanes == 1 || row_stride == 1) [[likely]] {
      return element.decode(get<false>(first, moved_to(span, 0)));
    }
    u32 codes[S::lanes] = {};
#pragma nounroll
    for (int k = 0; k < span.count; ++k) {
      codes[k] = first[k * row_stride];
    }
    return element.decode(lowp::load<S::lanes>(codes));
  }
};

template <class Shape, class Element>
LOWP_INLINE void multiply_by_columns(const Product& product, Task task,
                                     StridedWeights<Element> weights) {
  constexpr u32 kDepth = 8;
  constexpr u32 N = is_cpu<Shape> ? kCpuLanes : 1;
  using F = Lanes<float, N>;
  F sums[is_cpu<Shape> ? kStripColumns / N : 1][kRowsOfX] = {};
  const auto for_each_output = [&](auto f) LOWP_LAMBDA {
    if constexpr (is_cpu<Shape>) {
      for_each_span(task.first_row, task.first_row + task.rows, false, [&](auto span) LOWP_LAMBDA {
        f(span, sums[(span.column - task.first_row) / N]);
      });
    } else if (local_id() < task.rows) {
      f(element(0, task.first_row + local_id()), sums[0]);
    }
  };

#pragma nounroll
  for (u32 first = task.columns.first; first < task.columns.end; first += kDepth) {
    const u32 depth = lowp::min(task.columns.end - first, kDepth);
    float x[kRowsOfX][kDepth];
    if constexpr (is_cpu<Shape>) {
#pragma nounroll
      for (u32 b = 0; b < kRowsOfX; ++b) {
        with_span<cpu, kDepth>(first, depth, [&](auto span) LOWP_LAMBDA {
          span.row = task.x_row(b);
          store(x[b], product.x.load(span));
        });
      }
    }
    for_each_output([&](auto span, F(&totals)[kRowsOfX]) LOWP_LAMBDA {
      F parts[kRowsOfX] = {};
#pragma nounroll
      for (u32 j = 0; j < depth; ++j) {
        if constexpr (is_cpu<Shape>) {
          weights.look_ahead({span.column, span.column + 1}, first + j + kDepth);
        }
        const F w = weights.load(span, first + j);
        unrolled<kRowsOfX>([&](int b) LOWP_LAMBDA {
          // On a GPU every item reads the same activation, which is one load for all of them.
          const float a =
              is_cpu<Shape> ? x[b][j] : product.x.load(element(task.x_row(b), first + j));
          parts[b] = lowp::fma(w, a, parts[b]);
        });
      }
      unrolled<kRowsOfX>([&](int b) LOWP_LAMBDA { totals[b] += parts[b]; });
    });
  }

  for_each_output([&](auto span, F(&totals)[kRowsOfX]) LOWP_LAMBDA {
    in_steps_of<kRowsOfX, is_cpu<Shape> ? 1 : kRowsOfX>([&](u32 b) LOWP_LAMBDA {
      span.row = task.first_x_row + b;
      if (b < task.x_rows) {
        product.finish(task, span, totals[b]);
      }
    });
  });
}

} // namespace lowp::linear
