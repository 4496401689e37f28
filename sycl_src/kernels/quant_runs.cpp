// Scales and codes in one kernel, where the elements that share a scale are adjacent.
#include <lowp/quant/runs.hpp>

using namespace lowp;
using namespace lowp::quant;

// `share` and `repeats` divide the work; quantize_runs names them for each shape.
#define RUNS_IN_SHAPE(scaling, block, codec_tag, Codec, tag, Element, shape)                       \
  LOWP_KERNEL_##shape(quant_runs_##scaling##_##codec_tag##_##tag)(                                 \
      LOWP_TILE_ARGUMENTS, u32 share, u32 repeats, LOWP_OUT(data), LOWP_IN(x),                     \
      LOWP_SCHEME_ARGUMENTS) {                                                                     \
    const auto scheme = LOWP_FIXED_SCHEME(scaling, Codec, is_cpu<shape> || kGpuRunsSigned != 0);   \
    quantize_runs<Element, block>(shape{}, LOWP_TILE, share, repeats, LOWP_AT(u8, data),           \
                                  LOWP_AT(Element::Bits, x), scheme);                              \
  }
#define RUNS_FROM(...) LOWP_FOR_SHAPES(RUNS_IN_SHAPE, __VA_ARGS__)
#define RUNS(...) LOWP_FOR_VALUES(RUNS_FROM, __VA_ARGS__)

LOWP_FOR_CODECS(RUNS, scaled, 0)
LOWP_FOR_CODECS(RUNS, mx, 32)
RUNS(nvfp4, 16, float, FloatCodec)
