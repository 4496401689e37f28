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

} // namespace lowp::quant
