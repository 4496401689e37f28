// Spans of an array that is taken as one row: a span's column is a flat index, and its row is not
// looked at.
#pragma once

#include <lowp/rows.hpp>

namespace lowp {

template <int N, Access A> LOWP_INLINE Span<N, A> moved_to(Span<N, A> span, u32 index) {
  return {0, index, span.count};
}

LOWP_INLINE Span<1, Access::whole> one_at(u32 index) { return {0, index, 1}; }

/// CPU: prefetches 512 bytes, from `ahead` bytes past the span on. Of consecutive spans, only one
/// in every 512 bytes does so.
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

/// Stores the span's codes. A streamed span must be aligned to kNumpyAlignment.
template <class T, int N, Access A, class U> LOWP_INLINE void put(T* p, Span<N, A> span, U words) {
  if constexpr (N == 1) {
    p[span.column] = static_cast<T>(words);
  } else if constexpr (A == Access::streamed) {
    stream<kNumpyAlignment>(p + span.column, to<T>(words));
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

/// CPU: calls f(span) for the elements from `index` to `end`. With `streaming` the whole spans are
/// streamed, for which the output must be aligned at `index`.
template <class F> LOWP_INLINE void for_each_span(u32 index, u32 end, bool streaming, F f) {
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

/// Calls f(span) for this item's share of a single row.
template <class Shape, class F> LOWP_INLINE void for_each_flat_span(Extent extent, F f) {
  if constexpr (is_cpu<Shape>) {
    for_each_segment(extent, [&](u32 /*row*/, u32 index, u32 end)
                                 LOWP_LAMBDA { for_each_span(index, end, false, f); });
  } else if (item_id() < ceil_div(extent.columns, kLanes<Shape>)) {
    const u32 index = item_id() * kLanes<Shape>;
    with_span<Shape>(index, lowp::min(extent.columns - index, kLanes<Shape>), f);
  }
}

/// The same elements, to be stored past the caches if the span is whole.
template <int N, Access A> LOWP_INLINE auto as_streamed(Span<N, A> span) {
  return Span<N, A == Access::whole ? Access::streamed : A>{span.row, span.column, span.count};
}

} // namespace lowp
