// What the codecs of ggml's formats are made of: sizes, float16 scales and planes of bits.
//
// A codec is a struct that derives from its row of formats.def and from its Integers. It is the one
// place that knows its layout. For reading, it has
//
//   header(block, sub), scales(header)   the block's scales as stored, and as floats
//   affine(words, block, scales, sub)    the step and minimum of each sub-block in the lanes of
//   `sub` codes<N>(words, block, i, grid)      N words with a code in each byte, from the i-th code
//   on. N is
//                                        2, 4 or 8, and 4 N divides i. `words` is from words.hpp.
//
// and, for writing,
//
//   encode(team, sub)                the codes and scales of a sub-block in each lane
//   encode(team, sub, guide)         the same, for a search; importance.hpp has the guide
//   pack(writer, encoded)            for a block of one sub-block: each lane stores its block
//   pack(staged)                     for a larger block, from its sub-blocks' codes in memory
//   set_code(block, i, code)         replaces the i-th code, if that has bits of its own
//
// Each float operation is the one that ggml does, in its order, since the bytes must be the same.
#pragma once

#include <lowp/divide.hpp>
#include <lowp/element.hpp>
#include <lowp/integers.hpp>
#include <lowp/lane_math.hpp>
#include <lowp/transpose.hpp>
#include <lowp/unroll.hpp>

