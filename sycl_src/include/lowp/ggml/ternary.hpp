// tq1_0 and tq2_0: the codes 0, 1 and 2 stand for -d, 0 and d, the block's largest magnitude.
#pragma once

#include <lowp/ggml/block.hpp>

namespace lowp::ggml {

struct Ternary {
  template <class Team, class F>
  LOWP_INLINE static auto encode(const Team& /*team*/, const SubBlock<F, 32>& sub) {
    const F inverse = finite_reciprocal(sub.block_largest);
    Encoded<Like<u32, F>, 32> encoded{};
    encoded.header = half_bits(sub.block_largest);
    encoded.set_codes([&](int i) LOWP_LAMBDA { return round_away(sub.x[i] * inverse) + 1; });
    return encoded;
  }
};

/// Two bits a code, d.
struct tq2_0 : sizes::tq2_0, HalfScales<64>, Ternary {
  using Codes = Plane<0, 2, 32>;

  template <int N> LOWP_INLINE static auto values(const u8* block, Scales<float> s, u32 i) {
    return to<float>(as<i32>(Codes::codes<N>(block, i)) - 1) * s.d;
  }
  template <class Staged> LOWP_INLINE static void pack(const Staged& staged) {
    Codes::pack(staged);
  }
};

/// A byte is a fraction of 256 whose digits in base 3 are codes. 32 bytes hold five slices of 32
/// codes, 16 bytes five slices of 16, and 4 bytes four slices of 4. Then d.
struct tq1_0 : sizes::tq1_0, HalfScales<52>, Ternary {
  /// 3^n for n up to 4.
  template <class U> LOWP_INLINE static U power_of_3(U n) {
    return n == 4U ? U(81) : (U(0x1B090301U) >> (8U * (n & 3U))) & 255U;
  }

  template <int N> LOWP_INLINE static auto values(const u8* block, Scales<float> s, u32 i) {
    using U = Lanes<u32, N>;
    U shifted;
    if (i < 240) {
      const u32 at = i < 160 ? i % 32 : 32 + i % 16;
      const u32 digit = i < 160 ? i / 32 : (i - 160) / 16;
      shifted = to<u32>(read<Lanes<u8, N>>(block + at)) * power_of_3(digit);
    } else {
      const U place = lane_numbers<U>() + (i - 240);
      shifted = (U(read<u32>(block + 48)) >> (place % 4U * 8U)) * power_of_3(place / 4U);
    }
    return to<float>(as<i32>(((shifted & 255U) * 3U) >> 8) - 1) * s.d;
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
