// Values to codes and back, under scales that are already in memory.
#include <lowp/quant/scheme.hpp>

using namespace lowp;
using namespace lowp::quant;

namespace {

template <class Shape, class Element, class Codec>
LOWP_INLINE void encode_tile(Tile tile, u8* data, const typename Element::Bits* x,
                             const Scheme<Codec>& scheme) {
  const Packed packed = scheme.packed(data);
  for_each_scaled_span<Shape>(
      tile, packed.width >= 8 && streams(tile, data, packed.width / 8),
      [&](auto scales) LOWP_LAMBDA { return scheme.encoding(scheme.load(scales)); },
      [&](auto span, auto by)
          LOWP_LAMBDA { packed.store(span, scheme.encode(Element::decode(get(x, span)), by)); });
}

template <class Shape, class Element, class Codec>
LOWP_INLINE void decode_tile(Tile tile, u8* data, typename Element::Bits* x,
                             const Scheme<Codec>& scheme) {
  const Packed packed = scheme.packed(data);
  for_each_scaled_span<Shape>(
      tile, streams(tile, x, sizeof(*x)),
      [&](auto scales) LOWP_LAMBDA { return scheme.decoding(scheme.load(scales)); },
      [&](auto span, auto by)
          LOWP_LAMBDA { put(x, span, scheme.template decode<Element>(packed.load(span), by)); });
}

} // namespace

#define CODING_IN_SHAPE(verb, codec_tag, Codec, tag, Element, shape)                               \
  LOWP_KERNEL_##shape(quant_##verb##_##codec_tag##_##tag)(LOWP_TILE_ARGUMENTS, LOWP_OUT(data),     \
                                                          LOWP_OUT(x), LOWP_SCHEME_ARGUMENTS) {    \
    verb##_tile<shape, Element>(LOWP_TILE, LOWP_AT(u8, data), LOWP_AT(Element::Bits, x),           \
                                LOWP_SCHEME(Codec));                                               \
  }
#define CODING_OF(...) LOWP_FOR_SHAPES(CODING_IN_SHAPE, __VA_ARGS__)
#define CODING(...) LOWP_FOR_VALUES(CODING_OF, __VA_ARGS__)

LOWP_FOR_CODECS(CODING, encode)
LOWP_FOR_CODECS(CODING, decode)
