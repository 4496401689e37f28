// Products with the scaled, MX and nvfp4 formats on the matrix units. They are named as in
// linear_scaled.cpp.
#include <lowp/linear/sources.hpp>
#include <lowp/linear/xmx_product.hpp>

using namespace lowp;
using namespace lowp::linear;
using namespace lowp::quant;

#define KERNEL(tag, Codec, bits, by, scaling, width)                                               \
  LOWP_KERNEL_xmx(linear_##tag##bits##_by##by##_##scaling, width,                                  \
                  256)(LOWP_PRODUCT_ARGUMENTS, LOWP_TERMS_ARGUMENTS, LOWP_SCALED_ARGUMENTS) {      \
    multiply_on_xmx<width>(LOWP_PRODUCT, LOWP_TERMS, [&](Task) LOWP_LAMBDA {                       \
      return PackedRunSource<Codec, bits, by>({LOWP_RUNS(Codec, scaling)},                         \
                                              Format::unpack(element), {});                        \
    });                                                                                            \
  }
#define KERNELS(...) LOWP_FOR_WIDTHS(KERNEL, __VA_ARGS__)

LOWP_FOR_SMALL_INTEGERS(KERNELS)
