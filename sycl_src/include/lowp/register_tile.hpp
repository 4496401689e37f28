// CPU: the micro-kernel of a matrix product, which the products and attention share.
//
// A register tile is the sums of a few rows of a left matrix with a few vectors of columns of a
// right one. Each step along the depth loads those vectors once, broadcasts one element of each
// row, and does a multiply-add for every pair. Each sum is made in order of depth, so its bits do
// not depend on the shape of its tile.
#pragma once

#include <lowp/kernel.hpp>

namespace lowp {

/// The rows of a full tile. With four vectors its sums fill 24 of AVX-512's 32 registers, and with
/// one vector, which takes two registers there, 12 of AVX2's 16.
inline constexpr u32 kTileRows = 6, kWideTileVectors = 4;

template <u32 N> using Count = std::integral_constant<u32, N>;

/// Calls f(Count<R>(), first) for groups that cover `rows`. `is_wide` tells that the processor has
/// registers of 512 bits.
template <class F> LOWP_INLINE void for_each_tile_rows(bool is_wide, u32 rows, F f) {
  u32 first = 0;
#pragma nounroll
  for (; first + kTileRows <= rows; first += kTileRows) {
    f(Count<kTileRows>(), first);
  }
#pragma nounroll
  for (; is_wide && first + 2 <= rows; first += 2) {
    f(Count<2>(), first);
  }
#pragma nounroll
  for (; first < rows; ++first) {
    f(Count<1>(), first);
  }
}

/// Calls f(Count<C>(), first) for groups that cover `vectors`, in tiles of R rows.
template <u32 R, class F> LOWP_INLINE void for_each_tile_vectors(bool is_wide, u32 vectors, F f) {
  u32 first = 0;
#pragma nounroll
  for (; (is_wide || R == 1) && first + kWideTileVectors <= vectors; first += kWideTileVectors) {
    f(Count<kWideTileVectors>(), first);
  }
#pragma nounroll
  for (; first < vectors; ++first) {
    f(Count<1>(), first);
  }
}

/// Each word is a pair of 16-bit integers.
using Pairs = Lanes<u32, kCpuLanes>;

/// The dot product of each pair of `a` with that of `b`. This is one instruction with AVX-512, and
/// the addition of its result to a sum joins it. The driver finds that only if both operands are
/// loaded or computed in the same basic block, and if the halves are widened in this order.
LOWP_INLINE Lanes<i32, kCpuLanes> pair_products(Pairs a, Pairs b) {
  const auto widened = [](HalfOf<Pairs> half) LOWP_LAMBDA {
    return to<i32>(__builtin_bit_cast(Lanes<i16, 16>, half));
  };
  const auto a_low = widened(a.lo);
  const auto a_high = widened(a.hi);
  const auto b_low = widened(b.lo);
  const auto b_high = widened(b.hi);
  const auto low = a_low * b_low;
  const auto high = a_high * b_high;
  return concatenate(Lanes<i32, 8>(low.even + low.odd), Lanes<i32, 8>(high.even + high.odd));
}

/// Calls take(r, c, sum) with the sum over k < depth of left(r, k) * right(k, c). `right` gives a
/// vector of floats or Pairs, and `left` one lane of that. Sums of Pairs are exact if they fit 32
/// bits.
template <u32 R, u32 C, class Left, class Right, class Take>
LOWP_INLINE void register_tile(u32 depth, Left left, Right right, Take take) {
  using V = decltype(right(0, 0));
  constexpr bool kInPairs = std::is_same_v<V, Pairs>;
  Like<std::conditional_t<kInPairs, i32, float>, V> sums[R][C] = {};
#pragma nounroll
  for (u64 k = 0; k < depth; ++k) {
    V columns[C];
    unrolled<C>([&](u64 c) LOWP_LAMBDA { columns[c] = right(k, c); });
    unrolled<R>([&](u64 r) LOWP_LAMBDA {
      const V a(left(r, k));
      unrolled<C>([&](u32 c) LOWP_LAMBDA {
        if constexpr (kInPairs) {
          sums[r][c] += pair_products(columns[c], a);
        } else {
          sums[r][c] = lowp::fma(columns[c], a, sums[r][c]);
        }
      });
    });
  }
  unrolled<R * C>([&](u32 i) LOWP_LAMBDA { take(i / C, i % C, sums[i / C][i % C]); });
}

} // namespace lowp
