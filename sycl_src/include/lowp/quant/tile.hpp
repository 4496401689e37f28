// A tile is the dense matrix that one launch works on, with the rule that gives each element its
// scale. lowp_sycl/quant/grid.py is the other half of this contract.
#pragma once

#include <lowp/rows.hpp>

#define LOWP_TILE_ARGUMENTS lowp::u64 extent, lowp::u64 grouping
#define LOWP_TILE lowp::quant::Tile(extent, grouping)

namespace lowp::quant {

/// The elements that an item takes at once.
template <class Shape> inline constexpr int kLanes = is_cpu<Shape> ? 16 : 8;

LOWP_INLINE u32 ceil_div(u32 a, u32 b) { return (a + b - 1) / b; }
LOWP_INLINE u32 item_id() { return static_cast<u32>(this_item().get_global_id(0)); }

/// By runs: `block` adjacent elements of a row share a scale, and the scales repeat every `period`
/// rows. By column: the elements of a column in `block` adjacent rows share a scale, and the blocks
/// start afresh every `period` rows. Either way the last block may be short.
struct Tile : Extent {
  u32 block;
  u32 period;
  bool by_column;

  /// `grouping` has `block` in its lower half, then `period`, and `by_column` in its top bit.
  constexpr Tile(u64 extent, u64 grouping)
      : Extent(extent), block(static_cast<u32>(grouping)),
        period(static_cast<u32>(grouping >> 32) & ~kSignBit), by_column((grouping >> 63) != 0) {}

  LOWP_INLINE u32 runs_in_row() const { return ceil_div(columns, block); }

  /// The index of the scale of a row's first element.
  LOWP_INLINE u32 first_scale(u32 row) const {
    if (by_column) {
      return (row / period * ceil_div(period, block) + row % period / block) * columns;
    }
    return row % period * runs_in_row();
  }
};

// Spans here have row 0, and a flat index for a column.

template <int N, Access A> LOWP_INLINE Span<N, A> moved_to(Span<N, A> span, u32 index) {
  return {0, index, span.count};
}

LOWP_INLINE Span<1, Access::whole> one_at(u32 index) { return {0, index, 1}; }

/// CPU: of the spans of a sweep, one in every 512 bytes asks for as many, `ahead` bytes on.
template <class T, class S> LOWP_INLINE void look_ahead(const T* p, S span, u32 ahead) {
  constexpr u32 kBytes = 512;
  if (span.column % (kBytes / sizeof(T)) < S::lanes) {
    prefetch(p + span.column, ahead, kBytes);
  }
}

/// The span's codes, zero-extended. Lanes past its end are zero.
template <bool LookAhead = true, class T, int N, Access A>
LOWP_INLINE auto get(const T* p, Span<N, A> span) {
  if constexpr (N == 1) {
    return static_cast<Word<T>>(p[span.column]);
  } else if constexpr (Span<N, A>::is_whole) {
    if constexpr (LookAhead) {
      look_ahead(p, span, 2048);
    }
    return to<Word<T>>(load<N>(p + span.column));
  } else {
    return rows_of(p, 0).load(span);
  }
}

template <class V> LOWP_INLINE void stream_pieces(Lane<V>* p, V v) {
  if constexpr (sizeof(V) <= 16) {
    stream(p, v);
  } else {
    using Half = Lanes<Lane<V>, lane_count<V> / 2>;
    stream_pieces(p, Half(v.lo));
    stream_pieces(p + lane_count<Half>, Half(v.hi));
  }
}

/// A streamed span needs only 16-byte alignment here, which is all that NumPy's memory has.
template <class T, int N, Access A, class U> LOWP_INLINE void put(T* p, Span<N, A> span, U words) {
  if constexpr (N == 1) {
    p[span.column] = static_cast<T>(words);
  } else if constexpr (A == Access::streamed) {
    stream_pieces(p + span.column, to<T>(words));
  } else {
    rows_of(p, 0).store(span, words);
  }
}

/// Calls f(span) for `count` elements at `index`, at most a span's worth.
template <class Shape, int N = kLanes<Shape>, class F>
LOWP_INLINE void with_span(u32 index, u32 count, F f) {
  if constexpr (!is_cpu<Shape>) {
    f(Span<N, Access::checked>{0, index, static_cast<int>(count)});
  } else if (count == N) {
    f(Span<N, Access::whole>{0, index, N});
  } else {
    f(Span<N, Access::partial>{0, index, static_cast<int>(count)});
  }
}

/// CPU: calls f(span) for the elements from `index` to `end`. With `streaming`, every 16th element
/// of the output from `index` on is aligned.
template <class F> LOWP_INLINE void sweep(u32 index, u32 end, bool streaming, F f) {
  if (streaming) {
#pragma nounroll
    for (; index + 16 <= end; index += 16) {
      f(Span<16, Access::streamed>{0, index, 16});
    }
  } else {
#pragma nounroll
    for (; index + 16 <= end; index += 16) {
      f(Span<16, Access::whole>{0, index, 16});
    }
  }
  if (index < end) {
    f(Span<16, Access::partial>{0, index, static_cast<int>(end - index)});
  }
}

/// Whether a tile's output at `out` is large, and aligned wherever a sweep starts.
LOWP_INLINE bool streams(Tile tile, const void* out, u32 element_bytes) {
  const u32 starts = (tile.rows > 1 ? tile.columns : 0) |
                     (tile.by_column || tile.block >= tile.columns ? 0 : tile.block);
  return u64{tile.rows} * tile.columns * element_bytes >= kStreamBytes && starts % 16 == 0 &&
         is_aligned(out, 16);
}

/// Calls f(span, fetch(span of scales)) for this item's spans. By runs, there is one scale,
/// which a GPU spreads with `in_lanes`, so that its code holds `f` once.
template <class Shape, class Fetch, class F>
LOWP_INLINE void for_each_scaled_span(Tile tile, bool streaming, Fetch fetch, F f) {
  if constexpr (is_cpu<Shape>) {
    for_each_segment(tile, [&](u32 row, u32 column, u32 end) LOWP_LAMBDA {
      const u32 origin = row * tile.columns;
      const u32 first_scale = tile.first_scale(row);
      if (tile.by_column) {
        sweep(origin + column, origin + end, false, [&](auto span) LOWP_LAMBDA {
          f(span, fetch(moved_to(span, span.column - origin + first_scale)));
        });
        return;
      }
      for (u32 run = column / tile.block; column < end; ++run) {
        const u32 stop = lowp::min((run + 1) * tile.block, end);
        const auto scale = fetch(one_at(first_scale + run));
        sweep(origin + column, origin + stop, streaming,
              [&](auto span) LOWP_LAMBDA { f(span, scale); });
        column = stop;
      }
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
