// GEMV in the CPU shape: a product with up to kCpuRowsOfX rows of x, for weights that lie row by
// row.
//
// An item copies a window of columns of x into its own memory, in the form that suits the weights.
// It multiplies that with kStreams rows of weights at a time, which take turns, so that they share
// what the L1 cache holds of x. A Dot that prefetches its weights gets adjacent rows. For the
// others each stream goes through its own part of the item's rows, with no jumps, since the
// processor itself prefetches several such streams faster than one.
//
// Every sum is made in the same order however many rows of x there are, so a result's bits do not
// depend on the other rows.
#pragma once

#include <lowp/linear/product.hpp>
#include <lowp/reader.hpp>
#include <lowp/register_tile.hpp>
#include <lowp/transpose.hpp>

namespace lowp::linear {

inline constexpr u32 kStreams = 4, kWindowColumns = 16384;

/// The sums of a row of weights with a row of x while they are still in lanes. `noise` is the
/// expected square of the error that rounding the activations has left in them.
struct LaneSums {
  Lanes<float, kCpuLanes> sum;
  Lanes<float, kCpuLanes> noise;
};

/// A range of columns of the streams, which lies in those of `window`, and the number of the
/// window's rows to multiply it with.
struct Slab : Share {
  Share window;
  Streams rows;
  u32 x_rows;
};

/// What multiplies one type of weights.
template <class T>
concept Dot = requires(const T dot, typename T::Window window, Values<const char> x, u32 number,
                       Slab slab, LaneSums (*sums)[kStreams]) {
  T::kSlabColumns;
  // Whether it rounds the activations. It then has `mend`, as IntegerDot does.
  T::kRounds;
  // Takes the row of x, its place among the task's rows, and its columns.
  window.fill(x, number, number, Share{});
  dot.add(window, slab, sums);
};

/// Calls f(Count<B>(), first) for groups that cover `x_rows`. A group of 3 is taken as one of 4.
template <class F> LOWP_INLINE void for_each_rows_of_x(u32 x_rows, F f) {
#pragma nounroll
  for (u32 first = 0; first < x_rows; first += kRowsOfX) {
    if (x_rows - first == 1) {
      f(Count<1>(), first);
    } else if (x_rows - first == 2) {
      f(Count<2>(), first);
    } else {
      f(Count<kRowsOfX>(), first);
    }
  }
}

/// A reader with for_each_of<R>(streams, first, end, f), which calls f(r, span, weights) for R rows
/// in step with each other. Beside its own work, the registers have room for `kSums` vectors of
/// sums.
template <class Reader>
concept ReadsStreams = requires { Reader::kSums; };

/// In float32, for any reader.
template <class Reader> struct FloatDot {
  using F = Lanes<float, kCpuLanes>;
  static constexpr u32 kSlabColumns = 1024;
  static constexpr bool kRounds = false;
  Reader reader;

  struct Window {
    /// A span that ends the window may reach past it.
    alignas(64) float x[kCpuRowsOfX][kWindowColumns + kCpuLanes];

    LOWP_INLINE void fill(Values<const char> source, u32 x_row, u32 b, Share columns) {
      source.copy_row(x[b], x_row, columns);
    }
  };

  LOWP_INLINE void add(const Window& window, Slab slab, LaneSums (*sums)[kStreams]) const {
    for_each_rows_of_x(slab.x_rows, [&]<u32 B>(Count<B>, u32 top) LOWP_LAMBDA {
      constexpr u32 R = [] {
        if constexpr (ReadsStreams<Reader>) {
          return B == 1 ? kStreams : lowp::min(Reader::kSums / B, 2);
        }
        return 1U;
      }();
#pragma nounroll
      for (u32 stream = 0; stream < kStreams; stream += R) {
        F lanes[R][B] = {};
        const auto take = [&]<class S>(int r, S span, F weights) LOWP_LAMBDA {
          unrolled<B>([&](int b) LOWP_LAMBDA {
            const F x = load<kCpuLanes>(window.x[top + b] + (span.column - slab.window.first));
            const F sum = lowp::fma(weights, x, lanes[r][b]);
            lanes[r][b] =
                S::is_whole || lane_numbers<Like<i32, F>>() < span.count ? sum : lanes[r][b];
          });
        };
        if constexpr (ReadsStreams<Reader>) {
          reader.template for_each_of<R>(slab.rows.from(stream), slab.first, slab.end, take);
        } else {
          reader.for_each(slab.rows[stream], slab.first, slab.end,
                          [&](auto span, F weights) LOWP_LAMBDA { take(0, span, weights); });
        }
        unrolled<R * B>([&](int k) LOWP_LAMBDA {
          sums[top + k % B][stream + k / B].sum += lanes[k / B][k % B];
        });
      }
    });
  }
};

template <Dot D> LOWP_INLINE void multiply(const Product& product, const D& dot) {
  using F = Lanes<float, kCpuLanes>;
  const Task task = product.own_task(kCpuRowsOfX);
  if (task.rows == 0) {
    return;
  }
  const u32 k = product.weights.columns;
  constexpr bool kPrefetches = requires { dot.look_ahead(0, Share{}); };
  const u32 turns = ceil_div(task.rows, kStreams);
  const u32 x_rows = task.x_rows + (task.x_rows % kRowsOfX == 3 ? 1 : 0);
  typename D::Window window;
  alignas(64) float totals[kCpuRowsOfX][kMaxCpuRows];
  alignas(64) float noise[kCpuRowsOfX][kMaxCpuRows];
#pragma nounroll
  for (u32 b = 0; b < task.x_rows; ++b) {
#pragma nounroll
    for (u32 row = 0; row < task.rows; row += kCpuLanes) {
      store(totals[b] + row, F(0));
      store(noise[b] + row, F(0));
    }
  }
#pragma nounroll
  for (u32 start = 0; start < k; start += kWindowColumns) {
    const u32 stop = start + lowp::min(k - start, kWindowColumns);
    if constexpr (kPrefetches) {
      dot.look_ahead(task.first_row, {start, stop});
    }
#pragma nounroll
    for (u32 b = 0; b < x_rows; ++b) {
      window.fill(product.x, task.x_row(b), b, {start, stop});
    }
#pragma nounroll
    for (u32 turn = 0; turn < turns; ++turn) {
      const u32 row = kPrefetches ? turn * kStreams : turn;
      const Streams rows{task.first_row + row, kPrefetches ? 1 : turns,
                         task.first_row + task.rows - 1};
      LaneSums sums[kCpuRowsOfX][kStreams];
#pragma nounroll
      for (u32 b = 0; b < x_rows; ++b) {
        unrolled<kStreams>([&](u32 r) LOWP_LAMBDA { sums[b][r] = {F(0), F(0)}; });
      }
#pragma nounroll
      for (u32 first = start; first < stop; first += D::kSlabColumns) {
        const Share columns{first, lowp::min(first + D::kSlabColumns, stop)};
        dot.add(window, {columns, {start, stop}, rows, x_rows}, sums);
      }
#pragma nounroll
      for (u32 b = 0; b < task.x_rows; ++b) {
        const auto add_to = [&](float* own, auto part) LOWP_LAMBDA {
          const auto found =
              sum_of_each({sums[b][0].*part, sums[b][1].*part, sums[b][2].*part, sums[b][3].*part});
          unrolled<kStreams>([&](u32 r) LOWP_LAMBDA { own[row + r * rows.apart] += found[r]; });
        };
        add_to(totals[b], &LaneSums::sum);
        if constexpr (D::kRounds) {
          add_to(noise[b], &LaneSums::noise);
        }
      }
    }
  }
#pragma nounroll
  for (u32 b = 0; b < task.x_rows; ++b) {
#pragma nounroll
    for (u32 row = 0; row < task.rows; row += kCpuLanes) {
      const u32 count = lowp::min(task.rows - row, kCpuLanes);
      if constexpr (D::kRounds) {
        dot.mend(product, window, b, task.first_x_row + b,
                 {task.first_row + row, task.first_row + row + count}, totals[b] + row,
                 noise[b] + row);
      }
      with_span<cpu>(task.first_row + row, count, [&](auto span) LOWP_LAMBDA {
        span.row = task.first_x_row + b;
        product.finish(task, span, load<kCpuLanes>(totals[b] + row));
      });
    }
  }
}

} // namespace lowp::linear
