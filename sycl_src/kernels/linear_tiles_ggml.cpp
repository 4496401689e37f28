// A CPU's register-tiled products with ggml's formats.
#include <lowp/ggml/codecs.hpp>
#include <lowp/linear/ggml_weights.hpp>
#include <lowp/linear/integer_tiles.hpp>

using namespace lowp;
using namespace lowp::linear;

#undef LOWP_GGML
#define LOWP_GGML(name, ...)                                                                       \
  LOWP_KERNEL_cpu(linear_tiles_##name)(LOWP_TILES_ARGUMENTS, LOWP_PACKED_X_ARGUMENTS,              \
                                       LOWP_GGML_ARGUMENTS) {                                      \
    multiply(LOWP_TILES, LOWP_PACKED_X, GgmlIntegers<ggml::name>{{LOWP_GGML_WEIGHTS}});            \
  }
#include <lowp/ggml/formats.def>
