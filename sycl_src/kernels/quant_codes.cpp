// Values to codes and back, under scales that are already in memory.
#include <lowp/any_element.hpp>
#include <lowp/byte_table.hpp>
#include <lowp/cast.hpp>
#include <lowp/quant/reader.hpp>

using namespace lowp;
using namespace lowp::quant;

namespace {

template <class Shape, class Element, class Codec>
LOWP_INLINE void encode_tile(Tile tile, u32 team, u8* data, const typename Element::Bits* x,
                             const Scheme<Codec>& scheme) {
  const Packed packed = scheme.packed(data);
  for_each_scaled_span<Shape>(
      tile, team, packed.width >= 8 && streams(tile, data, packed.width / 8),
      [&](auto scales) LOWP_LAMBDA { return scheme.encoding(scheme.load(scales)); },
      [&](auto span, auto by) LOWP_LAMBDA {
        packed.store(span, scheme.encode(flat_reader<Element>(x).read(span), by));
      });
}

/// `first` is the C-order index of the tile's first element in the whole array.
template <class Shape, class Codec>
LOWP_INLINE void encode_stochastically(Tile tile, u32 team, u8* data, const char* x,
                                       AnyValue x_type, const Scheme<Codec>& scheme, u64 seed,
                                       u64 first) {
  const Packed packed = scheme.packed(data);
  for_each_scaled_span<Shape>(
      tile, team, false,
      [&](auto scales) LOWP_LAMBDA { return scheme.encoding(scheme.load(scales)); },
      [&]<class S>(S span, auto by) LOWP_LAMBDA {
        const auto values = with_element(x_type, [&]<class E>(E) LOWP_LAMBDA {
          return flat_reader<E>(pointer_to<typename E::Bits>(x)).read(span);
        });
        const auto places = lane_numbers<Lanes<u32, S::lanes>>() + span.column;
        packed.store(span, scheme.encode(values, by, noise_at(seed, first, places)));
      });
}

/// GPU: a function from a span's codes to their values before scaling. The whole work-group must
/// call this.
template <class Codec> LOWP_INLINE auto unscaler(const Scheme<Codec>& scheme) {
  if constexpr (std::is_same_v<Codec, IntegerCodec>) {
    return [&](auto codes) LOWP_LAMBDA { return scheme.unscaled(codes); };
  } else {
    const auto entry =
        tabulated([&](u32 code) LOWP_LAMBDA { return as<u32>(scheme.unscaled(code)); });
    return [entry]<class U>(U codes) LOWP_LAMBDA {
      return as<float>(generate<U>([&](int k) LOWP_LAMBDA { return entry(codes[k]); }));
    };
  }
}

template <class Shape, class Element, class Codec>
LOWP_INLINE void decode_tile(Tile tile, u32 team, u8* data, typename Element::Bits* x,
                             const Scheme<Codec>& scheme) {
  constexpr bool kToOdd = sizeof(*x) == 2;
  if constexpr (is_cpu<Shape>) {
    const Reader<Codec> reader(tile, data, scheme, kToOdd && !scheme.has_exact_values());
    const auto store_values = [&](auto span, auto values) LOWP_LAMBDA {
      put(x, moved_to(span, span.row * tile.columns + span.column), encode(Element(), values));
    };
    const bool streaming = streams(tile, x, sizeof(*x));
    for_each_segment(tile, [&](u32 row, u32 column, u32 end) LOWP_LAMBDA {
      if (!tile.by_column && streaming) {
        reader.for_each(row, column, end, [&](auto span, auto values) LOWP_LAMBDA {
          store_values(as_streamed(span), values);
        });
      } else {
        reader.for_each(row, column, end, store_values);
      }
    });
  } else {
    const auto unscaled = unscaler(scheme);
    for_each_scaled_span<gpu>(
        tile, team, false,
        [&](auto scales) LOWP_LAMBDA { return scheme.decoding(scheme.load(scales)); },
        [&](auto span, auto by) LOWP_LAMBDA {
          const auto values = unscaled(scheme.packed(data).load(span));
          put(x, span, encode_span(Element(), scheme.times_scale(values, by, kToOdd)));
        });
  }
}

} // namespace

#define CODING_IN_SHAPE(verb, codec_tag, Codec, tag, Element, shape)                               \
  LOWP_KERNEL_##shape(quant_##verb##_##codec_tag##_##tag)(                                         \
      LOWP_TILE_ARGUMENTS, u32 team, LOWP_OUT(data), LOWP_OUT(x), LOWP_SCHEME_ARGUMENTS) {         \
    verb##_tile<shape, Element>(LOWP_TILE, team, LOWP_AT(u8, data), LOWP_AT(Element::Bits, x),     \
                                LOWP_SCHEME(Codec));                                               \
  }
#define CODING_OF(...) LOWP_FOR_SHAPES(CODING_IN_SHAPE, __VA_ARGS__)
#define CODING(...) LOWP_FOR_VALUES(CODING_OF, __VA_ARGS__)

#define STOCHASTIC(shape, codec_tag, Codec)                                                        \
  LOWP_KERNEL_##shape(quant_stochastic_##codec_tag)(                                               \
      LOWP_TILE_ARGUMENTS, u32 team, LOWP_OUT(data), LOWP_IN(x), LOWP_SCHEME_ARGUMENTS,            \
      u32 x_type, LOWP_IN(seed), u32 seed_in_memory, u64 first) {                                  \
    const u64 seed = read_seed(seed_base, seed_offset, seed_in_memory != 0);                       \
    encode_stochastically<shape>(LOWP_TILE, team, LOWP_AT(u8, data), LOWP_AT(char, x),             \
                                 AnyValue(x_type), LOWP_SCHEME(Codec), seed, first);               \
  }

LOWP_FOR_CODECS(STOCHASTIC, cpu)
LOWP_FOR_CODECS(STOCHASTIC, gpu)
LOWP_FOR_CODECS(CODING, encode)
LOWP_FOR_CODECS(CODING, decode)
