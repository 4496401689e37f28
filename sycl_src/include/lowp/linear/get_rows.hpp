// Copies the rows of weights that an array of indices names, as values.
#pragma once

#include <lowp/linear/product.hpp>

/// `weight_rows` is the bound of an index. `indices` are of 4 or 8
/// bytes.
#define LOWP_GET_ROWS_ARGUMENTS                                                                    \
  lowp::u64 out_extent, LOWP_ROWS_OUT(out), lowp::u32 out_type, LOWP_IN(indices),                  \
      lowp::u32 index_bytes, lowp::u32 weight_rows
#define LOWP_GET_ROWS(shape, ...)                                                                  \
  lowp::linear::get_rows<lowp::shape>(                                                             \
      lowp::Extent(out_extent), {LOWP_ROWS(char, out), lowp::AnyValue(out_type)},                  \
      {LOWP_AT(char, indices), index_bytes}, weight_rows, __VA_ARGS__)

namespace lowp::linear {

/// Integers of 4 or 8 bytes. A negative one reads as too large.
struct Indices {
  const char* data;
  u32 bytes;

  LOWP_INLINE u64 operator[](u32 k) const {
    return bytes == 8 ? pointer_to<u64>(data)[k] : pointer_to<u32>(data)[k];
  }
};

/// Calls f(span) for this item's share of a matrix. Spans start at multiples of their lanes.
template <class Shape, class F> LOWP_INLINE void for_each_row_span(Extent extent, F f) {
  if constexpr (is_cpu<Shape>) {
    const Extent spans(u64{extent.rows} << 32 | ceil_div(extent.columns, kCpuLanes));
    for_each_segment(spans, [&](u32 row, u32 first, u32 end) LOWP_LAMBDA {
      for_each_span(first * kCpuLanes, lowp::min(end * kCpuLanes, extent.columns), false,
                    [&](auto span) LOWP_LAMBDA {
                      span.row = row;
                      f(span);
                    });
    });
  } else {
    with_gpu_span<u8>(extent, f);
  }
}

/// `read(span)` gives weights, as a reader does. A row whose index is out of range is left alone.
template <class Shape, class Read>
LOWP_INLINE void get_rows(Extent extent, Values<char> out, Indices indices, u32 weight_rows,
                          Read read) {
  for_each_row_span<Shape>(extent, [&]<class S>(S span) LOWP_LAMBDA {
    if (const u64 index = indices[span.row]; index < weight_rows) {
      out.store(span, read(S{static_cast<u32>(index), span.column, span.count}));
    }
  });
}

} // namespace lowp::linear
