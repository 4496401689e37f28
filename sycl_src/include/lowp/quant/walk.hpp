// How the items of a launch divide a tile among themselves.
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
      const u32 unit = team_number(team);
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

  /// Where each run has a scale of its own, and one team takes all of it.
  LOWP_INLINE Walk(Tile tile, u32 team) : stride(team * N), scale(team_number(team)) {
    const u32 row = tile.rows == 1 ? 0 : scale / tile.runs_in_row();
    const u32 column = (tile.rows == 1 ? scale : scale - row * tile.runs_in_row()) * tile.block;
    active = row < tile.rows && column < tile.columns;
    first = row * tile.columns + column + (item_id() & (team - 1)) * N;
    end = active ? row * tile.columns + lowp::min(column + tile.block, tile.columns) : 0;
  }

  LOWP_INLINE static u32 team_number(u32 team) { return item_id() >> (31 - __builtin_clz(team)); }

  template <class F> LOWP_INLINE void for_each(F f) const {
#pragma nounroll
    for (u32 index = first; index < end; index += stride) {
      with_span<Shape, N>(index, lowp::min(end - index, width), f);
    }
  }
};

/// Calls f(span, fetch(span of scales)) for this item's spans, none of which crosses the end of a
/// run. A GPU item's are those of a Walk, and so all have the same scales. It copies a run's one
/// scale into all lanes, so that `f` is compiled only once.
template <class Shape, class Fetch, class F>
LOWP_INLINE void for_each_scaled_span(Tile tile, u32 team, bool streaming, Fetch fetch, F f) {
  if constexpr (is_cpu<Shape>) {
    for_each_segment(tile, [&](u32 row, u32 column, u32 end) LOWP_LAMBDA {
      for_each_run(tile, row, column, end, fetch,
                   [&](u32 first, u32 stop, auto scales_of) LOWP_LAMBDA {
                     for_each_span(first, stop, !tile.by_column && streaming,
                                   [&](auto span) LOWP_LAMBDA { f(span, scales_of(span)); });
                   });
    });
  } else if (const Walk<gpu> walk(tile, team, kGpuRunSteps); walk.active) {
    const Span<kGpuLanes, Access::checked> scales{0, walk.scale, static_cast<int>(walk.width)};
    const auto by =
        tile.by_column ? fetch(scales) : fetch(one_at(walk.scale)).template in_lanes<kGpuLanes>();
    walk.for_each([&](auto span) LOWP_LAMBDA { f(span, by); });
  }
}

} // namespace lowp::quant
