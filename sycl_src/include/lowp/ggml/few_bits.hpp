// q1_0 and q2_0: one or two bits for each value, in the values' order, under one half scale.
#pragma once

#include <lowp/ggml/team.hpp>

namespace lowp::ggml {

/// d, then `Bits` bits for each value. The codes of a sub-block of 16 make one field.
template <int Bits> struct FewBits : HalfScales<0>, OneStep {
  using Field = std::conditional_t<Bits == 1, u16, u32>;

  template <class F, class Code> LOWP_INLINE static auto encoded_with(F d, Code code) {
    Encoded<Like<u32, F>, 16> encoded{};
    encoded.header = half_bits(d);
    unrolled<16>([&](int i) LOWP_LAMBDA { encoded.words[0] |= as<u32>(code(i)) << (Bits * i); });
    return encoded;
  }

  template <class Staged> LOWP_INLINE static void pack(const Staged& staged) {
    staged.for_each_sub([&](u32 j, const u32* words) LOWP_LAMBDA {
      write(staged.block + 2 + j * sizeof(Field), to<Field>(words[0]));
    });
  }
};

/// A value is d if its bit is set, and else -d. d is the block's mean magnitude.
struct q1_0 : sizes::q1_0, FewBits<1>, Integers<0, 2, 1, 32> {
  /// Twice the bit.
  template <int N>
  LOWP_INLINE static Lanes<u32, N> codes(auto words, const u8* block, u32 i, const u8* /*grid*/) {
    return Plane<2, 1, 1>::codes<N, 1>(words, block, i);
  }
  LOWP_INLINE static void set_code(u8* block, u32 i, u32 code) {
    Plane<2, 1, 1>::set(block, i, code);
  }

  template <class Team, class F>
  LOWP_INLINE static auto encode(const Team& team, const SubBlock<F, 16>& sub) {
    using I = Like<i32, F>;
    const F sum = sum_over_block<16>(team, [&](int i) LOWP_LAMBDA { return lowp::abs(sub.x[i]); });
    return encoded_with(sum * (1.0F / kSize),
                        [&](int i) LOWP_LAMBDA { return sub.x[i] >= 0.0F ? I(1) : I(0); });
  }
};

/// A value is d * (code - 1). d is the block's largest magnitude, so code 3 is read but not
/// written.
struct q2_0 : sizes::q2_0, FewBits<2>, InPlane<Plane<2, 2, 1>>, Integers<0, 3, 1, 32> {
  template <class Team, class F>
  LOWP_INLINE static auto encode(const Team& /*team*/, const SubBlock<F, 16>& sub) {
    using I = Like<i32, F>;
    const F d = sub.block_largest;
    const F inverse = finite_reciprocal(d);
    // Where the reciprocal overflows, ggml on x86 ends up with code 0.
    const I offset = inverse == 0.0F && d != 0.0F ? I(0) : I(1);
    return encoded_with(d,
                        [&](int i) LOWP_LAMBDA { return round_away(sub.x[i] * inverse) + offset; });
  }
};

} // namespace lowp::ggml
