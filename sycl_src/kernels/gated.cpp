// The gated ops, on two inputs of one type.
#include <lowp/elementwise.hpp>

using namespace lowp;

#define FUNCTOR_0(name)                                                                            \
  op::name {}
#define FUNCTOR_2(name) op::make<op::name, 2>(p0, p1, 0.0F, 0.0F)
#define GATED_IN_SHAPE(name, count, tag, Element, shape)                                           \
  LOWP_BINARY_KERNEL(name##_##tag, shape, Element, Element, Element, count, FUNCTOR_##count(name))
#define GATED(...) LOWP_FOR_SHAPES(GATED_IN_SHAPE, __VA_ARGS__)

#define LOWP_GATED(name, count) LOWP_FOR_ELEMENTS(GATED, name, count)
#include <lowp/ops.def>
