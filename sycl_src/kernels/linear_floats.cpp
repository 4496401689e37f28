// Products with float weights, and their rows.
#include <lowp/linear/by_columns.hpp>
#include <lowp/linear/get_rows.hpp>
#include <lowp/linear/sources.hpp>

using namespace lowp;
using namespace lowp::linear;

namespace {

template <class Shape, class Element>
LOWP_INLINE void multiply_by_rows(const Product& product, FloatReader<Element> reader) {
  if constexpr (is_cpu<Shape>) {
    multiply(product, FloatDot<FloatReader<Element>>{reader});
  } else if constexpr (std::is_same_v<Element, Byte>) {
    multiply_in_teams(product, ByteSource{{reader}, {}});
  } else {
    multiply_in_teams(product, FloatSource<Element>{reader});
  }
}

} // namespace

#define BY_ROWS(tag, Element, shape)                                                               \
  LOWP_KERNEL_large_##shape(linear_##tag)(LOWP_PRODUCT_ARGUMENTS, LOWP_ROWS_IN(w),                 \
                                          [[maybe_unused]] i64 column_stride, u32 word,            \
                                          LOWP_BATCH_ARGUMENTS) {                                  \
    const Product product = LOWP_PRODUCT;                                                          \
    const Task task = product.own_task(is_cpu<shape> ? kCpuRowsOfX : kRowsOfX);                    \
    const auto* const first = LOWP_AT(Element::Bits, w) + LOWP_BATCH_OFFSET(task);                 \
    multiply_by_rows<shape, Element>(product, {{first, w_stride}, Element(word)});                 \
  }

#define BY_COLUMNS(tag, Element, shape)                                                            \
  LOWP_KERNEL_large_##shape(linear_by_columns_##tag)(LOWP_PRODUCT_ARGUMENTS, LOWP_FLOAT_ARGUMENTS, \
                                                     LOWP_BATCH_ARGUMENTS) {                       \
    const Product product = LOWP_PRODUCT;                                                          \
    const Task task = product.own_task();                                                          \
    const auto* const first = LOWP_AT(Element::Bits, w) + LOWP_BATCH_OFFSET(task);                 \
    multiply_by_columns<shape, Element>(product, task,                                             \
                                        {first, w_stride, column_stride, Element(word)});          \
  }

#define PRODUCTS(unused, tag, Element)                                                             \
  LOWP_FOR_SHAPES(BY_ROWS, tag, Element) LOWP_FOR_SHAPES(BY_COLUMNS, tag, Element)

LOWP_FOR_ELEMENTS(PRODUCTS, )
BY_ROWS(half8, ByteByHalf, cpu)

#define GET_ROWS(name, shape)                                                                      \
  LOWP_KERNEL_##shape(name)(LOWP_GET_ROWS_ARGUMENTS, LOWP_FLOAT_ARGUMENTS) {                       \
    LOWP_GET_ROWS(shape, [&](auto span) LOWP_LAMBDA {                                              \
      return with_element(OneOf<Byte, Float32, SoftHalf, BFloat16>(word),                          \
                          [&]<class E>(E e) LOWP_LAMBDA {                                          \
                            /* A row of the matrix is a column of its transpose. */                \
                            const StridedWeights<E> transposed{LOWP_AT(typename E::Bits, w),       \
                                                               column_stride, w_stride, e};        \
                            return transposed.load(span, span.row);                                \
                          });                                                                      \
    });                                                                                            \
  }

LOWP_FOR_SHAPES(GET_ROWS, get_rows_floats)
