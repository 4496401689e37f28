// The CPU's Dot (see cpu.hpp) for weights that are small integers times a step, plus an offset.
//
// Each stretch of 256 activations becomes 16-bit integers under one power of two, which gives the
// largest of them 15 bits. One instruction then multiplies 16 of them with 16 codes, and adds
// neighbours into 32 bits. A piece of 32 weights takes two, for its even and its odd codes, and
// those sums are exact. Offsets enter through the sums of the activations that share one.
//
// `Weights` has
//
//   kSubSize                       16 or 32: the adjacent weights that share a step and an offset
//   kHasOffsets
//   kWholeStretches                whether a row is always a multiple of 256
//   kStretchBytes                  the size of 256 weights
//   kStreams                       see cpu.hpp; more than 1 pays only where decoding is cheap
//   address(row, column)
//   codes(address, j)              the j-th piece of the stretch that starts there
//   fill(row, first, end, steps, offsets)   for each sub-block, and finite up to the stretch's end
//   reader                         the format's ordinary reader
#pragma once

#include <lowp/linear/cpu.hpp>

namespace lowp::linear {

inline constexpr u32 kStretch = 256;
inline constexpr u32 kPiece = 32;

using Shorts = Lanes<i16, 16>;
using Eight = Lanes<float, 8>;

/// The numbers at the even and at the odd places of a piece.
struct Piece {
  Shorts even;
  Shorts odd;
};

/// Lane j is the sum of the piece's products 4j to 4j + 3.
LOWP_INLINE Lanes<i32, 8> dot_product(Piece a, Piece b) {
  const auto even = to<i32>(a.even) * to<i32>(b.even);
  const auto odd = to<i32>(a.odd) * to<i32>(b.odd);
  return (even.even + even.odd) + (odd.even + odd.odd);
}

template <class Weights> struct IntegerDot {
  static constexpr u32 kSlab = 2048, kStreams = Weights::kStreams;
  static constexpr u32 kSubSize = Weights::kSubSize;
  static constexpr u32 kSubs = kStretch / kSubSize;
  Weights weights;

  /// An activation is its integer times `unit`.
  struct Stretch {
    Piece pieces[kStretch / kPiece];
    float sums[kSubs]; ///< of the integers of each sub-block
    float unit;
  };

  template <u32 B, u32 Columns> struct Window {
    static constexpr u32 kRows = B;
    Stretch stretches[Columns / kStretch][B];

    LOWP_INLINE void fill(Values<const char> source, u32 b, u32 x_row, u32 first, u32 end) {
#pragma nounroll
      for (u32 column = first; column < end; column += kStretch) {
        convert(source, x_row, column, end, stretches[(column - first) / kStretch][b]);
      }
    }
  };

  template <u32 R, class W, u32 B = W::kRows>
  LOWP_INLINE void add(const W& window, u32 start, u32 row, u32 first, u32 end,
                       float (*sums)[B]) const {
    constexpr u32 kBytes = Weights::kStretchBytes;
    // Several rows of x take long enough for one request to serve a whole slab of a later row.
    if constexpr (B > 1) {
      prefetch(weights.address(row + 2, first), 0, kBytes * (kSlab / kStretch));
    }
    // A step is cheaper to copy into all lanes from memory than from a register. The arrays have
    // room for a store of eight to overshoot.
    alignas(32) float steps[R][kSlab / kSubSize + 8];
    alignas(32) float offsets[R][kSlab / kSubSize + 8];
#pragma nounroll
    for (u32 r = 0; r < R; ++r) {
      weights.fill(row + r, first, end, steps[r], offsets[r]);
    }

    // An index k stands for the row k / B of the weights, and the row k % B of x.
    Eight totals[R * B] = {};
#pragma nounroll
    for (u32 column = first; column < end; column += kStretch) {
      // With one row of x, a long request would stall until most of it had arrived.
      constexpr u32 kBatch = kBytes < 100 ? 4 : kBytes < 200 ? 2 : 1;
      if (B == 1 && column / kStretch % kBatch == 0) {
        unrolled<R>([&](int r) LOWP_LAMBDA {
          prefetch(weights.address(row + r, column), 4096, kBatch * kBytes);
        });
      }
      const Stretch* const x = window.stretches[(column - start) / kStretch];
      const u32 sub = (column - first) / kSubSize;
      Eight lanes[R * B] = {};
      if constexpr (Weights::kHasOffsets) {
        unrolled<kSubs / 8 * R * B>([&](u32 i) LOWP_LAMBDA {
          const u32 k = i % (R * B);
          const u32 at = i / (R * B) * 8;
          lanes[k] =
              lowp::fma(load<8>(offsets[k / B] + sub + at), load<8>(x[k % B].sums + at), lanes[k]);
        });
      }
      const auto add_piece = [&](u32 j) LOWP_LAMBDA {
        unrolled<R>([&](int r) LOWP_LAMBDA {
          const Piece codes = weights.codes(weights.address(row + r, column), j);
          const Eight step = step_of(steps[r] + sub, j);
          unrolled<B>([&](int b) LOWP_LAMBDA {
            Eight& own = lanes[r * B + b];
            own = lowp::fma(to<float>(dot_product(codes, x[b].pieces[j])), step, own);
          });
        });
      };
      if (Weights::kWholeStretches || column + kStretch <= end) {
        unrolled<kStretch / kPiece>(add_piece);
      } else {
#pragma nounroll
        for (u32 j = 0; j < (end - column) / kPiece; ++j) {
          add_piece(j);
        }
      }
      unrolled<R * B>(
          [&](int k) LOWP_LAMBDA { totals[k] = lowp::fma(lanes[k], x[k % B].unit, totals[k]); });
    }
    unrolled<R * B>([&](int k) LOWP_LAMBDA { sums[k / B][k % B] += fold(totals[k], Plus()); });
  }

  /// A sum that is not finite is made again in plain float32. That tells infinity from NaN, and
  /// gets past an overflow that came only from the size of the integers or of the offsets.
  LOWP_INLINE float checked(Values<const char> x, u32 row, u32 x_row, u32 k, float sum) const {
    if (lowp::abs(sum) < kInfinity) [[likely]] {
      return sum;
    }
    Lanes<float, 16> lanes(0);
#pragma nounroll
    for (u32 column = 0; column < k; column += 16) {
      using S = Span<16, Access::whole>;
      lanes =
          lowp::fma(weights.reader.read(S{row, column, 16}), x.load(S{x_row, column, 16}), lanes);
    }
    return fold(lanes, Plus());
  }

private:
  LOWP_INLINE static Eight step_of(const float* steps, u32 piece) {
    if constexpr (kSubSize == kPiece) {
      return steps[piece];
    } else {
      return concatenate(Lanes<float, 4>(steps[2 * piece]), Lanes<float, 4>(steps[2 * piece + 1]));
    }
  }

  /// The stretch of x from `first` on. Activations from `end` on count as zeros.
  LOWP_INLINE static void convert(Values<const char> source, u32 row, u32 first, u32 end,
                                  Stretch& stretch) {
    using F = Lanes<float, 16>;
    F x[kStretch / 16];
    Lanes<u32, 16> largest(0);
#pragma nounroll
    for (u32 v = 0; v < kStretch / 16; ++v) {
      const u32 column = first + 16 * v;
      x[v] = column < end ? source.load(Span<16, Access::whole>{row, column, 16}) : F(0);
      largest = lowp::max(largest, as<u32>(lowp::abs(x[v])));
    }
    // The largest magnitude is below 2^15 units. The smallest unit is float32's smallest number.
    const u32 top = fold(largest, Max());
    const int exponent = top >> 23 != 0 ? static_cast<int>(top >> 23) - 127
                                        : (as<i32>(static_cast<float>(top)) >> 23) - 127 - 149;
    const int shift = top == 0 ? 0 : lowp::max(exponent - 14, -149);
    const int half = shift >> 1;
    stretch.unit = top < kInfinityBits ? pow2(half) * pow2(shift - half) : kQuietNan;

    const auto integers = [&](u32 v) LOWP_LAMBDA {
      // The sum's last place is 1, so its low bits are the rounded value.
      constexpr float kAnchor = 0x1.8p23F;
      const F scaled = lowp::min(x[v] * pow2(-half) * pow2(half - shift), 32767.0F);
      return as<i32>(as<u32>(scaled + kAnchor) - as<u32>(kAnchor));
    };
#pragma nounroll
    for (u32 j = 0; j < kStretch / kPiece; ++j) {
      const auto low = integers(2 * j);
      const auto high = integers(2 * j + 1);
      stretch.pieces[j] = {to<i16>(concatenate(Lanes<i32, 8>(low.even), Lanes<i32, 8>(high.even))),
                           to<i16>(concatenate(Lanes<i32, 8>(low.odd), Lanes<i32, 8>(high.odd)))};
      if constexpr (Weights::kHasOffsets && kSubSize == kPiece) {
        stretch.sums[j] = to<float>(fold(low + high, Plus()));
      } else if constexpr (Weights::kHasOffsets) {
        stretch.sums[2 * j] = to<float>(fold(low, Plus()));
        stretch.sums[2 * j + 1] = to<float>(fold(high, Plus()));
      }
    }
  }
};

/// A piece from 32 signed or unsigned bytes.
template <bool Signed> LOWP_INLINE Piece piece_of(Lanes<u32, 8> bytes) {
  const auto pairs = __builtin_bit_cast(Lanes<u16, 16>, bytes);
  if constexpr (Signed) {
    return {as<i16>(pairs << 8) >> 8, as<i16>(pairs) >> 8};
  } else {
    return {as<i16>(pairs & 255), as<i16>(pairs >> 8)};
  }
}

/// Each of 16 bytes, all below 16, replaced by its entry in a table. This is one instruction.
LOWP_INLINE Lanes<i8, 16> translated(const i8 (&table)[16], Lanes<u8, 16> indices) {
  return __spirv_ocl_shuffle(generate<Lanes<i8, 16>>([&](int k) { return table[k]; }), indices);
}

} // namespace lowp::linear
