// The Pieces (see ggml_pieces.hpp) of iq1, iq2 and iq3. ggml/grids.hpp describes their blocks.
#pragma once

#include <lowp/linear/ggml_pieces.hpp>

namespace lowp::linear {

/// The points of a piece: code(j) is the j-th, and each has `Size` bytes.
template <int Size, class Code> LOWP_INLINE Words points_of(const u8* grid, Code code) {
  if constexpr (Size == 4) {
    const auto* const words = reinterpret_cast<const u32*>(grid);
    return generate<Words>([&](int j) LOWP_LAMBDA { return words[code(j)]; });
  } else {
    const auto* const points = reinterpret_cast<const u64*>(grid);
    return __builtin_bit_cast(
        Words, generate<Lanes<u64, 4>>([&](int j) LOWP_LAMBDA { return points[code(j)]; }));
  }
}

/// Negates each byte, none of which is 0, whose bit is set in its word's lane of `nibbles`.
LOWP_INLINE Words with_signs(Words magnitudes, Words nibbles) {
  const Words ones = ((nibbles & 15U) * 0x00204081U) & kEachByte;
  return (magnitudes ^ ((ones << 8) - ones)) + ones;
}

/// The same, where both words of eight values have seven sign bits, and an eighth that makes their
/// count even.
LOWP_INLINE Words with_even_signs(Words magnitudes, Words sevens) {
  const Words seven = sevens & 127U;
  // Bit n of the constant is the parity of n.
  const Words eighth = (Words(0x6996U << 7) >> ((seven ^ seven >> 4) & 15U)) & 128U;
  return with_signs(magnitudes, (seven | eighth) >> (lane_numbers<Words>() % 2U * 4U));
}

/// The same, with all four sevens in one word.
LOWP_INLINE Words with_sevens(Words magnitudes, u32 sevens) {
  return with_even_signs(magnitudes, Words(sevens) >> (lane_numbers<Words>() / 2U * 7U));
}

/// p[index], for each lane.
template <class U> LOWP_INLINE U bytes_from(const u8* p, U index) {
  return generate<U>([&](int k) LOWP_LAMBDA { return p[lane(index, k)]; });
}

/// A step is d * (2 * scale + 1) / `Divisor`.
template <class Codec, int StepSize, int Divisor, int Middle = 0>
struct OddSteps : Centred<Codec, Middle, StepSize> {
  static constexpr bool kSigned = Middle == 0;

