// A reader gives the weights of a matrix as float32 lanes, whatever their format.
//
//   FloatReader<Element>          plain float elements (below)
//   ggml::Reader<Codec>           ggml's block formats (ggml/reader.hpp)
//   quant::Reader<Codec>          the scaled, MX and nvfp4 formats (quant/reader.hpp)
//
// A place in the matrix is a Span: `count` weights of a row, from `column` on, in N lanes. Lanes
// past `count` hold no particular value, which may be NaN.
//
//   read(span)                    the weights of one span, for which it fetches the scales. This
//                                 suits a GPU, where an item takes 8 weights.
//   for_each(row, first, end, f)  CPU: calls f(span, weights) for the
//                                 columns from `first` up to `end`, in order and in 16 lanes. It
//                                 fetches a block's scales only once. Any span may be partial.
//                                 A FloatReader has for_each_of<R> instead; see linear/cpu.hpp.
#pragma once

#include <lowp/element.hpp>
#include <lowp/spans.hpp>
#include <lowp/unroll.hpp>

namespace lowp {

/// CPU: rows that are read in step with each other.
struct Streams {
  u32 first;
  u32 apart;
  u32 last; ///< stands in for any row after it
  LOWP_INLINE u32 operator[](u32 r) const { return lowp::min(first + r * apart, last); }
  LOWP_INLINE Streams from(u32 r) const { return {first + r * apart, apart, last}; }
};

/// A span may start at any column.
template <class Element> struct FloatReader {
  Rows<const typename Element::Bits> rows;
  Element element;

  template <class S> LOWP_INLINE Lanes<float, S::lanes> read(S span) const {
    if constexpr (S::is_in_words) {
      return rows.values(element, span);
    } else {
      return element.decode(get(rows.row(span.row), span));
    }
  }

  static constexpr u32 kSums = 8;
  template <u32 R, class F>
  LOWP_INLINE void for_each_of(Streams streams, u32 first, u32 end, F f) const {
    for_each_span(first, end, false, [&](auto span) LOWP_LAMBDA {
      unrolled<R>([&](int r) LOWP_LAMBDA {
        span.row = streams[r];
        // Four streams are enough for the processor's own prefetcher.
        if constexpr (R < 4) {
          prefetch(rows.at(span), 1024, 1);
        }
        f(r, span, element.decode(get<false>(rows.row(span.row), span)));
      });
    });
  }
};

/// The reader of a dense array, taken as one row.
template <class Element>
LOWP_INLINE FloatReader<Element> flat_reader(const typename Element::Bits* x) {
  return {{x, 0}, Element()};
}

} // namespace lowp
