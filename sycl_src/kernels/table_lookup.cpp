// Ops on narrow types by way of a table that is indexed by the input's code.
#include <lowp/elementwise.hpp>
#include <lowp/rough.hpp>

using namespace lowp;

namespace {

/// An input whose elements are the table's entries for those of `x`.
template <class In, class Out> struct Entries {
  Rows<const In> x;
  const Out* table;

  template <class S> LOWP_INLINE bool is_word_aligned(S span) const {
    return x.is_word_aligned(span);
  }

  /// `load` prefetches a line at a time. A burst would hold up the loads from the table.
  template <class S> LOWP_INLINE void look_ahead(S /*span*/) const {}

  template <class S> LOWP_INLINE Lanes<Out, S::lanes> load(S span) const {
    using Results = Lanes<Out, S::lanes>;
    if constexpr (S::is_whole) {
      // Scalar loads, of a word of indices at a time, beat both a gather instruction and
      // extracting the indices from a vector.
      constexpr int kPerWord = 8 / sizeof(In);
      const In* indices = x.at(span);
      prefetch(indices, 1024, 1);
      return generate<Results>([&](int k) LOWP_LAMBDA {
        u64 word = 0;
        __builtin_memcpy(&word, indices + (k - k % kPerWord), sizeof(word));
        return table[static_cast<In>(word >> (k % kPerWord * 8 * sizeof(In)))];
      });
    } else {
      const auto indices = x.load(span);
      return generate<Results>([&](int k) LOWP_LAMBDA { return table[lane(indices, k)]; });
    }
  }
};

template <class Shape, class In, class Out>
LOWP_INLINE void lookup(Extent extent, Rows<Out> out, Rows<const In> x, const Out* table) {
  transform<Shape, In>(
      extent, out, [](auto entries) { return entries; }, Entries<In, Out>{x, table});
}

/// For GPUs, where a scattered load of each result would cost more than computing it. Only a result
/// that is too near a rounding boundary, or far out in a tail, comes from the table.
template <class Element, class Op>
LOWP_INLINE void compute_or_lookup(Extent extent, Rows<u16> out, Rows<const u16> x,
                                   const u16* table) {
  const auto each = [&](u32 code) LOWP_LAMBDA {
    const auto y = rough::rounded(Element(), rough::of(Op{}, Element::decode(code)));
    return y.is_settled ? y.code : table[code];
  };
  transform<gpu, u16>(extent, out, each, x);
}

} // namespace

#define LOOKUP_IN_SHAPE(In, Out, shape)                                                            \
  LOWP_KERNEL_##shape(lookup_##In##_##Out)(u64 extent, LOWP_ROWS_OUT(out), LOWP_ROWS_IN(x),        \
                                           LOWP_IN(table)) {                                       \
    lookup<shape>(Extent(extent), LOWP_ROWS(Out, out), LOWP_ROWS(In, x), LOWP_AT(Out, table));     \
  }
#define LOOKUP(In, Out) LOWP_FOR_SHAPES(LOOKUP_IN_SHAPE, In, Out)
#define LOOKUP_FROM(In) LOOKUP(In, u8) LOOKUP(In, u16) LOOKUP(In, u32)

LOOKUP_FROM(u8)
LOOKUP_FROM(u16)

#define COMPUTE_OR_LOOKUP(name, tag, Element)                                                      \
  LOWP_KERNEL_gpu(name##_##tag)(u64 extent, LOWP_ROWS_OUT(out), LOWP_ROWS_IN(x), LOWP_IN(table)) { \
    compute_or_lookup<Element, op::name>(Extent(extent), LOWP_ROWS(u16, out), LOWP_ROWS(u16, x),   \
                                         LOWP_AT(u16, table));                                     \
  }

#define LOWP_TABLED(name) COMPUTE_OR_LOOKUP(name, f16, Half) COMPUTE_OR_LOOKUP(name, bf16, BFloat16)
#include <lowp/ops.def>
