// How the row ops find, read and write a row: the elements along an array's last axis, which are
// adjacent. lowp_sycl/ops/row_ops.py is the other half of this contract.
#pragma once

#include <lowp/any_element.hpp>
#include <lowp/encode_span.hpp>
#include <lowp/rows.hpp>

// An array of rows is a buffer and its strides on three outer axes, in elements, fastest first.
#define LOWP_GRID_STRIDES(name) lowp::i64 name##_0, lowp::i64 name##_1, lowp::i64 name##_2
#define LOWP_GRID_IN(name) LOWP_IN(name), LOWP_GRID_STRIDES(name)
#define LOWP_GRID_OUT(name) LOWP_OUT(name), LOWP_GRID_STRIDES(name)
#define LOWP_STRIDES(name)                                                                         \
  lowp::row_ops::Strides { name##_0, name##_1, name##_2 }

namespace lowp::row_ops {

/// A row's index on each outer axis.
struct RowIndex {
  u32 inner;
  u32 middle;
  u32 outer;
};

struct Strides {
  i64 inner;
  i64 middle;
  i64 outer;
  LOWP_INLINE i64 offset(RowIndex at) const {
    return at.inner * inner + at.middle * middle + at.outer * outer;
  }
};

/// The rows of one launch, numbered in C order over three outer axes.
struct Grid : Extent {
  u32 inner_size;
  u32 middle_size;

  /// `sizes` has the middle axis's size in its upper half, and the inner one's in its lower.
  constexpr Grid(u64 extent, u64 sizes)
      : Extent(extent), inner_size(static_cast<u32>(sizes)),
        middle_size(static_cast<u32>(sizes >> 32)) {}

  LOWP_INLINE RowIndex index(u32 row) const {
    if (row < inner_size) {
      return {row, 0, 0};
    }
    const u32 rest = row / inner_size;
    return {row - rest * inner_size, rest % middle_size, rest / middle_size};
  }
};

/// f(vectors...). A GPU item calls `f` for one lane at a time, for the reasons given in rows.hpp.
template <class Shape, class F, class V, class... Rest>
LOWP_INLINE auto lanewise(F f, V first, Rest... rest) {
  if constexpr (is_cpu<Shape>) {
    return f(first, rest...);
  } else {
    using Result = Like<decltype(f(lane(first, 0), lane(rest, 0)...)), V>;
    return generate<Result>([&](int k) LOWP_LAMBDA { return f(lane(first, k), lane(rest, k)...); });
  }
}

/// CPU: a span whose lanes are its even elements, then its odd ones. Two bfloat16 values share a
/// word, so in this order they are widened and narrowed with no shuffle.
struct SplitSpan : Span<kCpuLanes, Access::whole> {};

template <class V> LOWP_INLINE V split(V v) {
  return concatenate(HalfOf<V>(v.even), HalfOf<V>(v.odd));
}

/// Rows that are read. `Element` may be a OneOf.
template <class Element> struct Source {
  const char* data;
  Strides strides;
  Element element;

  LOWP_INLINE bool is_given() const { return true; }

  /// The same, starting at this row.
  LOWP_INLINE Source from(RowIndex at) const {
    return {data + strides.offset(at) * element_bytes(element), strides, element};
  }

  /// The same, without the first `columns` of each row.
  LOWP_INLINE Source after(u32 columns) const {
    return {data + u64{columns} * element_bytes(element), strides, element};
  }

  /// The values of a span of the first row.
  template <class Shape, class S> LOWP_INLINE Lanes<float, S::lanes> load(S span) const {
    return with_element(element, [&]<class E>(E) LOWP_LAMBDA {
      const auto row = rows_of(pointer_to<typename E::Bits>(data), 0);
      if constexpr (!std::is_same_v<S, SplitSpan>) {
        return row.values(E(), span);
      } else if constexpr (std::is_same_v<E, BFloat16>) {
        const auto words =
            read<Lanes<u32, S::lanes / 2>>(reinterpret_cast<const u8*>(row.at(span)));
        return as<float>(concatenate(words << 16, words & 0xFFFF0000U));
      } else {
        return split(E::decode(row.load(span)));
      }
    });
  }
};

/// The types of a weight, bias or mask beside rows of `Element`, likeliest first. Only a module for
/// hardware half uses it.
template <class Element>
using Beside = std::conditional_t<
    std::is_same_v<Element, BFloat16>, OneOf<BFloat16, Float32, SoftHalf>,
    std::conditional_t<std::is_same_v<Element, Half>, OneOf<Half, Float32, BFloat16>, AnyValue>>;

/// A weight, bias or mask. A word of 0 says that there is none, and every value is then `neutral`.
template <class Choice> struct Optional : Source<Choice> {
  float neutral;

  LOWP_INLINE bool is_given() const { return this->element.word != 0; }
  LOWP_INLINE Optional from(RowIndex at) const { return {Source<Choice>::from(at), neutral}; }
  LOWP_INLINE Optional after(u32 columns) const {
    return {Source<Choice>::after(columns), neutral};
  }

  template <class Shape, class S> LOWP_INLINE Lanes<float, S::lanes> load(S span) const {
    if (is_given()) {
      return Source<Choice>::template load<Shape>(span);
    }
    return Lanes<float, S::lanes>(neutral);
  }
};

/// Rows that are written.
template <class Element> struct Target {
  char* data;
  Strides strides;
  Element element;

  LOWP_INLINE Target from(RowIndex at) const {
    return {data + strides.offset(at) * element_bytes(element), strides, element};
  }

  LOWP_INLINE Target after(u32 columns) const {
    return {data + u64{columns} * element_bytes(element), strides, element};
  }

  /// The codes nearest to `values`.
  template <class Shape, class V> LOWP_INLINE auto encoded(V values) const {
    if constexpr (is_cpu<Shape>) {
      return encode(element, values);
    } else {
      return encode_span(element, values);
    }
  }

  /// Writes codes to a span of the first row.
  template <class S, class V> LOWP_INLINE void store(S span, V codes) const {
    rows_of(pointer_to<typename Element::Bits>(data), 0).store(span, codes);
  }
};

/// A sum that carries its rounding error along (Kahan), so that its error does not grow with the
/// number of terms. It becomes NaN if it overflows before its last term.
template <class F> struct Sum {
  F total = 0.0F;
  F excess = 0.0F;

  LOWP_INLINE void add(F term) {
    const F corrected = term - excess;
    const F next = total + corrected;
    excess = (next - total) - corrected;
    total = next;
  }
};

/// K sums that are taken in one pass over a row.
template <class F, int K> struct Sums {
  F of[K] = {};
};

} // namespace lowp::row_ops
