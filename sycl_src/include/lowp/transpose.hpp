// CPU: transposing words in registers, so that each of 16 rows gets a lane.
#pragma once

#include <lowp/memory.hpp>

namespace lowp {

/// Sixteen bytes.
using Quad = Lanes<u32, 4>;

/// quad(0) to quad(3), side by side.
template <class F> LOWP_INLINE Lanes<u32, 16> joined(F quad) {
  return concatenate(concatenate(quad(0), quad(1)), concatenate(quad(2), quad(3)));
}

/// Transposes each of the four 4 x 4 matrices. These shuffles stay within 128 bits, so each is one
/// instruction with AVX-512 and two with AVX2.
LOWP_INLINE void transpose_quads(Lanes<u32, 16> (&v)[4]) {
#define LOWP_PICK(a, b, i, j, k, l)                                                                \
  __builtin_shufflevector(a, b, i, j, k, l, i + 4, j + 4, k + 4, l + 4, i + 8, j + 8, k + 8,       \
                          l + 8, i + 12, j + 12, k + 12, l + 12)
  const auto low01 = LOWP_PICK(v[0], v[1], 0, 16, 1, 17);
  const auto high01 = LOWP_PICK(v[0], v[1], 2, 18, 3, 19);
  const auto low23 = LOWP_PICK(v[2], v[3], 0, 16, 1, 17);
  const auto high23 = LOWP_PICK(v[2], v[3], 2, 18, 3, 19);
  v[0] = LOWP_PICK(low01, low23, 0, 1, 16, 17);
  v[1] = LOWP_PICK(low01, low23, 2, 3, 18, 19);
  v[2] = LOWP_PICK(high01, high23, 0, 1, 16, 17);
  v[3] = LOWP_PICK(high01, high23, 2, 3, 18, 19);
#undef LOWP_PICK
}

/// Lane k is the sum of the lanes of v[k].
LOWP_INLINE Lanes<float, 4> sum_of_each(const Lanes<float, 16> (&v)[4]) {
  Lanes<u32, 16> bits[] = {as<u32>(v[0]), as<u32>(v[1]), as<u32>(v[2]), as<u32>(v[3])};
  transpose_quads(bits);
  const auto sums =
      (as<float>(bits[0]) + as<float>(bits[1])) + (as<float>(bits[2]) + as<float>(bits[3]));
  const Lanes<float, 8> halves = sums.lo + sums.hi;
  return halves.lo + halves.hi;
}

/// Lane r of words[k] becomes the k-th of the four words at address(r).
template <class Address>
LOWP_INLINE void load_transposed(Address address, Lanes<u32, 16> (&words)[4]) {
  unrolled<4>([&](int k) LOWP_LAMBDA {
    words[k] = joined([&](int j) LOWP_LAMBDA {
      return read<Quad>(reinterpret_cast<const u8*>(address(k + 4 * j)));
    });
  });
  transpose_quads(words);
}

/// Lane r of out[c] becomes rows[r * stride + c], for `columns` rounded up to a multiple of 4.
LOWP_INLINE void transpose_panel(Lanes<float, 16>* out, const float* rows, u64 stride,
                                 u32 columns) {
#pragma nounroll
  for (u64 column = 0; column < columns; column += 4) {
    Lanes<u32, 16> words[4];
    load_transposed([&](u64 r) LOWP_LAMBDA { return rows + r * stride + column; }, words);
    unrolled<4>([&](u32 k) LOWP_LAMBDA { out[column + k] = as<float>(words[k]); });
  }
}

} // namespace lowp