namespace lowp::ggml {

namespace sizes {
#define LOWP_GGML(name, type_id, size, sub_size, bytes, method, importance, codes)                 \
  struct name {                                                                                    \
    static constexpr int kSize = size, kSubSize = sub_size, kSubs = size / sub_size;               \
    static constexpr int kBytes = bytes;                                                           \
  };
#include <lowp/ggml/formats.def>
#undef LOWP_GGML
} // namespace sizes

/// Byte `index` of the 16 at `p`. Lanes of indices are for a CPU, which picks them in one
/// instruction.
template <class U> LOWP_INLINE U byte_at(const u8* p, U index) {
  if constexpr (lane_count<U> == 1) {
    return p[index];
  } else {
    return to<u32>(__spirv_ocl_shuffle(read<Lanes<u8, 16>>(p), to<u8>(index)));
  }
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

  LOWP_INLINE static u32 header(const u8* block, u32 /*sub*/) { return read<Header>(block + At); }
  template <class U> LOWP_INLINE static Scales<Like<float, U>> scales(U header) {
    return {half_value(header), Count == 1 ? Like<float, U>(0) : half_value(header >> 16)};
  }
};

/// The base of a codec whose step is the block's d, and whose minimum, if it has one, is m.
struct OneStep {
  template <class F, class U>
  LOWP_INLINE static Affine<Like<float, U>> affine(auto /*words*/, const u8* /*block*/, Scales<F> s,
                                                   U /*sub*/) {
    return {s.d, s.m};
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

/// CPU: in the place of `words`, this asks a Plane for four runs of 16 codes that are `Apart` codes
/// apart, in one vector. They may lie in later blocks.
template <class Codec, u32 Apart> struct FourRuns {};

/// `Bits` bits of every code of a block, from byte `At` on. The first `Length` codes take the
/// lowest bits of `Length` bytes, the next `Length` codes the bits above, and so on until those
/// bytes are full.
template <int At, int Bits, int Length> struct Plane {
  static constexpr u32 kPerByte = 8 / Bits;
  static constexpr u32 kMask = (1U << Bits) - 1;

  /// As a codec's `codes`, with this plane's bits moved up to bit `Lowest` of each byte.
  template <int N, int Lowest = 0>
  LOWP_INLINE static Lanes<u32, N> codes(auto words, const u8* block, u32 i) {
    using U = Lanes<u32, N>;
    const u8* const first = block + At + i / (Length * kPerByte) * Length + i % Length;
    U bits;
    if constexpr (Length >= 4 * N) {
      bits = words.template at<N>(first);
      if constexpr (Lowest != 0 && !std::is_same_v<decltype(words), PlainWords>) {
        // A GPU rotates in one instruction.
        const u32 turn = Lowest - i / Length % kPerByte * Bits;
        return generate<U>([&](int k) LOWP_LAMBDA { return rotated(bits[k], turn); }) &
               (kMask * kEachByte << Lowest);
      }
      if constexpr (std::is_same_v<decltype(words), PlainWords>) {
        // In 16 bits, a CPU's product merges this shift with its own.
        const auto shift = static_cast<u16>(i / Length % kPerByte * Bits);
        bits = __builtin_bit_cast(U, __builtin_bit_cast(Lanes<u16, 2 * N>, bits) >> shift);
      } else {
        bits >>= i / Length % kPerByte * Bits;
      }
    } else if constexpr (Bits == 4) {
      // Each word that is read gives two: its low nibbles, and `Length` codes later its high ones.
      const auto both = words.template at<N / 2>(first);
      constexpr int kRun = Length / 4;
      bits = generate<U>([&](int k) LOWP_LAMBDA { return both[k / (2 * kRun) * kRun + k % kRun]; });
      bits >>= lane_numbers<U>() / kRun % 2 * 4;
    } else if constexpr (Bits == 1) {
      bits = bit_in_each_byte(U(number_at<N / 2>(first)) >> 4 * lane_numbers<U>());
    } else {
      static_assert(Bits == 2 && Length == 1);
      bits = to<u32>(read<Lanes<u8, N>>(first));
      bits |= bits << 12;
      bits |= bits << 6;
    }
    return (bits << Lowest) & (kMask * kEachByte << Lowest);
  }

  template <int N, int Lowest = 0, class Codec, u32 Apart>
  LOWP_INLINE static Lanes<u32, 16> codes(FourRuns<Codec, Apart> /*runs*/, const u8* block, u32 i) {
    using U = Lanes<u32, 16>;
    const auto own_block = [&](u32 run) LOWP_LAMBDA {
      return block + (i + run * Apart) / Codec::kSize * Codec::kBytes;
    };
    const auto index = [&](u32 run) LOWP_LAMBDA { return (i + run * Apart) % Codec::kSize; };
    const auto first = [&](u32 run) LOWP_LAMBDA {
      return own_block(run) + At + index(run) / (Length * kPerByte) * Length + index(run) % Length;
    };
    U bits;
    if constexpr (Length >= 16) {
      // All the shifts and masks then take 512 bits at a time, and share the loads.
      if constexpr (Length == 32 && Bits == 4 && Apart == 64 && Codec::kSize == 256) {
        // The runs are every other 16 of 128 bytes, so two loads do for all of them.
        const U early = read<U>(first(0) - i % Length);
        const U late = read<U>(first(2) - i % Length);
        bits = i % Length == 0 ? concatenate(early.s012389ab, late.s012389ab)
                               : concatenate(early.s4567cdef, late.s4567cdef);
      } else {
        bits = joined([&](u32 run) LOWP_LAMBDA { return read<Quad>(first(run)); });
      }
      const auto up = generate<Lanes<i32, 16>>([&](u32 lane) LOWP_LAMBDA {
        return Lowest - static_cast<i32>(index(lane / 4) / Length % kPerByte * Bits);
      });
      bits = bits >> as<u32>(lowp::max(-up, 0)) << as<u32>(lowp::max(up, 0));
    } else if constexpr (Bits == 1) {
      // Both runs of a sub-block load the same word.
      bits =
          joined([&](u32 run) LOWP_LAMBDA { return Quad(number_at<4>(first(run) - i % 32 / 8)); });
      bits = bit_in_each_byte(bits >> (i % 32 + lane_numbers<U>() % 4U * 4U)) << Lowest;
    } else {
      bits = joined([&](u32 run) LOWP_LAMBDA {
        return codes<4, Lowest>(PlainWords(), own_block(run), index(run));
      });
    }
    return bits & (kMask * kEachByte << Lowest);
  }

  /// Replaces this plane's part of the i-th code with the lowest of `bits`.
  LOWP_INLINE static void set(u8* block, u32 i, u32 bits) {
    u8& byte = block[At + i / (Length * kPerByte) * Length + i % Length];
    const u32 shift = i / Length % kPerByte * Bits;
    byte = static_cast<u8>((byte & ~(kMask << shift)) | (bits & kMask) << shift);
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

/// The base of a codec whose codes all lie in one plane.
template <class Codes> struct InPlane {
  template <int N> LOWP_INLINE static auto codes(auto words, const u8* block, u32 i, const u8*) {
    return Codes::template codes<N>(words, block, i);
  }
  LOWP_INLINE static void set_code(u8* block, u32 i, u32 code) { Codes::set(block, i, code); }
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
  const F inverse = math::divide(F(1), d);
  return lowp::abs(inverse) < kInfinity ? inverse : F(0);
}

/// To the nearest integer, ties away from zero. The addend is the float just below one half.
template <class F> LOWP_INLINE Like<i32, F> round_away(F x) {
  return to<i32>(x + lowp::copysign(F(0x1.fffffep-2F), x));
}

} // namespace lowp::ggml
