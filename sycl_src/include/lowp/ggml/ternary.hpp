// tq1_0 and tq2_0: the codes 0, 1 and 2 stand for -d, 0 and d, the block's largest magnitude.
#pragma once

#include <lowp/ggml/block.hpp>

namespace lowp::ggml {

struct Ternary : OneStep, Integers<0, 3, 1, 32> {
  /// In magnitude. The code 3 of tq2_0 is no digit, though it decodes as ggml decodes it.
  static constexpr int kLargestDigit = 1;

  template <class Team, class F>
  LOWP_INLINE static auto encode(const Team& /*team*/, const SubBlock<F, 32>& sub) {
    const F inverse = finite_reciprocal(sub.block_largest);
    Encoded<Like<u32, F>, 32> encoded{};
    encoded.header = half_bits(sub.block_largest);
    encoded.set_codes([&](int i) LOWP_LAMBDA { return round_away(sub.x[i] * inverse) + 1; });
    return encoded;
  }
};

using TwoBitPlane = Plane<0, 2, 32>;

/// Two bits a code, d.
struct tq2_0 : sizes::tq2_0, HalfScales<64>, Ternary, InPlane<TwoBitPlane> {
  template <class Staged> LOWP_INLINE static void pack(const Staged& staged) {
    TwoBitPlane::pack(staged);
  }
};

/// A byte is a fraction of 256 whose digits in base 3 are codes. 32 bytes hold five slices of 32
/// codes, 16 bytes five slices of 16, and 4 bytes four slices of 4. Then d.
struct tq1_0 : sizes::tq1_0, HalfScales<52>, Ternary {
  /// A GPU multiplies by 16 bits in one instruction, and by 32 in two.
  static constexpr u16 kPowers[] = {1, 3, 9, 27, 81};

  /// Words of four fractions, and for each word the power of 3 that brings its digit to the top.
  template <class U> struct Fractions {
    U words;
    U powers;
  };

  template <int N>
  LOWP_INLINE static Fractions<Lanes<u32, N>> fractions(auto words, const u8* block, u32 i) {
    using U = Lanes<u32, N>;
    if constexpr (N == 8) {
      const auto low = fractions<4>(words, block, i);
      const auto high = fractions<4>(words, block, i + 16);
      return {concatenate(low.words, high.words), concatenate(low.powers, high.powers)};
    } else {
      const bool is_last = i >= 240;
      // The last four bytes are read as the end of N words, to stay inside the block.
      const U bytes = words.template at<N>(block + (i < 160   ? i % 32
                                                    : is_last ? 52 - 4 * N
                                                              : 32 + i % 16));
      const U digit =
          is_last ? lane_numbers<U>() + i % 16 / 4 : U(i < 160 ? i / 32 : (i - 160) / 16);
      return {is_last ? U(bytes[N - 1]) : bytes,
              generate<U>([&](int k) LOWP_LAMBDA { return kPowers[digit[k]]; })};
    }
  }

  template <int N>
  LOWP_INLINE static Lanes<u32, N> codes(auto words, const u8* block, u32 i, const u8* /*grid*/) {
    using U = Lanes<u32, N>;
    const Fractions<U> stored = fractions<N>(words, block, i);
    if constexpr (std::is_same_v<decltype(words), PlainWords>) {
      // A CPU multiplies faster in 16 bits.
      using Halves = Lanes<u16, 2 * N>;
      const Halves pairs = __builtin_bit_cast(Halves, stored.words);
      const auto digits = [&](Halves in_high_bytes) LOWP_LAMBDA {
        const Halves rest = in_high_bytes * __builtin_bit_cast(Halves, stored.powers * 0x10001U);
        return to<u16>((to<u32>(rest) * 3U) >> 16);
      };
      return __builtin_bit_cast(U, Halves(digits(pairs << 8) | digits(pairs & 0xFF00) << 8));
    } else {
      const auto tripled = [&](U in_even_bytes) LOWP_LAMBDA {
        return ((in_even_bytes & 0x00FF00FFU) * stored.powers & 0x00FF00FFU) * 3U;
      };
      return (tripled(stored.words) >> 8 & 0x00FF00FFU) |
             (tripled(stored.words >> 8) & 0xFF00FF00U);
    }
  }

  /// Each byte n < 243 becomes 256 n / 243, rounded up.
  template <class U> LOWP_INLINE static U as_fractions(U numbers) {
    U fractions(0);
    unrolled<4>([&](int k) LOWP_LAMBDA {
      const int shift = 8 * k;
      fractions |= ((((numbers >> shift) & 255U) * 256U + 242U) / 243U) << shift;
    });
    return fractions;
  }

  template <class Staged> LOWP_INLINE static void pack(const Staged& staged) {
    staged.template share_out<3>([&](u32 piece) LOWP_LAMBDA {
      const u32 first = piece < 2 ? 16 * piece : 160;
      const u32 length = piece < 2 ? 32 : 16;
      Quad numbers(0);
      unrolled<5>([&](u32 digit) LOWP_LAMBDA {
        numbers = numbers * 3U + staged.codes(first + digit * length);
      });
      write(staged.block + 16 * piece, as_fractions(numbers));
    });
    staged.once([&]() LOWP_LAMBDA {
      const Quad slices = staged.codes(240);
      write(staged.block + 48,
            as_fractions(slices[0] * 81 + slices[1] * 27 + slices[2] * 9 + slices[3] * 3));
    });
  }
};

} // namespace lowp::ggml
