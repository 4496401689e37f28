// Dequantizes a ggml format to dense values, in both launch shapes.
#pragma once

#include <lowp/encode_span.hpp>
#include <lowp/ggml/reader.hpp>

namespace lowp::ggml {

/// The blocks hold fewer than 2^32 values.
template <class Shape, class Codec, class Element>
LOWP_INLINE void dequantize(u32 blocks, typename Element::Bits* out, const u8* data,
                            const u8* grid) {
  if constexpr (is_cpu<Shape>) {
    const Reader<Codec> reader{data, 0, grid};
    const auto store_values = [&](auto span, auto values)
                                  LOWP_LAMBDA { put(out, span, encode(Element(), values)); };
    const Share share = item_share(blocks, 16);
    const u32 first = lowp::min(share.first, blocks) * Codec::kSize;
    const u32 end = share.end * Codec::kSize;
    if (u64{blocks} * Codec::kSize * sizeof(*out) >= kStreamBytes &&
        is_aligned(out, kNumpyAlignment)) {
      reader.for_each(0, first, end, [&](auto span, auto values) LOWP_LAMBDA {
        store_values(as_streamed(span), values);
      });
    } else {
      reader.for_each(0, first, end, store_values);
    }
  } else {
    // An item takes the same place in kGpuSteps blocks, so it works out its shifts only once. The
    // reader's rows are blocks.
    constexpr u32 kSpans = Codec::kSize / kGpuLanes;
    const Reader<Codec> reader{data, Codec::kBytes, grid};
    const u32 stride = ceil_div(blocks, kGpuSteps);
    Span<kGpuLanes, Access::words> span{item_id() / kSpans, item_id() % kSpans * kGpuLanes,
                                        kGpuLanes};
    if (span.row >= stride) {
      return;
    }
#pragma nounroll
    for (; span.row < blocks; span.row += stride) {
      put(out, moved_to(span, span.row * Codec::kSize + span.column),
          encode_span(Element(), reader.read(span)));
    }
  }
}

} // namespace lowp::ggml

#define LOWP_GGML_DEQUANTIZE_IN_SHAPE(name, tag, Element, shape)                                   \
  LOWP_KERNEL_##shape(ggml_dequantize_##name##_##tag)(lowp::u32 blocks, LOWP_OUT(out),             \
                                                      LOWP_IN(data), LOWP_IN(grid)) {              \
    lowp::ggml::dequantize<lowp::shape, lowp::ggml::name, Element>(                                \
        blocks, LOWP_AT(Element::Bits, out), LOWP_AT(lowp::u8, data), LOWP_AT(lowp::u8, grid));    \
  }
/// Defines the kernels that dequantize the format `name` to Element.
#define LOWP_GGML_DEQUANTIZE(...) LOWP_FOR_SHAPES(LOWP_GGML_DEQUANTIZE_IN_SHAPE, __VA_ARGS__)
