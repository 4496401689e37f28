// A tile is the dense matrix that one launch works on, with the rule that gives each element its
// scale. lowp_sycl/quant/grid.py is the other half of this contract.
#pragma once

#include <lowp/spans.hpp>

#define LOWP_TILE_ARGUMENTS lowp::u64 extent, lowp::u64 grouping, lowp::u32 height
#define LOWP_TILE lowp::quant::Tile(extent, grouping, height)

namespace lowp::quant {

/// There are three rules, and in each the last block may be short.
///
///   by runs      `block` adjacent elements of a row share a scale, and the scales repeat every
///                `period` rows
///   2-D blocks   by runs, with a `height` over 1: the runs of that many adjacent rows share their
///                scales, and the blocks start afresh every `period` rows
///   by column    the elements of a column in `block` adjacent rows share a scale, and the blocks
///                start afresh every `period` rows
struct Tile : Extent {
  u32 block;
  u32 period;
  bool by_column;
  u32 height;

  /// `grouping` has `block` in its lower half, then `period`, and `by_column` in its top bit.
  constexpr Tile(u64 extent, u64 grouping, u32 height = 1)
      : Extent(extent), block(static_cast<u32>(grouping)),
        period(static_cast<u32>(grouping >> 32) & ~kSignBit), by_column((grouping >> 63) != 0),
        height(height) {}

  LOWP_INLINE u32 runs_in_row() const { return ceil_div(columns, block); }

  /// The index of the scale of a row's first element.
  LOWP_INLINE u32 first_scale(u32 row) const {
    if (by_column || height > 1) {
      const u32 tall = by_column ? block : height;
      const u32 blocks_above = row / period * ceil_div(period, tall) + row % period / tall;
      return blocks_above * (by_column ? columns : runs_in_row());
    }
    return row % period * runs_in_row();
  }
};

/// Whether to stream a tile's output at `out`: it is large, by runs, and aligned wherever a row or
/// a run starts.
LOWP_INLINE bool streams(Tile tile, const void* out, u32 element_bytes) {
  const u32 starts =
      (tile.rows > 1 ? tile.columns : 0) | (tile.block >= tile.columns ? 0 : tile.block);
  return !tile.by_column && u64{tile.rows} * tile.columns * element_bytes >= kStreamBytes &&
         starts % 16 == 0 && is_aligned(out, kNumpyAlignment);
}

/// CPU: cuts a row, from `column` up to `end`, where its runs meet, and calls
/// f(first, end, scales_of) with the flat indices of each piece. scales_of(span) is what
/// fetch(span of scales) gives for a span of that piece. A run's one scale is fetched only once.
template <class Fetch, class F>
LOWP_INLINE void for_each_run(Tile tile, u32 row, u32 column, u32 end, Fetch fetch, F f) {
  const u32 origin = row * tile.columns;
  const u32 first_scale = tile.first_scale(row);
  if (tile.by_column) {
    f(origin + column, origin + end, [&](auto span) LOWP_LAMBDA {
      return fetch(moved_to(span, span.column - origin + first_scale));
    });
    return;
  }
  for (u32 run = column / tile.block; column < end; ++run) {
    const u32 stop = lowp::min((run + 1) * tile.block, end);
    const auto scale = fetch(one_at(first_scale + run));
    f(origin + column, origin + stop, [&](auto /*span*/) LOWP_LAMBDA { return scale; });
    column = stop;
  }
}

/// Calls f(span, fetch(span of scales)) for this item's spans, none of which crosses the end of a
/// run. A GPU copies a run's one scale into all lanes, so that `f` is compiled only once.
template <class Shape, class Fetch, class F>
LOWP_INLINE void for_each_scaled_span(Tile tile, bool streaming, Fetch fetch, F f) {
  if constexpr (is_cpu<Shape>) {
    for_each_segment(tile, [&](u32 row, u32 column, u32 end) LOWP_LAMBDA {
      for_each_run(tile, row, column, end, fetch,
                   [&](u32 first, u32 stop, auto scales_of) LOWP_LAMBDA {
                     for_each_span(first, stop, !tile.by_column && streaming,
                                   [&](auto span) LOWP_LAMBDA { f(span, scales_of(span)); });
                   });
    });
  } else {
    constexpr u32 N = kLanes<Shape>;
    const u32 length = tile.by_column ? tile.columns : tile.block;
    const u32 spans_in_run = ceil_div(length, N);
    const u32 runs_in_row = tile.rows == 1 ? 1 : ceil_div(tile.columns, length);
    const u32 unit = item_id() / spans_in_run;
    const u32 row = tile.rows == 1 ? 0 : unit / runs_in_row;
    const u32 run = unit - row * runs_in_row;
    const u32 column = run * length + (item_id() - unit * spans_in_run) * N;
    const u32 stop = lowp::min((run + 1) * length, tile.columns);
    if (row < tile.rows && column < stop) {
      const u32 first_scale = tile.rows == 1 ? 0 : tile.first_scale(row);
      const Span<N, Access::checked> span{0, row * tile.columns + column,
                                          static_cast<int>(lowp::min(stop - column, N))};
      f(span, tile.by_column ? fetch(moved_to(span, first_scale + column))
                             : fetch(one_at(first_scale + run)).template in_lanes<N>());
    }
  }
}

} // namespace lowp::quant
