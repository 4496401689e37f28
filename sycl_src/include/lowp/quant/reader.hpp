// The reader (see lowp/reader.hpp) of the scaled, MX and nvfp4 formats.
#pragma once

#include <lowp/quant/scheme.hpp>

namespace lowp::quant {

/// The matrix is the tile, whose codes are one stream of bits, row after row. So a row may start
/// inside a byte. A span may start at any column, and may cross from one run into the next.
///
/// Weights are rounded to nearest. With `to_odd` they are rounded to odd instead, for a caller that
/// rounds them again to 16 bits.
template <class Codec> class Reader {
public:
  LOWP_INLINE Reader(Tile tile, u8* data, const Scheme<Codec>& scheme, bool to_odd = false)
      : tile_(tile), packed_(scheme.packed(data)), scheme_(scheme), to_odd_(to_odd) {}

  template <class S> LOWP_INLINE Lanes<float, S::lanes> read(S span) const {
    if constexpr (S::is_whole) {
      return read_whole(span);
    } else {
      // With a way for each layout, a product would not fit a GPU's registers.
      return read_one_by_one(span);
    }
  }

  template <class F> LOWP_INLINE void for_each(u32 row, u32 first, u32 end, F f) const {
    const u32 origin = row * tile_.columns;
    const auto in_row = [&]<class S>(S flat)
                            LOWP_LAMBDA { return S{row, flat.column - origin, flat.count}; };
    const auto read_run = [&](u32 index, u32 stop, auto scales_of) LOWP_LAMBDA {
      // A short span first brings the others to the start of a byte.
      const u32 lead = lowp::min(packed_.codes_to_boundary(index), stop - index);
      if (lead != 0) [[unlikely]] {
        const Span<kCpuLanes, Access::partial> span{row, index - origin, static_cast<int>(lead)};
        f(span, read_one_by_one(span));
      }
      for_each_span(index + lead, stop, false, [&](auto span) LOWP_LAMBDA {
        f(in_row(span), decode(packed_.load(span), scales_of(span)));
      });
    };
    for_each_run(
        tile_, row, first, end, [&](auto scales) LOWP_LAMBDA { return fetch(scales); }, read_run);
  }

private:
  template <class S> LOWP_INLINE Lanes<float, S::lanes> read_whole(S span) const {
    const u32 index = span.row * tile_.columns + span.column;
    const u32 first_scale = tile_.rows == 1 ? 0 : tile_.first_scale(span.row);
    const u32 run = tile_.by_column ? 0 : span.column / tile_.block;
    const bool crosses_runs =
        !tile_.by_column && span.column + span.count > (run + 1) * tile_.block;
    if (crosses_runs || packed_.codes_to_boundary(index) != 0) [[unlikely]] {
      return read_one_by_one(span);
    }
    return decode(packed_.load(moved_to(span, index)),
                  tile_.by_column ? fetch(moved_to(span, first_scale + span.column))
                                  : fetch(one_at(first_scale + run)).template in_lanes<S::lanes>());
  }

  /// Slow, but short and right for any span.
  template <class S> LOWP_INLINE Lanes<float, S::lanes> read_one_by_one(S span) const {
    const u32 first_scale = tile_.first_scale(span.row);
    using F = Lanes<float, S::lanes>;
    F weights(0);
#pragma nounroll
    for (int k = 0; k < span.count; ++k) {
      const u32 column = span.column + k;
      const u32 scale = first_scale + (tile_.by_column ? column : column / tile_.block);
      const float weight =
          decode(packed_.code(span.row * tile_.columns + column), fetch(one_at(scale)));
      weights = generate<F>([&](int j) LOWP_LAMBDA { return j == k ? weight : weights[j]; });
    }
    return weights;
  }

  template <class S> LOWP_INLINE auto fetch(S scales) const {
    return scheme_.decoding(scheme_.load(scales));
  }

  template <class U, class By> LOWP_INLINE Like<float, U> decode(U codes, By by) const {
    return scheme_.decode(codes, by, to_odd_);
  }

  Tile tile_;
  Packed packed_;
  Scheme<Codec> scheme_;
  bool to_odd_;
};

} // namespace lowp::quant
