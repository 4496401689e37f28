// The bodies of the element-wise kernels: widen, compute in float32, narrow.
#pragma once

#include <lowp/byte_table.hpp>
#include <lowp/encode_span.hpp>
#include <lowp/ops.hpp>
#include <lowp/rows.hpp>

namespace lowp {

template <class Element> using RowsIn = Rows<const typename Element::Bits>;
template <class Element> using RowsOut = Rows<typename Element::Bits>;

/// GPU: an input whose elements are floats: of_element(code), or for a splat, of_splat(code).
template <class In, class OfElement, class OfSplat> struct Decoded {
  In rows;
  OfElement of_element;
  bool is_splat;
  OfSplat of_splat;

  template <class S> LOWP_INLINE bool is_word_aligned(S span) const {
    return is_splat || rows.is_word_aligned(span);
  }
  template <class S> LOWP_INLINE Lanes<float, S::lanes> load(S span) const {
    using V = Lanes<float, S::lanes>;
    if (is_splat) {
      return V(of_splat(u32{*rows.row(span.row)}));
    }
    const auto codes = rows.load(span);
    return generate<V>([&](int k) LOWP_LAMBDA { return of_element(lane(codes, k)); });
  }
};
template <class In, class E, class S> Decoded(In, E, bool, S) -> Decoded<In, E, S>;

/// GPU: out = op(inputs...), for inputs of floats.
template <class Element, class Op, class... Inputs>
LOWP_INLINE void compute_on_gpu(Extent extent, RowsOut<Element> out, Element element, Op op,
                                Inputs... inputs) {
  const Shortcut f{[&](auto... x) LOWP_LAMBDA { return encode(element, op(x...)); },
                   [&](auto... x) LOWP_LAMBDA { return op::usual(op, x...); },
                   span_encoder(element)};
  transform<gpu, typename Element::Bits>(extent, out, f, inputs...);
}

template <class Shape, class Element, class Op>
LOWP_INLINE void unary(Extent extent, RowsOut<Element> out, RowsIn<Element> x, Element element,
                       Op op) {
  const auto f = [&](auto codes) LOWP_LAMBDA { return encode(element, op(element.decode(codes))); };
  if constexpr (is_cpu<Shape>) {
    transform<Shape, typename Element::Bits>(extent, out, f, x);
  } else if constexpr (std::is_same_v<Element, Byte>) {
    transform<Shape, u8>(extent, out, tabulated(f), x);
  } else {
    const auto decode = [](u32 code) LOWP_LAMBDA { return Element::decode(code); };
    compute_on_gpu(extent, out, element, op, Decoded{x, decode, false, decode});
  }
}

/// An input of a binary op: a matrix; or a splat, which has one element for each row; or a scalar,
/// one float32 for all. A scalar is marked as a splat too, and its element is read but not used.
template <class Element> struct Input {
  RowsIn<Element> rows;
  Element element;
  bool is_splat;
  bool is_scalar;
  float scalar;

  template <class S> LOWP_INLINE void look_ahead(S span) const {
    if (!is_splat) {
      rows.look_ahead(span);
    }
  }
  template <class S> LOWP_INLINE Lanes<u32, S::lanes> load(S span) const {
    return is_splat ? Lanes<u32, S::lanes>(*rows.row(span.row)) : rows.load(span);
  }
  template <class U> LOWP_INLINE Like<float, U> decode(U codes) const {
    return is_scalar ? Like<float, U>(scalar) : element.decode(codes);
  }

  /// GPU: the input's values.
  LOWP_INLINE auto values() const {
    return Decoded{rows, [this](u32 code) LOWP_LAMBDA { return element.decode(code); }, is_splat,
                   [this](u32 code) LOWP_LAMBDA { return decode(code); }};
  }
  /// GPU: f of each value of a Byte, by way of `table`. The whole work-group must call this.
  template <class F> LOWP_INLINE auto tabulated(ByteTable<float>& table, F f) const {
    tabulate(table, [&](u32 code) LOWP_LAMBDA { return f(decode(code)); });
    const auto entry = [&table](u32 code) LOWP_LAMBDA { return table[code]; };
    return Decoded{rows, entry, is_splat, entry};
  }
};

template <class Out, class A, class B, class Op>
LOWP_INLINE void binary(gpu /*shape*/, Extent extent, RowsOut<Out> out, Out element, Input<A> a,
                        Input<B> b, Op op) {
  if constexpr (std::is_same_v<Out, Byte>) {
    const auto by_tables = [&](auto combine, auto of_a, auto of_b) LOWP_LAMBDA {
      auto& tables = *local_memory<ByteTable<float>[2]>();
      const auto first = a.tabulated(tables[0], of_a);
      compute_on_gpu(extent, out, element, combine, first, b.tabulated(tables[1], of_b));
    };
    if constexpr (requires { op.gate(0.0F); }) {
      by_tables(
          op::mul{}, [&](float x) LOWP_LAMBDA { return op.gate(x); },
          [&](float x) LOWP_LAMBDA { return op.factor(x); });
    } else {
      const auto same = [](float x) LOWP_LAMBDA { return x; };
      by_tables(op, same, same);
    }
  } else {
    compute_on_gpu(extent, out, element, op, a.values(), b.values());
  }
}

template <class Out, class A, class B, class Op>
LOWP_INLINE void binary(cpu /*shape*/, Extent extent, RowsOut<Out> out, Out element, Input<A> a,
                        Input<B> b, Op op) {
  using Widest = typename Out::Bits;
  // Two matrices are the usual case. They get a loop with no test for splats or scalars.
  if (!a.is_splat && !b.is_splat) {
    const auto compute = [&](auto a_codes, auto b_codes) LOWP_LAMBDA {
      return encode(element, op(a.element.decode(a_codes), b.element.decode(b_codes)));
    };
    transform<cpu, Widest>(extent, out, compute, a.rows, b.rows);
    return;
  }
  const auto compute = [&](auto a_codes, auto b_codes) LOWP_LAMBDA {
    return encode(element, op(a.decode(a_codes), b.decode(b_codes)));
  };
  transform<cpu, Widest>(extent, out, compute, a, b);
}

} // namespace lowp

// The op's own arguments. Each argument costs a small launch about a microsecond, so none is spare.
#define LOWP_PARAMETERS_0
#define LOWP_PARAMETERS_2 , float p0, float p1

/// A kernel of two inputs and `count` parameters, whose functor is the last argument. Bit k of
/// `inputs` says that input k is a splat, and bit 2 + k that it is the scalar. Bits 4 and 5 are the
/// functor's, and those from 6 on describe whichever of the types is a Byte.
#define LOWP_BINARY_KERNEL(name, shape, Out, A, B, count, ...)                                     \
  LOWP_KERNEL_##shape(name)(u64 extent, LOWP_ROWS_OUT(out), LOWP_ROWS_IN(a), LOWP_ROWS_IN(b),      \
                            u32 inputs, float scalar LOWP_PARAMETERS_##count) {                    \
    const u32 word = inputs >> 6;                                                                  \
    binary(                                                                                        \
        shape(), Extent(extent), LOWP_ROWS(Out::Bits, out), Out(word),                             \
        Input<A>{LOWP_ROWS(A::Bits, a), A(word), (inputs & 1U) != 0, (inputs & 4U) != 0, scalar},  \
        Input<B>{LOWP_ROWS(B::Bits, b), B(word), (inputs & 2U) != 0, (inputs & 8U) != 0, scalar},  \
        __VA_ARGS__);                                                                              \
  }
