// The bodies of the element-wise kernels: widen, compute in float32, narrow.
#pragma once

#include <lowp/element.hpp>
#include <lowp/ops.hpp>
#include <lowp/rows.hpp>

namespace lowp {

template <class Element> using RowsIn = Rows<const typename Element::Bits>;
template <class Element> using RowsOut = Rows<typename Element::Bits>;

template <class Shape, class Element, class Op>
LOWP_INLINE void unary(Extent extent, RowsOut<Element> out, RowsIn<Element> x, Element element,
                       Op op) {
  transform<Shape, typename Element::Bits>(
      extent, out,
      [&](auto codes) LOWP_LAMBDA { return encode(element, op(element.decode(codes))); }, x);
}

/// An input of a binary op: a matrix; or a splat, which has one element for each row; or a scalar,
/// one float32 for all. A scalar is marked as a splat too, and its element is read but not used.
template <class Element> struct Input {
  RowsIn<Element> rows;
  Element element;
  bool is_splat;
  bool is_scalar;
  float scalar;

  template <class S> LOWP_INLINE bool is_word_aligned(S span) const {
    return is_splat || rows.is_word_aligned(span);
  }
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
};

template <class Shape, class Out, class A, class B, class Op>
LOWP_INLINE void binary(Extent extent, RowsOut<Out> out, Out element, Input<A> a, Input<B> b,
                        Op op) {
  using Widest = typename Out::Bits;
  // Two matrices are the usual case. On a CPU they get a loop with no test for splats or scalars.
  if (is_cpu<Shape> && !a.is_splat && !b.is_splat) {
    const auto compute = [&](auto a_codes, auto b_codes) LOWP_LAMBDA {
      return encode(element, op(a.element.decode(a_codes), b.element.decode(b_codes)));
    };
    transform<Shape, Widest>(extent, out, compute, a.rows, b.rows);
    return;
  }
  const auto compute = [&](auto a_codes, auto b_codes) LOWP_LAMBDA {
    return encode(element, op(a.decode(a_codes), b.decode(b_codes)));
  };
  transform<Shape, Widest>(extent, out, compute, a, b);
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
    binary<shape>(                                                                                 \
        Extent(extent), LOWP_ROWS(Out::Bits, out), Out(word),                                      \
        Input<A>{LOWP_ROWS(A::Bits, a), A(word), (inputs & 1U) != 0, (inputs & 4U) != 0, scalar},  \
        Input<B>{LOWP_ROWS(B::Bits, b), B(word), (inputs & 2U) != 0, (inputs & 8U) != 0, scalar},  \
        __VA_ARGS__);                                                                              \
  }
