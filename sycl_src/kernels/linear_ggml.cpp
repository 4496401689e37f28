// Products with ggml's formats, which go through their Pieces, and their rows.
#include <lowp/linear/ggml_weights.hpp>
#include <lowp/linear/kernels.hpp>

using namespace lowp;
using namespace lowp::linear;

namespace {

template <class Shape, class Codec>
LOWP_INLINE void multiply_blocks(const Product& product, const u8* data, u64 row_bytes,
                                 const u8* grid) {
  const Task task = own_task(product);
  if constexpr (is_cpu<Shape>) {
    multiply(cpu(), product, task, IntegerDot<GgmlIntegers<Codec>>{{{data, row_bytes, grid}}});
  } else {
    multiply(gpu(), product, task, GgmlSource<Codec>{{data, row_bytes, grid}});
  }
}

} // namespace

#define WEIGHTS_ARGUMENTS LOWP_IN(data), u64 row_bytes, LOWP_IN(grid)
#define WEIGHTS LOWP_AT(u8, data), row_bytes, LOWP_AT(u8, grid)

#define IN_SHAPE(name, shape)                                                                      \
  LOWP_KERNEL_##shape(linear_##name)(LOWP_PRODUCT_ARGUMENTS, WEIGHTS_ARGUMENTS) {                  \
    multiply_blocks<shape, ggml::name>(LOWP_PRODUCT, WEIGHTS);                                     \
  }                                                                                                \
  LOWP_KERNEL_##shape(get_rows_##name)(LOWP_GET_ROWS_ARGUMENTS, WEIGHTS_ARGUMENTS) {               \
    const ggml::Reader<ggml::name> reader{WEIGHTS};                                                \
    LOWP_GET_ROWS(shape, [&](auto span) LOWP_LAMBDA { return reader.read(span); });                \
  }

#undef LOWP_GGML
#define LOWP_GGML(name, ...) LOWP_FOR_SHAPES(IN_SHAPE, name)
#include <lowp/ggml/formats.def>