  template <class U> LOWP_INLINE static auto affine(const u8* block, ggml::Scales<float> s, U sub) {
    const U scale = Pieces<Codec>::scale(block, sub);
    return OddSteps::of_step(to<float>(as<i32>(2U * scale + 1U)) * (s.d * (1.0F / Divisor)));
  }
};

/// For scales that are the nibbles of the last `Bytes` bytes of the block.
template <class Codec, int Bytes> struct ScalesInNibbles {
  template <class U> LOWP_INLINE static U scale(const u8* block, U sub) {
    return (byte_at(block + Codec::kBytes - 16, sub / 2U + (16U - Bytes)) >> (sub % 2U * 4U)) & 15U;
  }
};

template <> struct Pieces<ggml::iq2_xxs> : OddSteps<ggml::iq2_xxs, 32, 8> {
  template <class U> LOWP_INLINE static U scale(const u8* block, U sub) {
    return bytes_from(block, 9U + 8U * sub) >> 4;
  }
  template <class Shape> LOWP_INLINE static Words bytes(const u8* block, u32 i, const u8* grid) {
    const auto fields = words_at<Shape, 2>(block + 2 + i / 4);
    const Words points = points_of<8>(grid, [&](int j) { return fields[0] >> 8 * j & 255U; });
    return finish_here<Shape>(block) ? with_sevens(points, fields[1]) : points;
  }
};

template <>
struct Pieces<ggml::iq2_xs> : OddSteps<ggml::iq2_xs, 16, 8>, ScalesInNibbles<ggml::iq2_xs, 8> {
  template <class Shape> LOWP_INLINE static Words bytes(const u8* block, u32 i, const u8* grid) {
    const auto pairs = words_at<Shape, 2>(block + 2 + i / 4);
    const auto code = [&](int j) { return pairs[j / 2] >> j % 2 * 16 & 511U; };
    const Words shifts = lane_numbers<Words>() / 2U % 2U * 16U + 9U;
    return with_even_signs(points_of<8>(grid, code), Words(pairs.s00001111) >> shifts);
  }
};

template <>
struct Pieces<ggml::iq2_s> : OddSteps<ggml::iq2_s, 16, 8>, ScalesInNibbles<ggml::iq2_s, 8> {
  template <class Shape> LOWP_INLINE static Words bytes(const u8* block, u32 i, const u8* grid) {
    const u32 low = words_at<Shape, 1>(block + 2 + i / 8);
    const u32 high = block[66 + i / 32];
    const auto code = [&](int j) { return (low >> 8 * j & 255U) | (high >> 2 * j & 3U) << 8; };
    return with_signs(points_of<8>(grid, code),
                      Words(words_at<Shape, 1>(block + 34 + i / 8)) >> 4U * lane_numbers<Words>());
  }
};

template <> struct Pieces<ggml::iq3_xxs> : OddSteps<ggml::iq3_xxs, 32, 4> {
  template <class U> LOWP_INLINE static U scale(const u8* block, U sub) {
    return bytes_from(block, 69U + 4U * sub) >> 4;
  }
  template <class Shape> LOWP_INLINE static Words bytes(const u8* block, u32 i, const u8* grid) {
    const auto codes = words_at<Shape, 2>(block + 2 + i / 4);
    const Words points =
        points_of<4>(grid, [&](int j) { return codes[j / 4] >> j % 4 * 8 & 255U; });
    return finish_here<Shape>(block) ? with_sevens(points, words_at<Shape, 1>(block + 66 + i / 8))
                                     : points;
  }
};

template <>
struct Pieces<ggml::iq3_s> : OddSteps<ggml::iq3_s, 32, 1>, ScalesInNibbles<ggml::iq3_s, 4> {
  template <class Shape> LOWP_INLINE static Words bytes(const u8* block, u32 i, const u8* grid) {
    const auto low = words_at<Shape, 2>(block + 2 + i / 4);
    const u32 high = block[66 + i / 32];
    const auto code = [&](int j) {
      return (low[j / 4] >> j % 4 * 8 & 255U) | (high >> j & 1U) << 8;
    };
    return with_signs(points_of<4>(grid, code),
                      Words(words_at<Shape, 1>(block + 74 + i / 8)) >> 4U * lane_numbers<Words>());
  }
};

/// For points of -1, 0 and 1: each byte becomes 16 + 8 * point + 1, or - 1 where `lower` is 1.
LOWP_INLINE Words shifted_eighths(Words points, Words lower) {
  return (((points & 3U * kEachByte) ^ 2U * kEachByte) << 3) + kEachByte -
         (-lower & 2U * kEachByte);
}

template <> struct Pieces<ggml::iq1_s> : OddSteps<ggml::iq1_s, 32, 8, 16> {
  template <class U> LOWP_INLINE static U scale(const u8* block, U sub) {
    return (byte_at(block + 34, 2U * sub + 1U) >> 4) & 7U;
  }
  template <class Shape> LOWP_INLINE static Words bytes(const u8* block, u32 i, const u8* grid) {
    const u32 low = words_at<Shape, 1>(block + 2 + i / 8);
    const u32 field = read<u16>(block + 34 + i / 16);
    const auto code = [&](int j) { return (low >> 8 * j & 255U) | (field >> 3 * j & 7U) << 8; };
    return shifted_eighths(points_of<8>(grid, code), Words(field >> 15));
  }
};

template <> struct Pieces<ggml::iq1_m> : OddSteps<ggml::iq1_m, 16, 8, 16> {
  template <class U> LOWP_INLINE static U scale(const u8* block, U sub) {
    const U low = 8U + sub / 4U * 2U;
    return ((byte_at(block + 40, low) | byte_at(block + 40, low + 1U) << 8) >> (sub % 4U * 3U)) &
           7U;
  }
  template <class Shape> LOWP_INLINE static Words bytes(const u8* block, u32 i, const u8* grid) {
    const u32 low = words_at<Shape, 1>(block + i / 8);
    const u32 nibbles = read<u16>(block + 32 + i / 16);
    const auto code = [&](int j) { return (low >> 8 * j & 255U) | (nibbles >> 4 * j & 7U) << 8; };
    const Words lower = (Words(nibbles) >> (lane_numbers<Words>() / 2U * 4U + 3U)) & 1U;
    return shifted_eighths(points_of<8>(grid, code), lower);
  }
};

} // namespace lowp::linear
