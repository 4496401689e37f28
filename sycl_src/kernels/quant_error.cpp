// Partial sums for lp.error.
#include <lowp/quant/error.hpp>

using namespace lowp;

#define MEASURE(name, weighted, shape)                                                             \
  LOWP_KERNEL_##shape(name)(LOWP_TILE_ARGUMENTS, u32 team, u32 steps, LOWP_OUT(out), u32 row_size, \
                            LOWP_IN(reference), u32 reference_type, LOWP_IN(x), u32 x_type,        \
                            LOWP_IN(factors)) {                                                    \
    quant::measure<shape, weighted>(LOWP_TILE, team, steps, LOWP_AT(float, out), row_size,         \
                                    {LOWP_AT(char, reference), reference_type},                    \
                                    {LOWP_AT(char, x), x_type}, LOWP_AT(u32, factors));            \
  }

LOWP_FOR_SHAPES(MEASURE, quant_error, false)
LOWP_FOR_SHAPES(MEASURE, quant_error_weighted, true)
