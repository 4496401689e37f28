// The reader (see lowp/reader.hpp) of ggml's formats.
#pragma once

#include <lowp/ggml/block.hpp>
#include <lowp/reader.hpp>

namespace lowp::ggml {

/// A codec that has `from_grid(block, scales, i, grid)`, for 8 values, in place of `values`.
template <class Codec>
concept UsesGrid = Codec::kUsesGrid;

/// Rows are whole blocks, so every span is full. `read` takes a span of 8 or 16 lanes whose column
/// is a multiple of that, and `for_each` takes whole blocks.
///
/// `for_each` unrolls `Unrolled` calls of its function. Where that covers a block, each weight's
/// place in the block is a constant.
template <class Codec, int Unrolled = 16> struct Reader {
  const u8* data;
  u64 row_bytes;
  const u8* grid; ///< read only by a codec that UsesGrid

  template <class S> LOWP_INLINE Lanes<float, S::lanes> read(S span) const {
    const u8* block = block_at(span.row, span.column / Codec::kSize);
    return values<S::lanes>(block, Codec::scales(Codec::header(block)), span.column % Codec::kSize);
  }

  template <class F> LOWP_INLINE void for_each(u32 row, u32 first, u32 end, F f) const {
    // The scales of 16 blocks are widened together, one in each lane.
#pragma nounroll
    for (u32 batch = first / Codec::kSize; batch < end / Codec::kSize; batch += 16) {
      const u32 count = lowp::min(end / Codec::kSize - batch, 16U);
      const u8* blocks = block_at(row, batch);
      const auto widened = Codec::scales(headers(blocks, count));
      float d[16];
      float m[16];
      store(d, widened.d);
      store(m, widened.m);
#pragma nounroll
      for (u32 b = 0; b < count; ++b) {
        const Scales<float> scales{d[b], m[b]};
        in_steps_of<Codec::kSize / 16, Unrolled>([&](u32 vector) LOWP_LAMBDA {
          f(Span<16, Access::whole>{row, (batch + b) * Codec::kSize + 16 * vector, 16},
            values<16>(blocks + b * Codec::kBytes, scales, 16 * vector));
        });
      }
    }
  }

  LOWP_INLINE const u8* block_at(u32 row, u32 block) const {
    return data + row * row_bytes + u64{block} * Codec::kBytes;
  }

private:
  /// Those of `count` consecutive blocks, at most 16.
  LOWP_INLINE static Lanes<u32, 16> headers(const u8* blocks, u32 count) {
    return generate_first<Lanes<u32, 16>>(
        count, [&](u32 k) LOWP_LAMBDA { return Codec::header(blocks + k * Codec::kBytes); });
  }

  template <int N>
  LOWP_INLINE Lanes<float, N> values(const u8* block, Scales<float> scales, u32 i) const {
    if constexpr (!UsesGrid<Codec>) {
      return Codec::template values<N>(block, scales, i);
    } else if constexpr (N == 8) {
      return Codec::from_grid(block, scales, i, grid);
    } else {
      return concatenate(Codec::from_grid(block, scales, i, grid),
                         Codec::from_grid(block, scales, i + 8, grid));
    }
  }
};

} // namespace lowp::ggml
