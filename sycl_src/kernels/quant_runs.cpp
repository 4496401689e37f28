// Scales and codes in one kernel, where the elements that share a scale are adjacent.
#include <lowp/quant/runs.hpp>

using namespace lowp;
using namespace lowp::quant;

namespace {

/// The scheme, with constants in place of the options that are the same for every format of this
/// Scaling, so that the compiler can fold them.
template <Scaling Fixed, class Codec>
LOWP_INLINE Scheme<Codec> scheme_of(char* scales, char* extra, u32 element, u32 word) {
  Options options(word);
  options.scaling = Fixed;
  options.unpacked = false;
  options.symmetric |= Fixed != Scaling::scaled;
  if constexpr (Fixed == Scaling::nvfp4) {
    return {scales, extra, formats::float4_e2m1fn, options};
  } else if constexpr (Fixed == Scaling::mx && std::is_same_v<Codec, IntegerCodec>) {
    return {scales, extra, {0, 8, 0, Kind::signed_int}, options};
  } else {
    return {scales, extra, Format::unpack(element), options};
  }
}

} // namespace

// `share` and `repeats` divide the work; quantize_runs names them for each shape.
#define RUNS_IN_SHAPE(scaling, block, codec_tag, Codec, tag, Element, shape)                       \
  LOWP_KERNEL_##shape(quant_runs_##scaling##_##codec_tag##_##tag)(                                 \
      LOWP_TILE_ARGUMENTS, u32 share, u32 repeats, LOWP_OUT(data), LOWP_IN(x),                     \
      LOWP_SCHEME_ARGUMENTS) {                                                                     \
    quantize_runs<Element, block>(                                                                 \
        shape{}, LOWP_TILE, share, repeats, LOWP_AT(u8, data), LOWP_AT(Element::Bits, x),          \
        scheme_of<Scaling::scaling, Codec>(LOWP_AT(char, scales), LOWP_AT(char, extra), element,   \
                                           options));                                              \
  }
#define RUNS_FROM(...) LOWP_FOR_SHAPES(RUNS_IN_SHAPE, __VA_ARGS__)
#define RUNS(...) LOWP_FOR_VALUES(RUNS_FROM, __VA_ARGS__)

LOWP_FOR_CODECS(RUNS, scaled, 0)
LOWP_FOR_CODECS(RUNS, mx, 32)
RUNS(nvfp4, 16, float, FloatCodec)
