// Products with weights of float16 and bfloat16 on the matrix units.
#include <lowp/linear/xmx_product.hpp>

using namespace lowp;
using namespace lowp::linear;

#define KERNEL(name, Element, is_dense, width)                                                     \
  LOWP_KERNEL_xmx(linear_##name, width, 256)(LOWP_PRODUCT_ARGUMENTS, LOWP_TERMS_ARGUMENTS,         \
                                             LOWP_FLOAT_ARGUMENTS, LOWP_BATCH_ARGUMENTS) {         \
    multiply_on_xmx<width>(LOWP_PRODUCT, LOWP_TERMS, [&](Task task) LOWP_LAMBDA {                  \
      const auto* const first = LOWP_AT(u16, w) + LOWP_BATCH_OFFSET(task);                         \
      return FloatPieceSource<Element, is_dense>{{first, w_stride, column_stride, Element(word)},  \
                                                 Extent(weights_extent).columns};                  \
    });                                                                                            \
  }

LOWP_FOR_WIDTHS(KERNEL, f16, Half, true)
LOWP_FOR_WIDTHS(KERNEL, bf16, BFloat16, true)
LOWP_FOR_WIDTHS(KERNEL, strided_f16, Half, false)
LOWP_FOR_WIDTHS(KERNEL, strided_bf16, BFloat16, false)
