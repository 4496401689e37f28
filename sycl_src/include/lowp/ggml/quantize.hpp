// Quantizes dense values to a ggml format, in both launch shapes, and reports the first bad block.
// lowp_sycl/quant/ggml/ is the other half of this contract.
#pragma once

#include <lowp/ggml/importance.hpp>

namespace lowp::ggml {

/// A magnitude that no format with float16 scales can hold: they reach 65504 * 4096. Testing the
/// scale for overflow is not enough, since from about 1e12 on ggml's searches overflow float32
/// and can end in a finite scale.
inline constexpr float kBeyondHalfScales = 0x1p32F;

/// Lowers `*first_bad` to the number, within the launch, of each block that holds NaN or infinity
/// or whose scale overflows. Unless `wanted`, it is not touched.
struct Report {
  u32* first_bad;
  bool wanted;

  template <class Mask, class U> LOWP_INLINE void note(Mask is_bad, U blocks) const {
    if (any(is_bad) && wanted) [[unlikely]] {
      atomic_lower(*first_bad, fold(is_bad ? blocks : U(~0U), Min()));
    }
  }
};

/// `number` counts sub-blocks from the start of the launch.
template <class Codec, class Team, class Element, class U>
LOWP_INLINE void quantize_lanes(const Team& team, const u8* source, Element element, U number,
                                Report report, const auto& guide) {
  using F = typename Team::F;
  using I = Like<i32, U>;
  constexpr int kSize = Codec::kSubSize;
  // A CPU asks for later input in two halves, since one long request would stall it.
  const auto look_ahead = [&](u32 half) LOWP_LAMBDA {
    const u32 bytes = lane_count<F> / 2 * kSize * element_bytes(element);
    if constexpr (lane_count<F> > 1) {
      prefetch(source, 4096 + half * bytes, bytes);
    }
  };
  look_ahead(0);
  SubBlock<F, kSize> sub;
  read_values<Team>(source, element, sub.x, [](int lane) { return lane * kSize; });

  constexpr auto kInfinite = static_cast<i32>(kInfinityBits);
  const Peaks<I> peaks = peaks_of(sub.x);
  const I largest = lowp::max(peaks.above, peaks.below);
  const I block_largest = team.fold(largest, I(0), Max());
  const auto spoiled = block_largest >= kInfinite;
  sub.largest = spoiled ? F(0) : as<float>(largest);
  sub.block_largest = spoiled ? F(0) : as<float>(block_largest);

  Encoded<U, kSize> encoded;
  if constexpr (requires { Codec::encode(team, sub, guide); }) {
    encoded = Codec::encode(team, sub, guide);
  } else {
    encoded = Codec::encode(team, sub);
  }
  auto is_bad = spoiled;
  if constexpr (Codec::kHalfScales) {
    is_bad = spoiled || (encoded.header & 0x7C00U) == 0x7C00U ||
             (encoded.header & 0x7C000000U) == 0x7C000000U ||
             sub.block_largest >= kBeyondHalfScales;
  } else if constexpr (requires { Codec::kLargestHeld; }) {
    is_bad = spoiled || sub.block_largest > Codec::kLargestHeld;
  }
  report.note(is_bad, number / Codec::kSubs);
  look_ahead(1);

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

template <class Shape, class Codec, bool Weighted = false, class Element>
LOWP_INLINE void quantize(u32 blocks, u8* data, const u8* x, Element element, Report report,
                          SearchArguments search = {}) {
  using Team = ggml::Team<Shape, Codec>;
  const u32 block_in_bytes = Codec::kSize * element_bytes(element);
  if constexpr (is_cpu<Shape>) {
    const auto [start, end] = item_share(blocks, Team::kBlocks);
    // The last blocks may not fill the lanes. They are copied through these buffers, so that the
    // same loop body serves them.
    alignas(64) u8 padded_x[16 * Codec::kSubSize * sizeof(float)];
    alignas(64) u8 padded_data[Team::kBlocks * Codec::kBytes];
#pragma nounroll
    for (u32 first = start; first < end; first += Team::kBlocks) {
      const u32 count = end - first;
      const bool partial = Team::kBlocks > 1 && count < Team::kBlocks;
      const u8* source = x + u64{first} * block_in_bytes;
      u8* const target = data + u64{first} * Codec::kBytes;
      Team team{target};
      if (partial) [[unlikely]] {
#pragma nounroll
        for (u32 at = 0; at < sizeof(padded_x); at += sizeof(Quad)) {
          write(padded_x + at, at < count * block_in_bytes ? read<Quad>(source + at) : Quad(0));
        }
        // Assigned in this branch: with ?: the compiler would choose again at each load and store.
        source = padded_x;
        team.blocks = padded_data;
      }
      const auto number = lane_numbers<typename Team::U>() + first * Codec::kSubs;
      quantize_lanes<Codec>(team, source, element, number, report,
                            Guide<Team, Weighted>{search, first, blocks - 1});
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
      local = local_memory<typename Team::Local>();
    }
    const u32 id = item_id();
    // Items past the end repeat the last block, so they report nothing new.
    const u32 block = lowp::min(id / Codec::kSubs, blocks - 1);
    const u32 number = block * Codec::kSubs + id % Codec::kSubs;
    const Team team{data + u64{block} * Codec::kBytes, local, number == id};
    quantize_lanes<Codec>(team, x + u64{number} * (block_in_bytes / Codec::kSubs), element, number,
                          report, Guide<Team, Weighted>{search, block, blocks - 1});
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

#define LOWP_GGML_SEARCH_IN_SHAPE(name, tag, weighted, shape)                                      \
  LOWP_KERNEL_##shape(ggml_search_##name##_##tag)(                                                 \
      lowp::u32 blocks, LOWP_OUT(data), LOWP_IN(x), lowp::u32 element, LOWP_OUT(report),           \
      lowp::u32 check, LOWP_IN(neighbours), LOWP_IN(importance), LOWP_IN(squares),                 \
      lowp::u32 row_blocks, lowp::u32 blocks_before, lowp::u32 expert_rows,                        \
      lowp::u32 rows_before) {                                                                     \
    lowp::ggml::quantize<lowp::shape, lowp::ggml::name, weighted>(                                 \
        blocks, LOWP_AT(lowp::u8, data), LOWP_AT(lowp::u8, x), lowp::AnyValue(element),            \
        {LOWP_AT(lowp::u32, report), check != 0},                                                  \
        {LOWP_AT(lowp::u32, neighbours), LOWP_AT(float, importance), LOWP_AT(float, squares),      \
         row_blocks, blocks_before, expert_rows, rows_before});                                    \
  }
/// Defines the kernels that search for the format `name`, with importance if `weighted`. The search
/// takes nearly all the time, so they serve every element type. Their last arguments are those of
/// SearchArguments.
#define LOWP_GGML_SEARCH(...) LOWP_FOR_SHAPES(LOWP_GGML_SEARCH_IN_SHAPE, __VA_ARGS__)
