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
      LOWP_AT(char, indices), index_bytes, weight_rows, __VA_ARGS__)

namespace lowp::linear {

/// `read(span)` gives weights, as a reader does. A row whose index is out of range is left alone.
template <class Shape, class Read>
LOWP_INLINE void get_rows(Extent extent, Values<char> out, const char* indices, u32 index_bytes,
                          u32 weight_rows, Read read) {
  const auto copy = [&]<class S>(u32 row, S span) LOWP_LAMBDA {
    const u64 index =
        index_bytes == 8 ? pointer_to<u64>(indices)[row] : pointer_to<u32>(indices)[row];
    if (index < weight_rows) {
      out.store(S{row, span.column, span.count},
                read(S{static_cast<u32>(index), span.column, span.count}));
    }
  };
  if constexpr (is_cpu<Shape>) {
    // Shares are cut at whole spans of a row, where every reader can start.
    const u32 spans_in_row = ceil_div(extent.columns, kCpuLanes);
    const Extent spans(u64{extent.rows} << 32 | spans_in_row);
    for_each_segment(spans, [&](u32 row, u32 first, u32 end) LOWP_LAMBDA {
      for_each_span(first * kCpuLanes, lowp::min(end * kCpuLanes, extent.columns), false,
                    [&](auto span) LOWP_LAMBDA { copy(row, span); });
    });
  } else {
    with_gpu_span<u8>(extent, [&](auto span) LOWP_LAMBDA { copy(span.row, span); });
  }
}

} // namespace lowp::linear
