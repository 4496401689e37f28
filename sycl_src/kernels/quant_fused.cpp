// Scales and codes in one kernel, where the elements that share a scale are adjacent.
#include <lowp/quant/fused.hpp>

using namespace lowp;
using namespace lowp::quant;

namespace {

/// The scheme, with what its family fixes as constants.
template <Family Fixed, class Codec>
LOWP_INLINE Scheme<Codec> scheme_of(char* scales, char* extra, u32 element, u32 word) {
  Options options(word);
  options.family = Fixed;
  options.unpacked = false;
  options.symmetric |= Fixed != Family::scaled;
  if constexpr (Fixed == Family::nvfp4) {
    return {scales, extra, formats::float4_e2m1fn, options};
  } else if constexpr (Fixed == Family::mx && std::is_same_v<Codec, IntegerCodec>) {
    return {scales, extra, {0, 8, 0, Kind::signed_int}, options};
  } else {
    return {scales, extra, Format::unpack(element), options};
  }
}

} // namespace

// `share` and `repeats` divide the work; quantize_runs names them for each shape.
#define FUSED_IN_SHAPE(family, block, codec_tag, Codec, tag, Element, shape)                       \
  LOWP_KERNEL_##shape(quant_fused_##family##_##codec_tag##_##tag)(                                 \
      LOWP_TILE_ARGUMENTS, u32 share, u32 repeats, LOWP_OUT(data), LOWP_IN(x),                     \
      LOWP_SCHEME_ARGUMENTS) {                                                                     \
    quantize_runs<Element, block>(                                                                 \
        shape{}, LOWP_TILE, share, repeats, LOWP_AT(u8, data), LOWP_AT(Element::Bits, x),          \
        scheme_of<Family::family, Codec>(LOWP_AT(char, scales), LOWP_AT(char, extra), element,     \
                                         options));                                                \
  }
#define FUSED_FROM(...) LOWP_FOR_SHAPES(FUSED_IN_SHAPE, __VA_ARGS__)
#define FUSED(...) LOWP_FOR_VALUES(FUSED_FROM, __VA_ARGS__)

LOWP_FOR_CODECS(FUSED, scaled, 0)
LOWP_FOR_CODECS(FUSED, mx, 32)
FUSED(nvfp4, 16, float, FloatCodec)
