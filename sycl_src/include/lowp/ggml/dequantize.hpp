// Dequantizes a ggml format to dense values, in both launch shapes.
#pragma once

#include <lowp/ggml/any_element.hpp>
#include <lowp/ggml/block.hpp>

namespace lowp::ggml {

/// A codec that has `from_grid(block, scales, i, grid)`, for 8 values, in place of `values`.
template <class Codec>
concept UsesGrid = Codec::kUsesGrid;

template <class Codec, int N>
LOWP_INLINE Lanes<float, N> values_at(const u8* block, Scales<float> scales, u32 i,
                                      const u8* grid) {
  if constexpr (!UsesGrid<Codec>) {
    return Codec::template values<N>(block, scales, i);
  } else if constexpr (N == 8) {
    return Codec::from_grid(block, scales, i, grid);
  } else {
    return concatenate(Codec::from_grid(block, scales, i, grid),
                       Codec::from_grid(block, scales, i + 8, grid));
  }
}

/// Streams in pieces of 16 bytes, which is all the alignment that NumPy gives. The CPU joins them.
template <class V> LOWP_INLINE void stream_quads(u8* p, V v) {
  if constexpr (sizeof(V) == sizeof(Quad)) {
    stream(reinterpret_cast<u32*>(p), __builtin_bit_cast(Quad, v));
  } else {
    using Half = Lanes<Lane<V>, lane_count<V> / 2>;
    stream_quads(p, Half(v.lo));
    stream_quads(p + sizeof(Half), Half(v.hi));
  }
}

/// At most 16 blocks, whose scales are widened together.
template <class Codec, bool Streamed, class Element>
LOWP_INLINE void dequantize_blocks(u32 count, u8* out, const u8* data, Element element,
                                   const u8* grid) {
  using U = Lanes<u32, 16>;
  const auto header = [&](u32 k) LOWP_LAMBDA { return Codec::header(data + k * Codec::kBytes); };
  U headers(0);
  if (count == 16) {
    unrolled<16>([&](int k) LOWP_LAMBDA { headers[k] = header(k); });
  } else {
#pragma nounroll
    for (u32 k = 0; k < count; ++k) {
      headers = lane_numbers<U>() == k ? U(header(k)) : headers;
    }
  }
  const auto widened = Codec::scales(headers);
  float d[16];
  float m[16];
  store(d, widened.d);
  store(m, widened.m);
  // Unrolled, a value's place in the block is a constant. With the element type open, the body is
  // three times as long.
  constexpr int kStep = std::is_same_v<Element, AnyElement> ? 4 : 16;
#pragma nounroll
  for (u32 b = 0; b < count; ++b) {
    const u8* block = data + b * Codec::kBytes;
    const Scales<float> scales{d[b], m[b]};
    in_steps_of<Codec::kSize / 16, kStep>([&](u32 vector) LOWP_LAMBDA {
      const u32 i = 16 * vector;
      const auto values = values_at<Codec, 16>(block, scales, i, grid);
      with_element(element, [&]<class E>(E e) LOWP_LAMBDA {
        u8* target = out + (u64{b} * Codec::kSize + i) * sizeof(typename E::Bits);
        const auto codes = to<typename E::Bits>(encode(e, values));
        if constexpr (Streamed) {
          stream_quads(target, codes);
        } else {
          write(target, codes);
        }
      });
    });
  }
}

template <class Shape, class Codec, class Element>
LOWP_INLINE void dequantize(u32 blocks, u8* out, const u8* data, Element element, const u8* grid) {
  const auto id = static_cast<u32>(this_item().get_global_id(0));
  if constexpr (is_cpu<Shape>) {
    const u64 block_out_bytes = Codec::kSize * element_bytes(element);
    const bool streamed = blocks * block_out_bytes >= kStreamBytes && is_aligned(out, sizeof(Quad));
    const auto items = static_cast<u32>(this_item().get_global_range(0));
    const u32 share = ((blocks + items - 1) / items + 15U) & ~15U;
    const u32 end = lowp::min((id + 1) * share, blocks);
#pragma nounroll
    for (u32 first = id * share; first < end; first += 16) {
      const u32 count = lowp::min(end - first, 16U);
      u8* target = out + first * block_out_bytes;
      const u8* source = data + u64{first} * Codec::kBytes;
      if (streamed) {
        dequantize_blocks<Codec, true>(count, target, source, element, grid);
      } else {
        dequantize_blocks<Codec, false>(count, target, source, element, grid);
      }
    }
  } else {
    constexpr u32 kItems = Codec::kSize / 8;
    if (id / kItems < blocks) {
      const u8* block = data + u64{id / kItems} * Codec::kBytes;
      const auto scales = Codec::scales(Codec::header(block));
      const auto values = values_at<Codec, 8>(block, scales, id % kItems * 8, grid);
      with_element(element, [&]<class E>(E e) LOWP_LAMBDA {
        using Bits = typename E::Bits;
        store_words(reinterpret_cast<Bits*>(out) + u64{id} * 8, to<Bits>(encode(e, values)));
      });
    }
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
