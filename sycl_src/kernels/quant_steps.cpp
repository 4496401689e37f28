// The small steps around quantization: extremes, scales, packing, and finding a bad value.
#include <lowp/quant/packed.hpp>
#include <lowp/quant/scheme.hpp>

using namespace lowp;
using namespace lowp::quant;

namespace {

template <class Shape, class Codec>
LOWP_INLINE void choose_scales(Extent extent, const u32* above, const u32* below,
                               const Scheme<Codec>& scheme) {
  using U = Lanes<u32, kLanes<Shape>>;
  for_each_flat_span<Shape>(extent, [&](auto span) LOWP_LAMBDA {
    const Extremes<U> extremes{get(above, span), scheme.symmetric() ? U(0) : get(below, span)};
    scheme.store(span, scheme.choose(extremes));
  });
}

template <class Shape> LOWP_INLINE void repack(Extent extent, Packed out, Packed codes) {
  const u32 mask = (1U << lowp::min(out.width, codes.width)) - 1;
  for_each_flat_span<Shape>(extent, [&](auto span)
                                        LOWP_LAMBDA { out.store(span, codes.load(span) & mask); });
}

/// Lowers `*first` to the index of each code whose masked bits, less `lowest`, exceed `range`.
template <class Shape, class T>
LOWP_INLINE void find_outside(Extent extent, u32* first, const T* x, T mask, T lowest, T range) {
  using W = Lanes<Word<T>, kLanes<Shape>>;
  for_each_flat_span<Shape>(extent, [&](auto span) LOWP_LAMBDA {
    const W distance = ((get(x, span) & W(mask)) - W(lowest)) & W(static_cast<T>(~T{0}));
    const W lanes = distance > W(range) ? lane_numbers<W>() : W(kLanes<Shape>);
    const auto k = static_cast<int>(fold(lanes, Min()));
    if (k < span.count) {
      atomic_lower(*first, span.column + k);
    }
  });
}

} // namespace

#define EXTREMES(shape, tag, Element)                                                              \
  LOWP_KERNEL_##shape(quant_extremes_##tag)(LOWP_TILE_ARGUMENTS, u32 team, u32 steps,              \
                                            LOWP_OUT(above), LOWP_OUT(below), LOWP_IN(x),          \
                                            u32 symmetric) {                                       \
    find_extremes<shape, Element>(LOWP_TILE, team, steps, LOWP_AT(u32, above),                     \
                                  LOWP_AT(u32, below), LOWP_AT(Element::Bits, x), symmetric != 0); \
  }

#define SCALES(shape, codec_tag, Codec)                                                            \
  LOWP_KERNEL_##shape(quant_scales_##codec_tag)(u64 extent, LOWP_IN(above), LOWP_IN(below),        \
                                                LOWP_SCHEME_ARGUMENTS) {                           \
    choose_scales<shape>(Extent(extent), LOWP_AT(u32, above), LOWP_AT(u32, below),                 \
                         LOWP_SCHEME(Codec));                                                      \
  }

#define FIND(shape, T)                                                                             \
  LOWP_KERNEL_##shape(quant_find_##T)(u64 extent, LOWP_OUT(first), LOWP_IN(x), u64 mask,           \
                                      u64 lowest, u64 range) {                                     \
    find_outside<shape, T>(Extent(extent), LOWP_AT(u32, first), LOWP_AT(T, x), mask, lowest,       \
                           range);                                                                 \
  }

#define STEPS(repack_name, shape)                                                                  \
  LOWP_FOR_VALUES(EXTREMES, shape)                                                                 \
  LOWP_FOR_CODECS(SCALES, shape)                                                                   \
  FIND(shape, u8)                                                                                  \
  FIND(shape, u16)                                                                                 \
  FIND(shape, u32)                                                                                 \
  FIND(shape, u64)                                                                                 \
  LOWP_KERNEL_##shape(repack_name)(u64 extent, LOWP_OUT(out), u32 out_width, LOWP_OUT(codes),      \
                                   u32 codes_width) {                                              \
    repack<shape>(Extent(extent), {LOWP_AT(u8, out), static_cast<int>(out_width)},                 \
                  {LOWP_AT(u8, codes), static_cast<int>(codes_width)});                            \
  }

LOWP_FOR_SHAPES(STEPS, quant_repack)
