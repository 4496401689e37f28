// One-input ops with parameters. Each kernel takes four, and its op reads as many as it has.
#include <lowp/elementwise.hpp>

using namespace lowp;

#define PARAMETRIC_IN_SHAPE(name, count, tag, Element, shape)                                      \
  LOWP_KERNEL_##shape(name##_##tag)(u64 extent, LOWP_ROWS_OUT(out), LOWP_ROWS_IN(x), u32 word,     \
                                    float p0, float p1, float p2, float p3) {                      \
    unary<shape>(Extent(extent), LOWP_ROWS(Element::Bits, out), LOWP_ROWS(Element::Bits, x),       \
                 Element(word), op::make<op::name, count>(p0, p1, p2, p3));                        \
  }
#define PARAMETRIC(...) LOWP_FOR_SHAPES(PARAMETRIC_IN_SHAPE, __VA_ARGS__)

#define LOWP_PARAMETRIC(name, count) LOWP_FOR_ELEMENTS(PARAMETRIC, name, count)
#include <lowp/ops.def>
