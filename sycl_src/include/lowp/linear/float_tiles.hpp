// A product with many rows of x in the CPU shape, in float32, for weights of any format.
//
// An item takes up to kTileRowsOfX rows of x and kFloatTileRows rows of weights. For a block of
// columns at a time it decodes those weights into panels, in which each of 16 rows has a lane.
// Register tiles (register_tile.hpp) then multiply them with the activations, so each weight is
// decoded once for all the rows of x, and the results come out in their order in memory.
#pragma once

#include <lowp/linear/by_columns.hpp>
#include <lowp/reader.hpp>
#include <lowp/register_tile.hpp>
#include <lowp/transpose.hpp>

#define LOWP_TILES_ARGUMENTS LOWP_PRODUCT_ARGUMENTS, LOWP_SORTED_ARGUMENTS, lowp::u32 is_wide
#define LOWP_TILES lowp::linear::Tiles(LOWP_PRODUCT, LOWP_SORTED, is_wide != 0)

namespace lowp::linear {

/// A task of a tiled product.
struct Tiles {
  using F = Lanes<float, kCpuLanes>;
  Product product;
  SortedRows order;
  bool is_wide;
  Task task;
  u32 panels;

  LOWP_INLINE Tiles(const Product& product, SortedRows order, bool is_wide)
      : product(product), order(order), is_wide(is_wide), task(product.own_task(kTileRowsOfX)),
        panels(ceil_div(task.rows, kCpuLanes)) {}

  /// The row of weights in a lane of a panel. Spare lanes repeat the last row.
  LOWP_INLINE u32 row(u32 panel, u32 lane) const {
    return task.first_row + lowp::min(panel * kCpuLanes + lane, task.rows - 1);
  }

  /// Stores the results of the task's b-th row of x, from its sums with each panel.
  LOWP_INLINE void finish(u32 b, const F* sums) const {
    for_each_span(task.first_row, task.first_row + task.rows, false, [&](auto span) LOWP_LAMBDA {
      span.row = order.of_out(task.first_x_row + b);
      product.finish(task, span, *sums++);
    });
  }

  /// Computes the results of `count` of the task's rows of x, the i-th of which is own_row(i).
  /// decode(out, columns) fills out[panel][c] for up to `Depth` columns.
  template <u32 Depth, u32 MaxPanels, class OwnRow, class Decode>
  LOWP_INLINE void in_float32(u32 count, OwnRow own_row, Decode decode) const {
    // The extra vector keeps the panels out of each other's sets in the cache.
    F weights[MaxPanels][Depth + 1];
    F totals[kTileRowsOfX * MaxPanels];
#pragma nounroll
    for (u32 i = 0; i < count * panels; ++i) {
      totals[i] = 0;
    }
    const u32 k = product.weights.columns;
#pragma nounroll
    for (u32 first = 0; first < k; first += Depth) {
      const Share columns{first, first + lowp::min(k - first, Depth)};
      decode(weights, columns);
      for_each_tile_rows(is_wide, count, [&]<u32 R>(Count<R>, u32 top) LOWP_LAMBDA {
        alignas(64) float x[R][Depth + kCpuLanes];
        const auto x_row = [&](u32 i) LOWP_LAMBDA {
          return order.of_x(task.first_x_row + own_row(lowp::min(i, count - 1)));
        };
#pragma nounroll
        for (u32 r = 0; r < R; ++r) {
          product.x.copy_row(x[r], x_row(top + r), columns);
        }
#pragma nounroll
        for (u32 r = R; r < 2 * R; ++r) {
          product.x.look_ahead(x_row(top + r), columns);
        }
        for_each_tile_vectors<R>(is_wide, panels, [&]<u32 C>(Count<C>, u32 panel) LOWP_LAMBDA {
          F* const own = totals + top * panels + panel;
          register_tile<R, C>(
              columns.end - first, [&](u64 r, u64 c) LOWP_LAMBDA { return x[r][c]; },
              [&](u64 c, u64 p) LOWP_LAMBDA { return weights[panel + p][c]; },
              [&](u64 r, u64 p, F sum) LOWP_LAMBDA { own[r * panels + p] += sum; });
        });
      });
    }
#pragma nounroll
    for (u32 i = 0; i < count; ++i) {
      finish(own_row(i), totals + i * panels);
    }
  }

