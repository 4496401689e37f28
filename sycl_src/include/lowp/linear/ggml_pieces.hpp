// ggml's formats as pieces of 32 small integers, which products read much faster than floats.
//
// Pieces<Codec> is defined for every format. It has
//
//   kStepSize                        16 or 32: the adjacent weights that share a step and an offset
//   kSigned, kHasOffsets
//   bytes<Shape>(block, i, grid)     the 32 codes from the i-th on, one in each byte
//   affine(block, scales, sub)       the step and offset of each sub-block in the lanes of `sub`
//   kLevels                          if a code is an index into this table
//
// A weight is its integer times the step, plus the offset. Blocks of 256 give `affine` the block's
// scales. Smaller ones give it `Codec::scales` of each lane's `header(block, sub)`.
#pragma once

#include <lowp/ggml/codecs.hpp>

namespace lowp::linear {

using Words = Lanes<u32, 8>;
using ggml::kEachByte;

template <class F> struct Affine {
  F step;
  F offset;
};

/// N words from any address. A GPU reads an unaligned address byte by byte, so there it reads the
/// aligned words that hold these bytes, and no others, and shifts them into place.
template <class Shape, int N> LOWP_INLINE Lanes<u32, N> words_at(const u8* p) {
  if constexpr (is_cpu<Shape>) {
    return read<Lanes<u32, N>>(p);
  } else {
    const u32 skew = static_cast<u32>(reinterpret_cast<std::uintptr_t>(p)) & 3U;
    const auto* const aligned = reinterpret_cast<const u32*>(p - skew);
    const Lanes<u32, N> words = load<N>(aligned);
    if (skew == 0) {
      return words;
    }
    const u32 last = aligned[N];
    return generate<Lanes<u32, N>>([&](int k) LOWP_LAMBDA {
      const u32 next = k + 1 < N ? lane(words, (k + 1) % N) : last;
      return lane(words, k) >> 8 * skew | next << (32 - 8 * skew);
    });
  }
}

/// Always true, since nothing is at address 1. But behind a branch, a GPU's compiler finishes a
/// piece's bytes. Otherwise it keeps their parts in registers until each word is used, and spills.
template <class Shape> LOWP_INLINE bool finish_here(const u8* block) {
  return is_cpu<Shape> || reinterpret_cast<std::uintptr_t>(block) != 1;
}

/// Byte `index` of the 16 at `p`. Lanes of indices must be constants.
template <class U> LOWP_INLINE U byte_at(const u8* p, U index) {
  if constexpr (lane_count<U> == 1) {
    return p[index];
  } else {
    const auto bytes = read<Lanes<u8, 16>>(p);
    Like<u8, U> picked;
    unrolled<lane_count<U>>([&](int k) LOWP_LAMBDA { picked[k] = bytes[index[k]]; });
    return to<u32>(picked);
  }
}

/// A plane's bits of the 32 codes from the i-th on, at bit `Lowest` of a byte each.
template <class Shape, int Lowest = 0, int At, int Bits, int Length>
LOWP_INLINE Words plane_bytes(ggml::Plane<At, Bits, Length> plane, const u8* block, u32 i) {
  constexpr u32 kPerByte = plane.kPerByte;
  const u8* const first = block + At + i / (Length * kPerByte) * Length + i % Length;
  const Words numbers = lane_numbers<Words>();
  Words bits;
  if constexpr (Length >= 32) {
    bits = words_at<Shape, 8>(first) >> (i / Length % kPerByte * Bits);
  } else if constexpr (Bits == 4) {
    const auto w = words_at<Shape, 4>(first);
    bits =
        (Length == 16 ? Words(w.s01230123) : Words(w.s01012323)) >> (numbers * 4 / Length % 2 * 4);
  } else if constexpr (Bits == 1) {
    // The product has the four bits of a nibble at the bottom of its four bytes.
    bits = ((Words(words_at<Shape, 1>(first)) >> 4 * numbers) & 15U) * 0x00204081U;
  } else {
    static_assert(Bits == 2 && Length == 1);
    bits = to<u32>(__builtin_bit_cast(Lanes<u8, 8>, words_at<Shape, 2>(first)));
    bits |= bits << 12;
    bits |= bits << 6;
  }
  return (bits << Lowest) & (plane.kMask * kEachByte << Lowest);
}

template <class Codec> struct Pieces;
template <class P>
concept HasLevels = requires { P::kLevels; };

/// The usual answers, for codes from 0 up that stand for `code - Middle` times the block's d.
template <class Codec, int Middle, int StepSize = 32> struct Centred {
  static constexpr u32 kStepSize = StepSize;
  static constexpr bool kSigned = false, kHasOffsets = Middle != 0;

  LOWP_INLINE static u32 header(const u8* block, u32 /*sub*/) { return Codec::header(block); }
  template <class U> LOWP_INLINE static auto scales(U header) { return Codec::scales(header); }

  template <class F> LOWP_INLINE static Affine<F> of_step(F step) { return {step, step * -Middle}; }
  template <class F, class U> LOWP_INLINE static auto affine(const u8*, ggml::Scales<F> s, U) {
    return of_step(Like<float, U>(s.d));
  }
};

/// For codes that all lie in one plane.
template <class Plane> struct InPlane {
  template <class Shape>
  LOWP_INLINE static Words bytes(const u8* block, u32 i, const u8* /*grid*/) {
    return plane_bytes<Shape>(Plane(), block, i);
  }
};

/// For codes whose bits from `Lowest` up lie in a second plane.
template <class Low, class High, int Lowest> struct InPlanes {
  template <class Shape>
  LOWP_INLINE static Words bytes(const u8* block, u32 i, const u8* /*grid*/) {
    Words bytes = plane_bytes<Shape, Lowest>(High(), block, i);
    if (Lowest != 4 || finish_here<Shape>(block)) {
      bytes |= plane_bytes<Shape>(Low(), block, i);
    }
    return bytes;
  }
};

template <int At> using Nibbles = ggml::Plane<At, 4, 16>;
template <int At> using FiveBits = InPlanes<Nibbles<At + 4>, ggml::Plane<At, 1, 1>, 4>;

template <class Codec> struct Shifted : Centred<Codec, 1> {
  template <class F, class U> LOWP_INLINE static Affine<F> affine(const u8*, ggml::Scales<F> s, U) {
    return {s.d, s.m};
  }
};

template <> struct Pieces<ggml::q4_0> : Centred<ggml::q4_0, 8>, InPlane<Nibbles<2>> {};
template <> struct Pieces<ggml::q5_0> : Centred<ggml::q5_0, 16>, FiveBits<2> {};
template <> struct Pieces<ggml::q4_1> : Shifted<ggml::q4_1>, InPlane<Nibbles<4>> {};
template <> struct Pieces<ggml::q5_1> : Shifted<ggml::q5_1>, FiveBits<4> {};
template <> struct Pieces<ggml::tq2_0> : Centred<ggml::tq2_0, 1>, InPlane<ggml::tq2_0::Codes> {};

template <> struct Pieces<ggml::q8_0> : Centred<ggml::q8_0, 0>, InPlane<ggml::Plane<2, 8, 32>> {
  static constexpr bool kSigned = true;
};

template <> struct Pieces<ggml::tq1_0> : Centred<ggml::tq1_0, 1> {
  template <class Shape>
  LOWP_INLINE static Words bytes(const u8* block, u32 i, const u8* /*grid*/) {
    // Each word holds four fractions, which all give up the same digit. The first 160 weights come
    // from the block's first 32 bytes, the next 80 from 16 bytes, and the last 16 from 4.
    const bool is_first = i < 160;
    const bool is_last = i == 224;
    const auto low = words_at<Shape, 4>(block + (is_first ? 0 : 32));
    const auto high = words_at<Shape, 4>(block + (is_first ? 16 : is_last ? 36 : 32));
    const Words fractions = concatenate(low, is_last ? Lanes<u32, 4>(high.s3) : high);
    const u32 first = ggml::tq1_0::power_of_3(is_first ? i / 32 : (i - 160) / 16);
    const Words power =
        concatenate(Lanes<u32, 4>(first), is_last ? Lanes<u32, 4>{1, 3, 9, 27}
                                                  : Lanes<u32, 4>(is_first ? first : 3 * first));
    const auto digits = [&](Words in_even_bytes) LOWP_LAMBDA {
      if constexpr (is_cpu<Shape>) {
        // The same products, which a CPU makes faster in 16 bits.
        using Halves = Lanes<u16, 16>;
        const Halves some = __builtin_bit_cast(Halves, in_even_bytes << 8 & 0xFF00FF00U) *
                            __builtin_bit_cast(Halves, power * 0x10001U);
        return __builtin_bit_cast(Words, to<u16>((to<u32>(some) * 3U) >> 16)) << 8;
      }
      return ((in_even_bytes & 0x00FF00FFU) * power & 0x00FF00FFU) * 3U & 0x03000300U;
    };
    return digits(fractions) >> 8 | digits(fractions >> 8);
  }
};

template <class F, class U>
LOWP_INLINE Affine<Like<float, U>> scale_and_min(ggml::Scales<F> s, U scale, U min) {
  return {to<float>(as<i32>(scale)) * s.d, to<float>(as<i32>(min)) * -s.m};
}

template <> struct Pieces<ggml::q2_k> : Centred<ggml::q2_k, 1, 16>, InPlane<ggml::q2_k::Codes> {
  template <class U> LOWP_INLINE static auto affine(const u8* block, ggml::Scales<float> s, U sub) {
    const U byte = byte_at(block, sub);
    return scale_and_min(s, byte & 15U, byte >> 4);
  }
};

template <class Codec> struct SixBitScales : Centred<Codec, 1> {
  template <class U> LOWP_INLINE static auto affine(const u8* block, ggml::Scales<float> s, U sub) {
    const U nibbles = byte_at(block, 12U + sub % 4U);
    const auto six_bits = [&](u32 which) LOWP_LAMBDA {
      const U first = byte_at(block, 4U + 4U * which + sub % 4U);
      return sub < 4U ? first & 63U : ((nibbles >> (4U * which)) & 15U) | first >> 6 << 4;
    };
    return scale_and_min(s, six_bits(0), six_bits(1));
  }
};

template <> struct Pieces<ggml::q4_k> : SixBitScales<ggml::q4_k>, InPlane<ggml::q4_k::Nibbles> {};
template <>
struct Pieces<ggml::q5_k> : SixBitScales<ggml::q5_k>,
                            InPlanes<ggml::q5_k::Nibbles, ggml::q5_k::FifthBits, 4> {};

template <>
struct Pieces<ggml::q3_k> : Centred<ggml::q3_k, 4, 16>,
                            InPlanes<ggml::q3_k::LowBits, ggml::q3_k::ThirdBits, 2> {
  template <class U> LOWP_INLINE static auto affine(const u8* block, ggml::Scales<float> s, U sub) {
    // The block's last 16 bytes have the scales' nibbles from 2 on, and their top bits from 10 on.
    const U low = (byte_at(block + 94, 2U + sub % 8U) >> (sub / 8U * 4U)) & 15U;
    const U high = (byte_at(block + 94, 10U + sub % 4U) >> (sub / 4U * 2U)) & 3U;
    return of_step(to<float>(as<i32>(low | high << 4) - 32) * s.d);
  }
};

template <>
struct Pieces<ggml::q6_k> : Centred<ggml::q6_k, 32, 16>,
                            InPlanes<ggml::q6_k::Nibbles, ggml::q6_k::TopBits, 4> {
  template <class U> LOWP_INLINE static auto affine(const u8* block, ggml::Scales<float> s, U sub) {
    return of_step(to<float>(as<i8>(to<u8>(byte_at(block + 192, sub)))) * s.d);
  }
};

template <> struct Pieces<ggml::iq4_nl> : Centred<ggml::iq4_nl, 0>, InPlane<Nibbles<2>> {
  static constexpr auto& kLevels = ggml::UnevenLevels::kLevels;
};

template <> struct Pieces<ggml::iq4_xs> : Centred<ggml::iq4_xs, 0>, InPlane<ggml::iq4_xs::Codes> {
  static constexpr auto& kLevels = ggml::UnevenLevels::kLevels;
  template <class U> LOWP_INLINE static auto affine(const u8* block, ggml::Scales<float> s, U sub) {
    const U low = (byte_at(block, 4U + sub / 2U) >> (sub % 2U * 4U)) & 15U;
    const U high = (byte_at(block, 2U + sub / 4U) >> (sub % 4U * 2U)) & 3U;
    return of_step(to<float>(as<i32>(low | high << 4) - 32) * s.d);
  }
};

template <> struct Pieces<ggml::ggml_mxfp4> : Centred<ggml::ggml_mxfp4, 0>, InPlane<Nibbles<1>> {
  static constexpr auto& kLevels = ggml::kDoubledE2m1;
};

template <> struct Pieces<ggml::q2_0> : Centred<ggml::q2_0, 1>, InPlane<ggml::Plane<2, 2, 1>> {};

template <> struct Pieces<ggml::q1_0> : Centred<ggml::q1_0, 1>, InPlane<ggml::Plane<2, 1, 1>> {
  template <class F, class U> LOWP_INLINE static Affine<F> affine(const u8*, ggml::Scales<F> s, U) {
    return {2.0F * s.d, -s.d};
  }
};

template <>
struct Pieces<ggml::ggml_nvfp4> : Centred<ggml::ggml_nvfp4, 0, 16>, InPlane<ggml::Plane<4, 4, 8>> {
  static constexpr auto& kLevels = ggml::kDoubledE2m1;
  LOWP_INLINE static u32 header(const u8* block, u32 sub) { return block[sub]; }
  template <class U> LOWP_INLINE static ggml::Scales<Like<float, U>> scales(U byte) {
    return {ggml::ggml_nvfp4::halved_scale(byte == 0x7FU ? U(0) : byte & 0x7FU), 0.0F};
  }
};

} // namespace lowp::linear
