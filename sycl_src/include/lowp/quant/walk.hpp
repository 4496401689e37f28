// How the items of a reduction divide a tile among themselves.
#pragma once

#include <lowp/quant/tile.hpp>

namespace lowp::quant {

/// One item's spans, at most `steps` of them. By runs they lie in one run, and `team` neighbouring
/// items, a power of two, take turns. By column they lie below each other in one block of rows.
template <class Shape, u32 N = kLanes<Shape>> struct Walk {
  u32 first = 0;
  u32 end = 0;
  u32 stride = N;
  /// The lanes in use.
  u32 width = N;
  /// The index of the scale, or of lane 0's.
  u32 scale = 0;
  /// Whether the item's team has any elements.
  bool active = false;

  LOWP_INLINE Walk(Tile tile, u32 team, u32 steps) {
    if (tile.by_column) {
      const u32 spans = ceil_div(tile.columns, N);
      const u32 pieces = ceil_div(tile.block, steps);
      const u32 blocks = ceil_div(tile.period, tile.block);
      const u32 column = item_id() % spans * N;
      const u32 piece = item_id() / spans % pieces;
      const u32 block = item_id() / spans / pieces;
      const u32 period_row = block / blocks * tile.period;
      const u32 block_row = period_row + block % blocks * tile.block;
      const u32 row = block_row + piece * steps;
      const u32 stop = lowp::min(lowp::min(row + steps, block_row + tile.block),
                                 lowp::min(period_row + tile.period, tile.rows));
      active = block / blocks < ceil_div(tile.rows, tile.period) && row < stop;
      first = row * tile.columns + column;
      end = active ? stop * tile.columns : 0;
      stride = tile.columns;
      width = lowp::min(tile.columns - column, N);
      scale = block * tile.columns + column;
    } else {
      stride = team * N;
      const u32 pieces = ceil_div(tile.block, stride * steps);
      const u32 unit = item_id() / team;
      const u32 row = unit / pieces / tile.runs_in_row();
      const u32 run = unit / pieces % tile.runs_in_row();
      const u32 column = run * tile.block + unit % pieces * stride * steps;
      const u32 stop =
          lowp::min(lowp::min(column + stride * steps, (run + 1) * tile.block), tile.columns);
      active = row < tile.rows && column < stop;
      first = row * tile.columns + column + (item_id() & (team - 1)) * N;
      end = active ? row * tile.columns + stop : 0;
      scale = tile.first_scale(row) + run;
    }
  }

  template <class F> LOWP_INLINE void for_each(F f) const {
#pragma nounroll
    for (u32 index = first; index < end; index += stride) {
      with_span<Shape, N>(index, lowp::min(end - index, width), f);
    }
  }
};

} // namespace lowp::quant
