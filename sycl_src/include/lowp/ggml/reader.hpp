// The reader (see lowp/reader.hpp) of ggml's formats. `dequantize`, `get_rows` and the products all
// get their weights from here.
#pragma once

#include <lowp/ggml/block.hpp>
#include <lowp/reader.hpp>

namespace lowp::ggml {

/// Rows are whole blocks, so every span is full. `read` takes a span of 8 or 16 lanes whose column
/// is a multiple of that, and `for_each` and `fill` take whole blocks.
///
/// `for_each` unrolls `Unrolled` pieces. Where that covers a block, each weight's place in the
/// block is a constant.
template <class Codec, int Unrolled = 8> struct Reader {
  const u8* data;
  u64 row_bytes;
  const u8* grid; ///< read only by iq1, iq2 and iq3

  LOWP_INLINE const u8* block_at(u32 row, u32 column) const {
    return data + row * row_bytes + u64{column / Codec::kSize} * Codec::kBytes;
  }

  /// The step and the minimum of a block's i-th weight.
  LOWP_INLINE static Affine<float> affine(auto words, const u8* block, u32 i) {
    const u32 sub = i / Codec::kStepSize;
    return Codec::affine(words, block, Codec::scales(Codec::header(block, sub)), sub);
  }

  /// CPU: the integers of N words of codes, from the i-th on.
  template <int N, class Words = PlainWords>
  LOWP_INLINE Lanes<u32, N> integers(const u8* block, u32 i) const {
    const Lanes<u32, N> codes = Codec::template codes<N>(Words(), block, i, grid);
    if constexpr (HasLevels<Codec>) {
      return levels_of_words(Codec::kLevels, codes);
    }
    return codes;
  }

  /// GPU: the weight of the k-th of some words of codes.
  template <class U> LOWP_INLINE static float weight(U codes, u32 k, Affine<float> by) {
    if constexpr (HasLevels<Codec>) {
      return weights_of<Codec>(to<float>(level_of(Codec::kLevels, codes[k / 4] >> k % 4 * 8)), by);
    } else {
      return weights_of<Codec>(
          to<float>(bytes_of<typename Codec::Integer>(u32{codes[k / 4]})[k % 4]), by);
    }
  }

  template <class S> LOWP_INLINE Lanes<float, S::lanes> read(S span) const {
    const u8* const block = block_at(span.row, span.column);
    const u32 i = span.column % Codec::kSize / S::lanes * S::lanes;
    if constexpr (S::lanes == kCpuLanes) {
      return weights(integers<4>(block, i), affine(PlainWords(), block, i));
    } else {
      const ShiftedWords words(block);
      const Affine<float> by = affine(words, block, i);
      const auto codes = Codec::template codes<S::lanes / 4>(words, block, i, grid);
      return generate<Lanes<float, S::lanes>>([&](int k)
                                                  LOWP_LAMBDA { return weight(codes, k, by); });
    }
  }

  /// CPU: stores the step and any minimum of each sub-block from column `first` up to `end`, up to
  /// 16 at a time. Those past the end are finite.
  LOWP_INLINE void fill(u32 row, u32 first, u32 end, float* steps, float* mins) const {
    constexpr u32 kInBlock = Codec::kSize / Codec::kStepSize;
    const u8* const blocks = block_at(row, first);
    const u32 subs = (end - first) / Codec::kStepSize;
    const auto keep = [&](u64 sub, auto affine) LOWP_LAMBDA {
      store(steps + sub, affine.step);
      if constexpr (Codec::kHasMins) {
        store(mins + sub, affine.min);
      }
    };
    if constexpr (kInBlock >= 8) {
      // The scales of up to eight blocks are widened together, one in each lane.
      const auto scales = Codec::scales(generate_first<Lanes<u32, 8>>(
          subs / kInBlock, [&](u32 b) { return Codec::header(blocks + b * Codec::kBytes, 0); }));
      float d[8];
      float m[8];
      store(d, scales.d);
      store(m, scales.m);
      const auto of_block = [&](u64 b) LOWP_LAMBDA {
        keep(b * kInBlock, Codec::affine(PlainWords(), blocks + b * Codec::kBytes,
                                         Scales{d[b], m[b]}, lane_numbers<Lanes<u32, kInBlock>>()));
      };
      if (subs / kInBlock == 8) {
        unrolled<8>(of_block);
      } else {
#pragma nounroll
        for (u64 b = 0; b < subs / kInBlock; ++b) {
          of_block(b);
        }
      }
    } else {
      // Fewer than 16 headers load slowly, so the last 16 overlap those before them.
#pragma nounroll
      for (u32 next = 0; next < subs; next += kCpuLanes) {
        const u64 sub = lowp::min(next, lowp::max(subs, kCpuLanes) - kCpuLanes);
        const u8* const block = blocks + sub / kInBlock * Codec::kBytes;
        keep(sub, Codec::affine(PlainWords(), block, Codec::scales(headers(block, subs)),
                                Lanes<u32, kCpuLanes>(0)));
      }
    }
  }

  template <class F> LOWP_INLINE void for_each(u32 row, u32 first, u32 end, F f) const {
#pragma nounroll
    for (u32 start = first; start < end; start += kFillColumns) {
      const u32 stop = start + lowp::min(end - start, kFillColumns);
      float steps[kFillColumns / Codec::kStepSize];
      float mins[kFillColumns / Codec::kStepSize];
      fill(row, start, stop, steps, mins);
      const u8* block = block_at(row, start);
#pragma nounroll
      for (u32 column = start; column < stop; column += Codec::kSize, block += Codec::kBytes) {
        in_steps_of<Codec::kSize / kPiece, Unrolled>([&](u32 piece) LOWP_LAMBDA {
          const PieceWords words = integers<8>(block, piece * kPiece);
          unrolled<2>([&](u32 half) LOWP_LAMBDA {
            const u32 i = piece * kPiece + half * 16;
            const u32 sub = (column - start) / Codec::kStepSize + i / Codec::kStepSize;
            f(Span<16, Access::whole>{row, column + i, 16},
              weights(half == 0 ? words.lo : words.hi,
                      {steps[sub], Codec::kHasMins ? mins[sub] : 0}));
          });
        });
      }
    }
  }

private:
  /// CPU: the headers of the first 16 of `count` sub-blocks, or of all if they are fewer.
  LOWP_INLINE static Lanes<u32, kCpuLanes> headers(const u8* blocks, u32 count) {
    using U = Lanes<u32, kCpuLanes>;
    constexpr u32 kInBlock = Codec::kSize / Codec::kStepSize, kBytes = Codec::kBytes;
    // A vector of bytes then has the headers of four blocks, and lies within them.
    if constexpr (kInBlock == 1 && kBytes >= 16 && kBytes <= 20 &&
                  requires { requires Codec::kHalfScales && Codec::kHeaderAt == 0; }) {
      if (count >= kCpuLanes) [[likely]] {
        const auto eight = [&](const u8* first) LOWP_LAMBDA {
          constexpr u32 b = kBytes / 4, c = 2 * kBytes / 4, d = 3 * kBytes / 4;
          return __builtin_shufflevector(lowp::read<U>(first), lowp::read<U>(first + 4 * kBytes), 0,
                                         b, c, d, 16, 16 + b, 16 + c, 16 + d);
        };
        const U words = concatenate(eight(blocks), eight(blocks + 8 * kBytes));
        return words >> lane_numbers<U>() * kBytes % 4 * 8 & (Codec::kHasMins ? ~0U : 0xFFFFU);
      }
    }
    // A narrow lane is loaded in one instruction.
    using Headers = Lanes<std::conditional_t<Codec::kHasMins, u32, u16>, kCpuLanes>;
    return to<u32>(generate_first<Headers>(count, [&](u32 k) LOWP_LAMBDA {
      return Codec::header(blocks + k / kInBlock * kBytes, k % kInBlock);
    }));
  }

  LOWP_INLINE static Lanes<float, 16> weights(Quad integers, Affine<float> by) {
    return weights_of<Codec>(to<float>(bytes_of<typename Codec::Integer>(integers)), by);
  }
};

} // namespace lowp::ggml