  /// The `decode` of weights that lie row by row.
  template <u32 Depth, class Reader> LOWP_INLINE auto decoder(const Reader& reader) const {
    return [&](F(*out)[Depth + 1], Share columns) LOWP_LAMBDA {
#pragma nounroll
      for (u32 panel = 0; panel < panels; ++panel) {
        // A span that ends a row may reach past it.
        alignas(64) float staged[kCpuLanes][Depth + kCpuLanes];
#pragma nounroll
        for (u32 lane = 0; lane < kCpuLanes; ++lane) {
          const u32 own = row(panel, lane);
          if constexpr (requires { reader.look_ahead(own, columns); }) {
            reader.look_ahead(own, {columns.end, columns.end + Depth});
          }
          reader.for_each(own, columns.first, columns.end, [&](auto span, F values) LOWP_LAMBDA {
            store(staged[lane] + (span.column - columns.first), values);
          });
        }
        transpose_panel(out[panel], staged[0], Depth + kCpuLanes, columns.end - columns.first);
      }
    };
  }

  /// The columns of a block. With four panels, its weights stay in the L1 cache.
  static constexpr u32 kDepth = 128;

  template <class Decode> LOWP_INLINE void all_in_float32(Decode decode) const {
    if (task.rows != 0) {
      in_float32<kDepth, kFloatTileRows / kCpuLanes>(task.x_rows, [](u32 i) { return i; }, decode);
    }
  }

  template <class Reader> LOWP_INLINE void multiply(const Reader& reader) const {
    all_in_float32(decoder<kDepth>(reader));
  }

  /// Floats are transposed as they are stored, several to a word, and widened afterwards.
  template <class Element> LOWP_INLINE void multiply(const FloatReader<Element>& reader) const {
    using Bits = typename Element::Bits;
    constexpr u32 kInWord = 4 / sizeof(Bits), kBits = 32 / kInWord;
    all_in_float32([&](F(*out)[kDepth + 1], Share columns) LOWP_LAMBDA {
      const u32 count = columns.end - columns.first;
#pragma nounroll
      for (u32 panel = 0; panel < panels; ++panel) {
        alignas(64) u32 staged[kCpuLanes][kDepth / kInWord];
#pragma nounroll
        for (u32 lane = 0; lane < kCpuLanes; ++lane) {
          const Bits* const own = reader.rows.row(row(panel, lane)) + columns.first;
          prefetch(own + kDepth, 0, kDepth * sizeof(Bits));
          if (count == kDepth) [[likely]] {
            unrolled<kDepth / kInWord / kCpuLanes>([&](u32 k) LOWP_LAMBDA {
              store(staged[lane] + k * kCpuLanes,
                    read<Lanes<u32, kCpuLanes>>(reinterpret_cast<const u8*>(own) + 64 * k));
            });
          } else {
            for_each_span(0, count, false, [&](auto span) LOWP_LAMBDA {
              store(reinterpret_cast<Bits*>(staged[lane]) + span.column,
                    to<Bits>(get<false>(own, span)));
            });
          }
        }
#pragma nounroll
        for (u64 word = 0; word * kInWord < count; word += 4) {
          Lanes<u32, kCpuLanes> words[4];
          load_transposed([&](u64 lane) LOWP_LAMBDA { return staged[lane] + word; }, words);
          unrolled<4 * kInWord>([&](u32 k) LOWP_LAMBDA {
            const auto codes = words[k / kInWord] >> k % kInWord * kBits & ~0U >> (32 - kBits);
            out[panel][word * kInWord + k] = reader.element.decode(codes);
          });
        }
      }
    });
  }

  /// Weights that lie column by column are in lanes already.
  template <class Element> LOWP_INLINE void multiply(const StridedWeights<Element>& weights) const {
    all_in_float32([&](F(*out)[kDepth + 1], Share columns) LOWP_LAMBDA {
      const Share rows{task.first_row, task.first_row + task.rows};
#pragma nounroll
      for (u32 column = columns.first; column < columns.end; ++column) {
        weights.look_ahead(rows, column + 8);
        u32 panel = 0;
        for_each_span(rows.first, rows.end, false, [&](auto span) LOWP_LAMBDA {
          out[panel++][column - columns.first] = weights.load(span, column);
        });
      }
    });
  }
};

} // namespace lowp::linear
