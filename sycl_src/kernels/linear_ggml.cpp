// Products with ggml's formats, and their rows.
#include <lowp/ggml/codecs.hpp>
#include <lowp/linear/get_rows.hpp>
#include <lowp/linear/ggml_weights.hpp>

using namespace lowp;
using namespace lowp::linear;

#define GET_ROWS(name, shape)                                                                      \
  LOWP_KERNEL_##shape(get_rows_##name)(LOWP_GET_ROWS_ARGUMENTS, LOWP_GGML_ARGUMENTS) {             \
    const ggml::Reader<ggml::name> reader{LOWP_GGML_WEIGHTS};                                      \
    LOWP_GET_ROWS(shape, [&](auto span) LOWP_LAMBDA { return reader.read(span); });                \
  }

#undef LOWP_GGML
#define LOWP_GGML(name, ...)                                                                       \
  LOWP_FOR_SHAPES(GET_ROWS, name)                                                                  \
  LOWP_KERNEL_cpu(linear_##name)(LOWP_PRODUCT_ARGUMENTS, LOWP_GGML_ARGUMENTS) {                    \
    multiply(LOWP_PRODUCT, IntegerDot<GgmlIntegers<ggml::name>>{{{LOWP_GGML_WEIGHTS}}});           \
  }                                                                                                \
  LOWP_KERNEL_large_gpu(linear_##name)(LOWP_PRODUCT_ARGUMENTS, LOWP_GGML_ARGUMENTS,                \
                                       LOWP_DIGITS_ARGUMENTS) {                                    \
    multiply_in_teams(LOWP_PRODUCT, GgmlSource<ggml::name>(LOWP_DIGITS, {LOWP_GGML_WEIGHTS}));     \
  }
#include <lowp/ggml/formats.def>
