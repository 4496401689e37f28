// Dequantizes a ggml format to dense values, in both launch shapes.
#pragma once

#include <lowp/any_element.hpp>
#include <lowp/ggml/reader.hpp>

namespace lowp::ggml {

/// The blocks are read as one row, of fewer than 2^32 values.
template <class Shape, class Codec, class Element>
LOWP_INLINE void dequantize(u32 blocks, u8* out, const u8* data, Element element, const u8* grid) {
  // With the element type chosen at run time, each store is three times as much code.
  const Reader<Codec, std::is_same_v<Element, AnyValue> ? 4 : 16> reader{data, 0, grid};
  const auto store_values = [&](auto span, auto values) LOWP_LAMBDA {
    with_element(element, [&]<class E>(E e) LOWP_LAMBDA {
      put(reinterpret_cast<typename E::Bits*>(out), span, encode(e, values));
    });
  };
  if constexpr (is_cpu<Shape>) {
    const Share share = item_share(blocks, 16);
    const u32 first = lowp::min(share.first, blocks) * Codec::kSize;
    const u32 end = share.end * Codec::kSize;
    if (u64{blocks} * Codec::kSize * element_bytes(element) >= kStreamBytes &&
        is_aligned(out, kNumpyAlignment)) {
      reader.for_each(0, first, end, [&](auto span, auto values) LOWP_LAMBDA {
        store_values(as_streamed(span), values);
      });
    } else {
      reader.for_each(0, first, end, store_values);
    }
  } else if (item_id() / (Codec::kSize / kGpuLanes) < blocks) {
    const Span<kGpuLanes, Access::words> span{0, item_id() * kGpuLanes, kGpuLanes};
    store_values(span, reader.read(span));
  }
}

} // namespace lowp::ggml

#define LOWP_GGML_DEQUANTIZE_IN_SHAPE(name, tag, Element, shape)                                   \
  LOWP_KERNEL_##shape(ggml_dequantize_##name##_##tag)(                                             \
      lowp::u32 blocks, LOWP_OUT(out), LOWP_IN(data), lowp::u32 element, LOWP_IN(grid)) {          \
    lowp::ggml::dequantize<lowp::shape, lowp::ggml::name>(                                         \
        blocks, LOWP_AT(lowp::u8, out), LOWP_AT(lowp::u8, data), Element(element),                 \
        LOWP_AT(lowp::u8, grid));                                                                  \
  }
/// Defines the kernels that dequantize the format `name` to Element.
#define LOWP_GGML_DEQUANTIZE(...) LOWP_FOR_SHAPES(LOWP_GGML_DEQUANTIZE_IN_SHAPE, __VA_ARGS__)
