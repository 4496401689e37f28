// One-input ops without parameters, computed in float32: all of them for float32, and the direct
// ones for the narrow types.
#include <lowp/elementwise.hpp>

using namespace lowp;

#define UNARY_IN_SHAPE(name, tag, Element, shape)                                                  \
  LOWP_KERNEL_##shape(name##_##tag)(u64 extent, LOWP_ROWS_OUT(out), LOWP_ROWS_IN(x), u32 word) {   \
    unary<shape>(Extent(extent), LOWP_ROWS(Element::Bits, out), LOWP_ROWS(Element::Bits, x),       \
                 Element(word), op::name{});                                                       \
  }
#define UNARY(...) LOWP_FOR_SHAPES(UNARY_IN_SHAPE, __VA_ARGS__)

#define LOWP_DIRECT(name) LOWP_FOR_ELEMENTS(UNARY, name)
#define LOWP_TABLED(name) UNARY(name, f32, Float32)
#include <lowp/ops.def>
