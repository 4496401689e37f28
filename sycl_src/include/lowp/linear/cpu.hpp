// A product in the CPU shape, for weights that lie row by row.
//
// An item copies a window of x, some columns of one or of kRowsOfX rows, into its own memory in the
// form that suits the weights. It multiplies that with each of its rows of weights, one slab of
// columns at a time, and adds up the slabs' sums in order. Slabs start at the same columns whatever
// the window is, so a result's bits do not depend on the other rows of x.
//
// A Dot does the work on one slab. It has
//
//   kSlab                                     the columns of a slab
//   kStreams                                  the rows of weights that it takes with one row of x
//   Window<B, Columns>                        with fill(x, b, x_row, first, end)
//   add<R>(window, start, rows, first, end, totals)  for R Streams; the window starts at column
//   `start` mend(product, x_row, row, rows, totals, b)      makes those of up to 16 finished sums
//   again that
//                                                   are not sound
//
// With one row of x, memory is the limit, and it delivers several streams faster than one. Each
// stream goes through its own part of the item's rows, so it reads memory with no jumps.
#pragma once

#include <lowp/linear/product.hpp>
#include <lowp/reader.hpp>

namespace lowp::linear {

/// A reader with for_each_of<R>(streams, first, end, f), which calls f(r, span, weights) for R rows
/// in step with each other.
template <class Reader>
concept ReadsStreams = Reader::kReadsStreams;

/// In float32, for any reader.
template <class Reader> struct FloatDot {
  using F = Lanes<float, kCpuLanes>;
  static constexpr u32 kSlab = 1024, kStreams = ReadsStreams<Reader> ? 4 : 1;
  Reader reader;

  template <u32 B, u32 Columns> struct Window {
    static constexpr u32 kRows = B;
    /// A span that ends the window may reach past it.
    alignas(64) float x[B][Columns + kCpuLanes];

    LOWP_INLINE void fill(Values<const char> source, u32 b, u32 x_row, u32 first, u32 end) {
      for_each_span(first, end, false, [&](auto span) LOWP_LAMBDA {
        span.row = x_row;
        store(x[b] + (span.column - first), source.load(span));
      });
    }
  };

  template <u32 R, class W, u32 B = W::kRows>
  LOWP_INLINE void add(const W& window, u32 start, Streams rows, u32 first, u32 end,
                       Total (*totals)[B]) const {
    F lanes[R][B] = {};
    const auto take = [&]<class S>(int r, S span, F weights) LOWP_LAMBDA {
      unrolled<B>([&](int b) LOWP_LAMBDA {
        const F x = load<kCpuLanes>(window.x[b] + (span.column - start));
        const F sum = lowp::fma(weights, x, lanes[r][b]);
        lanes[r][b] = S::is_whole || lane_numbers<Like<i32, F>>() < span.count ? sum : lanes[r][b];
      });
    };
    if constexpr (ReadsStreams<Reader>) {
      reader.template for_each_of<R>(rows, first, end, take);
    } else {
      reader.for_each(rows[0], first, end,
                      [&](auto span, F weights) LOWP_LAMBDA { take(0, span, weights); });
    }
    unrolled<R * B>([&](int k) LOWP_LAMBDA {
      totals[k / B * rows.apart][k % B].sum += fold(lanes[k / B][k % B], Plus());
    });
  }

  LOWP_INLINE void mend(const Product&, u32, u32, u32, auto*, u32) const {}
};

template <u32 B, class Dot>
LOWP_INLINE void multiply_rows(const Product& product, Task task, const Dot& dot) {
  // One row of x stays in the L2 cache, so that the weights are read in their order in memory.
  // Several are used for each weight, and must stay in L1.
  constexpr u32 kColumns = B == 1 ? 16384 : Dot::kSlab;
  constexpr u32 R = B == 1 ? Dot::kStreams : 1;
  const u32 k = product.weights.columns;
  typename Dot::template Window<B, kColumns> window;
  Total totals[kMaxCpuRows][B];
#pragma nounroll
  for (u32 start = 0; start < k; start += kColumns) {
    const u32 stop = lowp::min(start + kColumns, k);
#pragma nounroll
    for (u32 b = 0; b < B; ++b) {
      window.fill(product.x, b, task.x_row(b), start, stop);
    }
#pragma nounroll
    for (u32 r = 0; r < task.rows / R; ++r) {
#pragma nounroll
      for (u32 first = start; first < stop; first += Dot::kSlab) {
        const u32 end = lowp::min(first + Dot::kSlab, stop);
        dot.template add<R>(window, start, {task.first_row + r, task.rows / R}, first, end,
                            totals + r);
      }
    }
  }
#pragma nounroll
  for (u32 b = 0; b < task.x_rows; ++b) {
#pragma nounroll
    for (u32 r = 0; r < task.rows; ++r) {
      const auto place = element(task.first_x_row + b, task.first_row + r);
      if (r % kCpuLanes == 0) {
        dot.mend(product, place.row, place.column, lowp::min(task.rows - r, kCpuLanes), totals + r,
                 b);
      }
      product.finish(task, place, totals[r][b].sum);
    }
  }
}

template <class Dot> LOWP_INLINE void multiply(const Product& product, const Dot& dot) {
  const Task task = product.own_task();
  if (task.rows == 0) {
    return;
  }
  // The last few rows of weights may not fill the streams. They get the same bits the other way.
  if (task.x_rows == 1 && task.rows % Dot::kStreams == 0) {
    multiply_rows<1>(product, task, dot);
  } else {
    multiply_rows<kRowsOfX>(product, task, dot);
  }
}

} // namespace lowp::linear
