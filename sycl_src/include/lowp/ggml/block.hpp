// What the codecs of ggml's formats are made of: sizes, float16 scales and planes of bits.
//
// A codec is a struct that derives from its row of formats.def and has
//
//   header(block), scales(header)    the block's scales as stored, and as floats
//   values<N>(block, scales, i)      N values from the i-th on; N is 8 or 16 and divides i
//
// and, for writing,
//
//   encode(team, sub)                the codes and scales of a sub-block in each lane
//   encode(team, sub, guide)         the same, for a search; importance.hpp has the guide
//   pack(writer, encoded)            for a block of one sub-block: each lane stores its block
//   pack(staged)                     for a larger block, from its sub-blocks' codes in memory
//
// Each float operation is the one that ggml does, in its order, since the bytes must be the same.
#pragma once

#include <lowp/element.hpp>
#include <lowp/kernel.hpp>
#include <lowp/lane_math.hpp>
#include <lowp/unroll.hpp>

namespace lowp::ggml {

namespace sizes {
#define LOWP_GGML(name, type_id, size, sub_size, bytes, method, importance)                        \
  struct name {                                                                                    \
    static constexpr int kSize = size, kSubSize = sub_size, kSubs = size / sub_size;               \
    static constexpr int kBytes = bytes;                                                           \
  };
#include <lowp/ggml/formats.def>
#undef LOWP_GGML
} // namespace sizes

/// Sixteen bytes.
using Quad = Lanes<u32, 4>;
inline constexpr u32 kEachByte = 0x01010101U;

/// Entry `index` of a table of 16 signed bytes, by selects and shifts, which are faster than a
/// gather.
template <class U> LOWP_INLINE Like<float, U> look_up(const i8 (&table)[16], U index) {
  const auto word = [&](int k) LOWP_LAMBDA {
    const auto byte = [&](int j) { return static_cast<u32>(static_cast<u8>(table[4 * k + j])); };
    return U(byte(0) << 24 | byte(1) << 16 | byte(2) << 8 | byte(3));
  };
  const auto odd = (index & 4U) != 0U;
  const U four = (index & 8U) != 0U ? (odd ? word(3) : word(2)) : (odd ? word(1) : word(0));
  return to<float>(as<i32>(four << ((index & 3U) << 3)) >> 24);
}

/// ggml's d and, where the format has one, its m or dmin.
template <class F> struct Scales {
  F d;
  F m;
};

// Scales go through SoftHalf, so a device without fp16 runs every format.
template <class F> LOWP_INLINE Like<u32, F> half_bits(F x) { return encode(SoftHalf(), x); }
template <class U> LOWP_INLINE Like<float, U> half_value(U bits) {
  return SoftHalf::decode(bits & 0xFFFFU);
}

/// The kHeaderAt of a codec whose header is not a field of its own, so that `pack` stores it.
inline constexpr int kNoField = -1;

/// The base of a codec whose blocks hold `Count` float16 scales from byte `At` on.
template <int At, int Count = 1> struct HalfScales {
  using Header = std::conditional_t<Count == 1, u16, u32>;
  static constexpr int kHeaderAt = At;
  static constexpr bool kHalfScales = true;
  /// The header and the codes of a spoiled block, which is one that held NaN or infinity.
  static constexpr u32 kSpoiledHeader = formats::float16.nan_code(), kSpoiledCode = 0;

  LOWP_INLINE static u32 header(const u8* block) { return read<Header>(block + At); }
  template <class U> LOWP_INLINE static Scales<Like<float, U>> scales(U header) {
    return {half_value(header), Count == 1 ? Like<float, U>(0) : half_value(header >> 16)};
  }
};

/// A sub-block in each lane.
template <class F, int Size> struct SubBlock {
  F x[Size];
  F largest;       ///< the largest magnitude in x
  F block_largest; ///< the same, over the whole block
};

/// What `encode` makes of a sub-block.
template <class U, int Size> struct Encoded {
  U words[Size / 4]; ///< a code in each byte, unless the codec says otherwise
  U header;          ///< of the whole block
  U sub_scale;       ///< the sub-block's integer scale, with its minimum in the second byte

  /// `code(i)` is in [0, 255].
  template <class Code> LOWP_INLINE void set_codes(Code code) {
    unrolled<Size / 4>([&](int k) LOWP_LAMBDA {
      const auto byte = [&](int j) LOWP_LAMBDA { return as<u32>(code(4 * k + j)) << (8 * j); };
      words[k] = byte(0) | byte(1) | byte(2) | byte(3);
    });
  }
};

/// `Bits` bits of every code of a block, from byte `At` on. The first `Length` codes take the
/// lowest bits of `Length` bytes, the next `Length` codes the bits above, and so on until those
/// bytes are full.
template <int At, int Bits, int Length> struct Plane {
  static constexpr u32 kPerByte = 8 / Bits;
  static constexpr u32 kMask = (1U << Bits) - 1;

  template <int N> LOWP_INLINE static Lanes<u32, N> codes(const u8* block, u32 i) {
    const u8* bytes = block + At + i / (Length * kPerByte) * Length + i % Length;
    return (to<u32>(read<Lanes<u8, N>>(bytes)) >> (i / Length % kPerByte * Bits)) & kMask;
  }

  /// Stores the bits of a staged block's codes from bit `lowest` up.
  template <class Staged> LOWP_INLINE static void pack(const Staged& staged, int lowest = 0) {
    staged.template share_out<Staged::kSize / kPerByte / 16>([&](u32 piece) LOWP_LAMBDA {
      const u32 byte = 16 * piece;
      const u32 first = byte / Length * Length * kPerByte + byte % Length;
      Quad packed(0);
      unrolled<kPerByte>([&](u32 k) LOWP_LAMBDA {
        packed |= ((staged.codes(first + k * Length) >> lowest) & (kMask * kEachByte))
                  << (k * Bits);
      });
      write(staged.block + At + byte, packed);
    });
  }
};

/// Stores the low four bits of 32 codes as Plane<at, 4, 16>.
template <class Writer, class U>
LOWP_INLINE void pack_nibbles(const Writer& writer, int at, const Encoded<U, 32>& encoded) {
  U packed[4];
  unrolled<4>([&](int k) LOWP_LAMBDA {
    packed[k] = (encoded.words[k] & 15 * kEachByte) | (encoded.words[k + 4] & 15 * kEachByte) << 4;
  });
  writer.put_quad(at, packed);
}

/// The bits of the largest magnitudes among the positive values, and among the negative ones. As
/// integers, magnitudes keep their order, and infinity and NaN come last.
template <class I> struct Peaks {
  I above;
  I below;
};

template <class F, int Size> LOWP_INLINE Peaks<Like<i32, F>> peaks_of(const F (&x)[Size]) {
  Like<i32, F> highest(0);
  Like<u32, F> lowest(kSignBit);
  unrolled<Size>([&](int i) LOWP_LAMBDA {
    highest = lowp::max(highest, as<i32>(x[i]));
    lowest = lowp::max(lowest, as<u32>(x[i]));
  });
  return {highest, as<i32>(lowest & ~kSignBit)};
}

/// The first value of the largest magnitude, with its sign; +0 if all are zero.
template <class F, int Size> LOWP_INLINE F extreme(const SubBlock<F, Size>& sub) {
  if constexpr (lane_count<F> > 1) {
    // The order matters only where both signs reach that magnitude.
    const auto [above, below] = peaks_of(sub.x);
    if (!any(above == below && above != 0)) [[likely]] {
      return below > above && sub.largest != 0.0F ? -sub.largest : sub.largest;
    }
  }
  F found = sub.x[Size - 1];
  unrolled<Size - 1>([&](int k) LOWP_LAMBDA {
    const int i = Size - 2 - k;
    found = sub.x[i] == sub.largest || sub.x[i] == -sub.largest ? sub.x[i] : found;
  });
  return sub.largest == 0.0F ? F(0) : found;
}

template <class F> struct Range {
  F low;
  F high;
};

template <class F, int Size> LOWP_INLINE Range<F> range_of(const F (&x)[Size]) {
  Range<F> range{x[0], x[0]};
  unrolled<Size>([&](int i) LOWP_LAMBDA {
    range = {lowp::min(range.low, x[i]), lowp::max(range.high, x[i])};
  });
  return range;
}

/// 1 / d, and 0 for 0.
template <class F> LOWP_INLINE F reciprocal(F d) { return d != 0.0F ? 1.0F / d : F(0); }

/// As `reciprocal`, and 0 where that overflows: ggml then converts infinity to an integer, which is
/// undefined. Such a d is 0 as a half, so the block decodes to zeros whatever its codes are.
template <class F> LOWP_INLINE F finite_reciprocal(F d) {
  const F inverse = 1.0F / d;
  return lowp::abs(inverse) < kInfinity ? inverse : F(0);
}

/// To the nearest integer, ties away from zero. The addend is the float just below one half.
template <class F> LOWP_INLINE Like<i32, F> round_away(F x) {
  return to<i32>(x + lowp::copysign(F(0x1.fffffep-2F), x));
}

} // namespace lowp::ggml
