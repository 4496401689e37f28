// iq1, iq2 and iq3, which are only read. A code picks 8 or 4 signed bytes from a codebook, the
// grid, which the kernel is given.
#pragma once

#include <lowp/ggml/block.hpp>

namespace lowp::ggml {

using Eight = Lanes<float, 8>;

struct Gridded : HalfScales<0> {
  static constexpr bool kUsesGrid = true;

  LOWP_INLINE static Eight point(const u8* grid, u32 code) {
    return to<float>(load_words<8>(reinterpret_cast<const i8*>(grid) + 8 * code));
  }

  LOWP_INLINE static Eight two_points(const u8* grid, u32 first, u32 second) {
    const auto* words = reinterpret_cast<const u32*>(grid);
    return to<float>(__builtin_bit_cast(Lanes<i8, 8>, Lanes<u32, 2>{words[first], words[second]}));
  }

  /// Bit k of `signs` negates lane k.
  LOWP_INLINE static Eight with_signs(Eight v, u32 signs) {
    using U = Lanes<u32, 8>;
    return as<float>(as<u32>(v) ^ ((U(signs) << (31U - lane_numbers<U>())) & kSignBit));
  }

  /// Seven sign bits are stored; the eighth makes the count even.
  LOWP_INLINE static u32 with_parity(u32 bits) {
    return (bits & 127U) | static_cast<u32>(__builtin_popcount(bits & 127U)) << 7;
  }

  /// d * (2 * scale + 1) * unit. Every product is exact, so their order is free.
  LOWP_INLINE static float step(Scales<float> s, u32 scale, float unit = 1.0F) {
    return s.d * unit * to<float>(2 * scale + 1);
  }

  /// `word` has four times seven sign bits, then a 4-bit scale.
  LOWP_INLINE static Eight signed_by_word(Eight v, u32 word, Scales<float> s, u32 i, float unit) {
    return with_signs(v * step(s, word >> 28, unit), with_parity(word >> (i / 8 % 4 * 7)));
  }
};

/// d; for each 32 values, four codes and a word of signs and scale.
struct iq2_xxs : sizes::iq2_xxs, Gridded {
  LOWP_INLINE static Eight from_grid(const u8* block, Scales<float> s, u32 i, const u8* grid) {
    const u8* sub = block + 2 + i / 32 * 8;
    return signed_by_word(point(grid, sub[i / 8 % 4]), read<u32>(sub + 4), s, i, 0.125F);
  }
};

/// d, 32 times a 9-bit code under seven sign bits, 16 4-bit scales.
struct iq2_xs : sizes::iq2_xs, Gridded {
  LOWP_INLINE static Eight from_grid(const u8* block, Scales<float> s, u32 i, const u8* grid) {
    const u32 field = read<u16>(block + 2 + i / 8 * 2);
    const float d = step(s, Plane<66, 4, 1>::codes<1>(block, i / 16), 0.125F);
    return with_signs(point(grid, field & 511U) * d, with_parity(field >> 9));
  }
};

/// d, the codes' low bytes, 256 sign bits, the codes' top two bits, 16 4-bit scales.
struct iq2_s : sizes::iq2_s, Gridded {
  LOWP_INLINE static Eight from_grid(const u8* block, Scales<float> s, u32 i, const u8* grid) {
    const u32 code = block[2 + i / 8] | Plane<66, 2, 1>::codes<1>(block, i / 8) << 8;
    const float d = step(s, Plane<74, 4, 1>::codes<1>(block, i / 16), 0.125F);
    return with_signs(point(grid, code) * d, block[34 + i / 8]);
  }
};

/// d, 64 codes, eight words of signs and scale.
struct iq3_xxs : sizes::iq3_xxs, Gridded {
  LOWP_INLINE static Eight from_grid(const u8* block, Scales<float> s, u32 i, const u8* grid) {
    const Eight points = two_points(grid, block[2 + i / 4], block[3 + i / 4]);
    return signed_by_word(points, read<u32>(block + 66 + i / 32 * 4), s, i, 0.25F);
  }
};

/// d, the codes' low bytes, their ninth bits, 256 sign bits, eight 4-bit scales.
struct iq3_s : sizes::iq3_s, Gridded {
  LOWP_INLINE static Eight from_grid(const u8* block, Scales<float> s, u32 i, const u8* grid) {
    const auto code = [&](u32 k) LOWP_LAMBDA {
      return block[2 + k] | Plane<66, 1, 1>::codes<1>(block, k) << 8;
    };
    const float d = step(s, Plane<106, 4, 1>::codes<1>(block, i / 32));
    return with_signs(two_points(grid, code(i / 4), code(i / 4 + 1)) * d, block[74 + i / 8]);
  }
};

/// d, the codes' low bytes; for each 32 values, 16 bits: the top three bits of four codes, a 3-bit
/// scale, and the sign of the 1/8 that is added to the points.
struct iq1_s : sizes::iq1_s, Gridded {
  LOWP_INLINE static Eight from_grid(const u8* block, Scales<float> s, u32 i, const u8* grid) {
    const u32 field = read<u16>(block + 34 + i / 32 * 2);
    const u32 code = block[2 + i / 8] | ((field >> (i / 8 % 4 * 3)) & 7U) << 8;
    const float shift = as<float>(as<u32>(0.125F) | field >> 15 << 31);
    return (point(grid, code) + shift) * step(s, (field >> 12) & 7U);
  }
};

/// The codes' low bytes; for each code a nibble with its top three bits and the sign of its 1/8;
/// four times 16 bits with four 3-bit scales under a nibble of d.
struct iq1_m : sizes::iq1_m, Gridded {
  LOWP_INLINE static u32 header(const u8* block) {
    const auto nibble = [&](int k) LOWP_LAMBDA { return u32{block[49 + 2 * k]} >> 4 << 4 * k; };
    return nibble(0) | nibble(1) | nibble(2) | nibble(3);
  }

  LOWP_INLINE static Eight from_grid(const u8* block, Scales<float> s, u32 i, const u8* grid) {
    const u32 nibble = Plane<32, 4, 1>::codes<1>(block, i / 8);
    const u32 scale = (read<u16>(block + 48 + i / 64 * 2) >> (i / 16 % 4 * 3)) & 7U;
    const float shift = as<float>(as<u32>(0.125F) | nibble >> 3 << 31);
    return (point(grid, block[i / 8] | (nibble & 7U) << 8) + shift) * step(s, scale);
  }
};

} // namespace lowp::ggml
