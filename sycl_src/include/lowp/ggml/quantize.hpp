// Quantizes dense values to a ggml format, in both launch shapes, and reports the first bad block.
// lowp_sycl/quant/ggml/ is the other half of this contract.
#pragma once

#include <lowp/ggml/any_element.hpp>
#include <lowp/ggml/team.hpp>

namespace lowp::ggml {

enum class Fault : u8 { overflow, infinity, nan };

/// No format with half scales holds this: they reach 65504 * 4096. From about 1e12 on, ggml's
/// searches overflow float32 and can end in a finite scale, so the scale alone does not tell.
inline constexpr float kBeyondHalfScales = 0x1p32F;

/// Keeps the least of (2 * the block's first index + place in the block) * 4 + Fault, which fits
/// for 2^28 values. An overflow's place is the block's size, so a NaN that caused it comes first.
struct Report {
  u32* least;
  bool wanted;

  template <class U> LOWP_INLINE void note(U keys) const {
    const u32 key = fold(keys, [](auto a, auto b) { return lowp::min(a, b); });
    if (wanted) {
      sycl::atomic_ref<u32, sycl::memory_order::relaxed, sycl::memory_scope::device,
                       sycl::access::address_space::global_space>(*least)
          .fetch_min(key);
    }
  }
};

/// Calls f(i, the i-th value of each lane's sub-block). A loop's body takes `Step` times 16 bytes.
template <class Team, int Size, int Step, class Element, class F>
LOWP_INLINE void for_each_value(const u8* source, Element element, F f) {
  with_element(element, [&]<class E>(E e) LOWP_LAMBDA {
    constexpr int kWidth = sizeof(typename E::Bits);
    in_steps_of<Size * kWidth / 16, Step>([&](int q) LOWP_LAMBDA {
      typename Team::U words[4];
      Team::get_quad(source + 16 * q, Size * kWidth, words);
      unrolled<4>([&](int k) LOWP_LAMBDA {
        if constexpr (kWidth == 4) {
          f(4 * q + k, e.decode(words[k]));
        } else {
          f(8 * q + 2 * k, e.decode(words[k] & 0xFFFFU));
          f(8 * q + 2 * k + 1, e.decode(words[k] >> 16));
        }
      });
    });
  });
}

/// `number` counts sub-blocks from the start of the launch.
template <class Codec, class Team, class Element, class U>
LOWP_INLINE void quantize_lanes(const Team& team, const u8* source, Element element, U number,
                                Report report) {
  using F = typename Team::F;
  using I = Like<i32, U>;
  constexpr int kSize = Codec::kSubSize;
  SubBlock<F, kSize> sub;
  for_each_value<Team, kSize, kSize>(source, element,
                                     [&](int i, F x) LOWP_LAMBDA { sub.x[i] = x; });

  // As integers, magnitudes keep their order, and infinity and NaN come last.
  constexpr auto kInfinite = static_cast<i32>(kInfinityBits);
  I largest(0);
  unrolled<kSize>([&](int i)
                      LOWP_LAMBDA { largest = lowp::max(largest, as<i32>(lowp::abs(sub.x[i]))); });
  const I block_largest = team.fold(largest, I(0), [](I a, I b) { return lowp::max(a, b); });
  const auto spoiled = block_largest >= kInfinite;
  sub.largest = spoiled ? F(0) : as<float>(largest);
  sub.block_largest = spoiled ? F(0) : as<float>(block_largest);

  const U block_key = number / Codec::kSubs * (8 * Codec::kSize);
  if (any(spoiled)) [[unlikely]] {
    // Reading the values again keeps them from crowding a GPU's registers on the usual path.
    U key(~0U);
    for_each_value<Team, kSize, 1>(source, element, [&](u32 i, F x) LOWP_LAMBDA {
      const I magnitude = as<i32>(lowp::abs(x));
      const U fault = magnitude > kInfinite ? U(u32(Fault::nan)) : U(u32(Fault::infinity));
      key = magnitude < kInfinite ? key : lowp::min(key, fault + 4 * i);
    });
    report.note(key == ~0U ? key : key + block_key + number % Codec::kSubs * (4 * kSize));
  }

  Encoded<U, kSize> encoded = Codec::encode(team, sub);
  if constexpr (Codec::kHalfScales) {
    const auto overflows = (encoded.header & 0x7C00U) == 0x7C00U ||
                           (encoded.header & 0x7C000000U) == 0x7C000000U ||
                           sub.block_largest >= kBeyondHalfScales;
    if (any(overflows)) [[unlikely]] {
      report.note(overflows ? block_key + (4 * Codec::kSize + u32(Fault::overflow)) : U(~0U));
    }
  }
  // Nothing that was computed from NaN or infinity is kept.
  encoded.header = spoiled ? U(Codec::kSpoiledHeader) : encoded.header;
  if constexpr (Codec::kSubs > 1) {
    encoded.sub_scale = spoiled ? U(0) : encoded.sub_scale;
  }
  unrolled<kSize / 4>([&](int k) LOWP_LAMBDA {
    encoded.words[k] = spoiled ? U(Codec::kSpoiledCode * kEachByte) : encoded.words[k];
  });
  team.store(encoded);
}

template <class Shape, class Codec, class Element>
LOWP_INLINE void quantize(u32 blocks, u8* data, const u8* x, Element element, Report report) {
  using Team = ggml::Team<Shape, Codec>;
  const u32 block_in_bytes = Codec::kSize * element_bytes(element);
  const auto id = static_cast<u32>(this_item().get_global_id(0));
  if constexpr (is_cpu<Shape>) {
    const auto items = static_cast<u32>(this_item().get_global_range(0));
    const u32 share = ((blocks + items - 1) / items + Team::kBlocks - 1) & -u32{Team::kBlocks};
    const u32 end = lowp::min((id + 1) * share, blocks);
    // The last blocks may not fill the lanes. They go through these, so one loop body serves.
    alignas(64) u8 padded_x[16 * Codec::kSubSize * sizeof(float)];
    alignas(64) u8 padded_data[Team::kBlocks * Codec::kBytes];
#pragma nounroll
    for (u32 first = id * share; first < end; first += Team::kBlocks) {
      const u32 count = end - first;
      const bool partial = Team::kBlocks > 1 && count < Team::kBlocks;
      const u8* source = x + u64{first} * block_in_bytes;
      u8* const target = data + u64{first} * Codec::kBytes;
      Team team{target};
      prefetch(source, 4096, Team::kBlocks * block_in_bytes);
      if (partial) [[unlikely]] {
#pragma nounroll
        for (u32 at = 0; at < sizeof(padded_x); at += sizeof(Quad)) {
          write(padded_x + at, at < count * block_in_bytes ? read<Quad>(source + at) : Quad(0));
        }
        // Chosen with ?: instead, these would be chosen again for every load and store.
        source = padded_x;
        team.blocks = padded_data;
      }
      const auto number = lane_numbers<typename Team::U>() + first * Codec::kSubs;
      quantize_lanes<Codec>(team, source, element, number, report);
      if (partial) [[unlikely]] {
#pragma nounroll
        for (u32 at = 0; at < count * Codec::kBytes; ++at) {
          target[at] = padded_data[at];
        }
      }
    }
  } else {
    typename Team::Local* local = nullptr;
    if constexpr (Codec::kSubs > 1) {
      local = sycl::ext::oneapi::group_local_memory_for_overwrite<typename Team::Local>(
                  this_item().get_group())
                  .get();
    }
    // Items past the end repeat the last block, so they report nothing new.
    const u32 block = lowp::min(id / Codec::kSubs, blocks - 1);
    const u32 number = block * Codec::kSubs + id % Codec::kSubs;
    const Team team{data + u64{block} * Codec::kBytes, local, number == id};
    quantize_lanes<Codec>(team, x + u64{number} * (block_in_bytes / Codec::kSubs), element, number,
                          report);
  }
}

} // namespace lowp::ggml

#define LOWP_GGML_QUANTIZE_IN_SHAPE(name, tag, Element, shape)                                     \
  LOWP_KERNEL_##shape(ggml_quantize_##name##_##tag)(lowp::u32 blocks, LOWP_OUT(data), LOWP_IN(x),  \
                                                    lowp::u32 element, LOWP_OUT(report),           \
                                                    lowp::u32 check) {                             \
    lowp::ggml::quantize<lowp::shape, lowp::ggml::name>(blocks, LOWP_AT(lowp::u8, data),           \
                                                        LOWP_AT(lowp::u8, x), Element(element),    \
                                                        {LOWP_AT(lowp::u32, report), check != 0}); \
  }
/// Defines the kernels that quantize Element to the format `name`.
#define LOWP_GGML_QUANTIZE(...) LOWP_FOR_SHAPES(LOWP_GGML_QUANTIZE_IN_SHAPE, __VA_ARGS__)
