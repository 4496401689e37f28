// Partial sums for lp.error.
#include <lowp/quant/error.hpp>

using namespace lowp;

#define MEASURE(name, shape)                                                                       \
  LOWP_KERNEL_##shape(name)(LOWP_TILE_ARGUMENTS, u32 team, u32 steps, LOWP_OUT(out),               \
                            u32 plane_size, LOWP_IN(reference), u32 reference_type, LOWP_IN(x),    \
                            u32 x_type) {                                                          \
    quant::measure<shape>(LOWP_TILE, team, steps, LOWP_AT(float, out), plane_size,                 \
                          {LOWP_AT(char, reference), Format::unpack(reference_type)},              \
                          {LOWP_AT(char, x), Format::unpack(x_type)});                             \
  }

LOWP_FOR_SHAPES(MEASURE, quant_error)
