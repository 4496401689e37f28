// iq1, iq2 and iq3. A code picks 8 or 4 signed bytes from a codebook, the grid, which a kernel that
// reads them is given. One that writes them is given the table of neighbours.hpp instead.
//
// In an Encoded, word g holds the code of the g-th group, and from bit 16 on the signs of the g-th
// eight values.
#pragma once

#include <lowp/ggml/importance.hpp>
#include <lowp/ggml/magnitude_search.hpp>
#include <lowp/ggml/split_search.hpp>

namespace lowp::ggml {

/// N words of points from the grid. code(j) is the j-th point's, and a point has `Size` bytes.
template <int N, int Size, class Code>
LOWP_INLINE Lanes<u32, N> points_of(const u8* grid, Code code) {
  using Point = std::conditional_t<Size == 4, u32, u64>;
  return __builtin_bit_cast(Lanes<u32, N>,
                            generate<Lanes<Point, 4 * N / Size>>([&](int j) LOWP_LAMBDA {
                              return reinterpret_cast<const Point*>(grid)[code(j)];
                            }));
}

/// `Count` numbers of `Bits` bits that lie side by side from bit 0 of `p` on, in up to 8 bytes.
template <int Count, int Bits> struct Fields {
  static constexpr int kPerWord = 32 / Bits, kWords = (Count + kPerWord - 1) / kPerWord;
  Lanes<u32, kWords> bits;

  LOWP_INLINE Fields(auto words, const u8* p) {
    if constexpr (kWords == 1) {
      bits = number_at<Count * Bits / 8>(p);
    } else {
      bits = words.template at<kWords>(p);
    }
  }
  LOWP_INLINE u32 operator[](int j) const {
    return lane(bits, j / kPerWord) >> j % kPerWord * Bits & ((1U << Bits) - 1);
  }
};

/// Negates each byte, none of which is 0, whose bit is set in its word's lane of `nibbles`.
template <class U> LOWP_INLINE U with_signs(U magnitudes, U nibbles) {
  const U ones = bit_in_each_byte(nibbles);
  return (magnitudes ^ ((ones << 8) - ones)) + ones;
}

/// The same, where both words of eight values have seven sign bits, and an eighth that makes their
/// count even.
template <class U> LOWP_INLINE U with_even_signs(U magnitudes, U sevens) {
  const U seven = sevens & 127U;
  // Bit n of the constant is the parity of n.
  const U eighth = (U(0x6996U << 7) >> ((seven ^ seven >> 4) & 15U)) & 128U;
  return with_signs(magnitudes, (seven | eighth) >> (lane_numbers<U>() % 2U * 4U));
}

/// The same for the values from the i-th on, where the word at `p` has the four sevens of their 32.
template <class U> LOWP_INLINE U with_sevens(U magnitudes, const u8* p, u32 i) {
  const u32 word = number_at<4>(p);
  const u32 fourteens = (word & 0x3FFFU) | (word << 2 & 0x3FFF0000U);
  const u32 sevens = (fourteens & 0x007F007FU) | (fourteens << 1 & 0x7F007F00U);
  // The top bit of each byte becomes the parity of all its bits.
  u32 parities = sevens ^ sevens << 4;
  parities ^= parities << 2;
  parities ^= parities << 1;
  return with_signs(magnitudes, U((sevens | (parities & 0x80 * kEachByte)) >> i % 32) >>
                                    4U * lane_numbers<U>());
}

/// The same, with a sign bit for each value from `p` on.
template <class U> LOWP_INLINE U with_sign_bits(U magnitudes, const u8* p) {
  return with_signs(magnitudes, U(number_at<lane_count<U> / 2>(p)) >> 4U * lane_numbers<U>());
}

/// For points of -1, 0 and 1: each byte becomes 16 + 8 * point + 1, or - 1 where `lower` is 1.
template <class U> LOWP_INLINE U shifted_eighths(U points, U lower) {
  return (((points & 3U * kEachByte) ^ 2U * kEachByte) << 3) + kEachByte -
         (-lower & 2U * kEachByte);
}

/// p[index], for each lane.
template <class U> LOWP_INLINE U bytes_from(const u8* p, U index) {
  return generate<U>([&](int k) LOWP_LAMBDA { return p[lane(index, k)]; });
}

/// The 4-bit scale of each sub-block, where those are the last bytes of Codec's block.
template <class Codec, class U> LOWP_INLINE U last_nibbles(const u8* block, U sub) {
  const U index = sub / 2U + (16U - Codec::kSubs / 2);
  return (byte_at(block + Codec::kBytes - 16, index) >> (sub % 2U * 4U)) & 15U;
}

/// A step is d * (2 * scale + 1) / Codec::kDivisor, where the codec has scale(block, sub). Every
/// product is exact, so their order is free.
// NOLINTNEXTLINE(bugprone-crtp-constructor-accessibility): a codec has only static members.
template <class Codec> struct Gridded : HalfScales<0> {
  template <class U>
  LOWP_INLINE static Affine<Like<float, U>> affine(auto /*words*/, const u8* block, Scales<float> s,
                                                   U sub) {
    return {to<float>(as<i32>(2U * Codec::scale(block, sub) + 1U)) *
            (s.d * (1.0F / Codec::kDivisor))};
  }

  /// What `Count` codes have above their low bytes, `Bits` bits of each, side by side.
  template <int Count, int Bits> LOWP_INLINE static u32 top_bits(const u32* words) {
    u32 bits = 0;
    unrolled<Count>([&](int g) LOWP_LAMBDA { bits |= ((words[g] >> 8) & 255U) << (Bits * g); });
    return bits;
  }
};

/// The integer s up to `top` for which d * (2 * s + 1) is nearest to `scale`.
template <class F> LOWP_INLINE Like<u32, F> odd_steps(F scale, F d, int top) {
  return as<u32>(lowp::clamp(nearest(0.5F * (finite_reciprocal(d) * scale - 1.0F)), 0, top));
}

/// The writing of iq2 and iq3. Codec is fit_magnitudes' plan, of which these are the usual parts.
/// It also has kSpreadFactor for block_spread, and kStretchD, by which ggml multiplies d at the
/// end.
template <class Codec> struct Signed : Gridded<Codec> {
  static constexpr Revisit kRevisit = Revisit::moved;
  static constexpr bool kFitsTop = false;

  template <class Team, class F, int Size>
  LOWP_INLINE static void weigh(const Team& team, const auto& guide, const F (&x)[Size],
                                F (&weight)[Size]) {
    usual_weights(team, guide, x, Codec::kSpreadFactor, weight);
  }

  template <class Team, class F, int Size>
  LOWP_INLINE static auto encode(const Team& team, const SubBlock<F, Size>& sub,
                                 const auto& guide) {
    using U = Like<u32, F>;
    using Grid = typename Codec::Grid;
    F weight[Size];
    Codec::weigh(team, guide, sub.x, weight);
    const auto fit = fit_magnitudes<Codec>(sub, weight, guide.neighbours);
    const F top = block_max(team, fit.scale);
    const F d = top / 31.0F;
    Encoded<U, Size> encoded{};
    encoded.header = half_bits(d * Codec::kStretchD);
    encoded.sub_scale = odd_steps(fit.scale, d, 15);
    for_each_part<F, Size / Grid::kSize>([&](int g) LOWP_LAMBDA {
      const U signs = g < Size / 8 ? fit.signs[g % (Size / 8)] : U(0);
      const U word = Grid::code(guide.neighbours, fit.points[g]) | signs << 16;
      // In the formats with even signs, ggml clears a block that has no scale.
      encoded.words[g] = Codec::kEvenSigns ? (top != 0.0F ? word : U(0)) : word;
    });
    return encoded;
  }

  /// Four times seven sign bits, then a 4-bit scale.
  LOWP_INLINE static u32 sign_word(const u32* words, u32 sub_scale) {
    u32 word = sub_scale << 28;
    unrolled<4>([&](int k) LOWP_LAMBDA { word |= ((words[k] >> 16) & 127U) << (7 * k); });
    return word;
  }

  /// Stores the 4-bit scales as Plane<at, 4, 1>.
  template <class Staged> LOWP_INLINE static void pack_scales(const Staged& staged, int at) {
    staged.once([&]() LOWP_LAMBDA {
      const auto scales = load<Codec::kSubs>(staged.sub_scales);
      write(staged.block + at, to<u8>(scales.even | scales.odd << 4));
    });
  }

private:
  Signed() = default;
  friend Codec;
};

/// d; for each 32 values, four codes and a word of signs and scale.
struct iq2_xxs : sizes::iq2_xxs, Signed<iq2_xxs>, Integers<-43, 43, 0, 32> {
  static constexpr int kDivisor = 8;
  template <class U> LOWP_INLINE static U scale(const u8* block, U sub) {
    return bytes_from(block, 9U + 8U * sub) >> 4;
  }

  template <int N>
  LOWP_INLINE static Lanes<u32, N> codes(auto words, const u8* block, u32 i, const u8* grid) {
    const u8* const sub = block + 2 + i / 32 * 8;
    const Fields<N / 2, 8> codes(words, sub + i % 32 / 8);
    return with_sevens(points_of<N, 8>(grid, [&](int j) { return codes[j]; }), sub + 4, i);
  }

  using Grid = Patterns<8, 3>;
  static constexpr int kReach = 6;
  static constexpr float kStep = 0.1F, kEmptyBelow = kNegligible, kSpreadFactor = 1, kStretchD = 1;
  static constexpr bool kEvenSigns = true, kFitsTop = true;
  static constexpr Revisit kRevisit = Revisit::all;

  template <class Staged> LOWP_INLINE static void pack(const Staged& staged) {
    staged.for_each_sub([&](u32 j, const u32* words) LOWP_LAMBDA {
      write(staged.block + 2 + 8 * j, to<u8>(load<4>(words)));
      write(staged.block + 6 + 8 * j, sign_word(words, staged.sub_scales[j]));
    });
  }
};

/// d, 32 times a 9-bit code under seven sign bits, 16 4-bit scales.
struct iq2_xs : sizes::iq2_xs, Signed<iq2_xs>, Integers<-43, 43, 0, 16> {
  static constexpr int kDivisor = 8;
  template <class U> LOWP_INLINE static U scale(const u8* block, U sub) {
    return last_nibbles<iq2_xs>(block, sub);
  }

  template <int N>
  LOWP_INLINE static Lanes<u32, N> codes(auto words, const u8* block, u32 i, const u8* grid) {
    using U = Lanes<u32, N>;
    const Fields<N / 2, 16> fields(words, block + 2 + i / 4);
    const U both = generate<U>([&](int k) { return lane(fields.bits, k / 4); });
    return with_even_signs(points_of<N, 8>(grid, [&](int j) { return fields[j] & 511U; }),
                           both >> (lane_numbers<U>() / 2U % 2U * 16U + 9U));
  }

  using Grid = Patterns<8, 3>;
  static constexpr int kReach = 9;
  static constexpr float kStep = 0.1F, kEmptyBelow = kNegligible, kSpreadFactor = 1, kStretchD = 1;
  static constexpr bool kEvenSigns = true;

  template <class Staged> LOWP_INLINE static void pack(const Staged& staged) {
    staged.for_each_sub([&](u32 j, const u32* words) LOWP_LAMBDA {
      const auto both = load<2>(words);
      write(staged.block + 2 + 4 * j, to<u16>(both | both >> 16 << 9));
    });
    pack_scales(staged, 66);
  }
};

/// d, the codes' low bytes, 256 sign bits, the codes' top two bits, 16 4-bit scales.
struct iq2_s : sizes::iq2_s, Signed<iq2_s>, Integers<-43, 43, 0, 16> {
  static constexpr int kDivisor = 8;
  template <class U> LOWP_INLINE static U scale(const u8* block, U sub) {
    return last_nibbles<iq2_s>(block, sub);
  }

  template <int N>
  LOWP_INLINE static Lanes<u32, N> codes(auto words, const u8* block, u32 i, const u8* grid) {
    const Fields<N / 2, 8> low(words, block + 2 + i / 8);
    const u32 high = block[66 + i / 32] >> i % 32 / 4;
    const auto code = [&](int j) { return low[j] | (high >> 2 * j & 3U) << 8; };
    return with_sign_bits(points_of<N, 8>(grid, code), block + 34 + i / 8);
  }

  using Grid = Patterns<8, 3>;
  static constexpr int kReach = 9;
  static constexpr float kStep = 0.1F, kEmptyBelow = 1e-8F, kStretchD = 0.9875F;
  static constexpr bool kEvenSigns = false;

  template <class Team, class F>
  LOWP_INLINE static void weigh(const Team& team, const auto& guide, const F (&x)[16],
                                F (&weight)[16]) {
    const F spread = block_spread(team, x, 2);
    if constexpr (HasImportance<decltype(guide)>) {
      guide.weigh(x, spread, weight);
    } else {
      sweep<F, 16>([&](int i) LOWP_LAMBDA { weight[i] = 0.25F * spread + x[i] * x[i]; });
    }
  }

  template <class Staged> LOWP_INLINE static void pack(const Staged& staged) {
    staged.for_each_sub([&](u32 j, const u32* words) LOWP_LAMBDA {
      write(staged.block + 2 + 2 * j, to<u8>(load<2>(words)));
      write(staged.block + 34 + 2 * j, to<u8>(load<2>(words) >> 16));
      if (j % 2 == 0) {
        const u32* next = staged.words_of(j + 1);
        staged.block[66 + j / 2] = top_bits<2, 2>(words) | top_bits<2, 2>(next) << 4;
      }
    });
    pack_scales(staged, 74);
  }
};

/// d, 64 codes, eight words of signs and scale.
struct iq3_xxs : sizes::iq3_xxs, Signed<iq3_xxs>, Integers<-62, 62, 0, 32> {
  static constexpr int kDivisor = 4;
  template <class U> LOWP_INLINE static U scale(const u8* block, U sub) {
    return bytes_from(block, 69U + 4U * sub) >> 4;
  }

  template <int N>
  LOWP_INLINE static Lanes<u32, N> codes(auto words, const u8* block, u32 i, const u8* grid) {
    const Fields<N, 8> codes(words, block + 2 + i / 4);
    return with_sevens(points_of<N, 4>(grid, [&](int j) { return codes[j]; }),
                       block + 66 + i / 32 * 4, i);
  }

  using Grid = Patterns<4, 8>;
  static constexpr int kReach = 15;
  static constexpr float kStep = 0.2F, kEmptyBelow = 1e-8F, kSpreadFactor = 2, kStretchD = 1.0125F;
  static constexpr bool kEvenSigns = true;

  template <class Staged> LOWP_INLINE static void pack(const Staged& staged) {
    staged.for_each_sub([&](u32 j, const u32* words) LOWP_LAMBDA {
      write(staged.block + 2 + 8 * j, to<u8>(load<8>(words)));
      write(staged.block + 66 + 4 * j, sign_word(words, staged.sub_scales[j]));
    });
  }
};

/// d, the codes' low bytes, their ninth bits, 256 sign bits, eight 4-bit scales.
struct iq3_s : sizes::iq3_s, Signed<iq3_s>, Integers<-15, 15, 0, 32> {
  static constexpr int kDivisor = 1;
  template <class U> LOWP_INLINE static U scale(const u8* block, U sub) {
    return last_nibbles<iq3_s>(block, sub);
  }

  template <int N>
  LOWP_INLINE static Lanes<u32, N> codes(auto words, const u8* block, u32 i, const u8* grid) {
    const Fields<N, 8> low(words, block + 2 + i / 4);
    const u32 high = block[66 + i / 32] >> i % 32 / 4;
    const auto code = [&](int j) { return low[j] | (high >> j & 1U) << 8; };
    // Every magnitude is odd, so flipping its other bits negates it.
    using U = Lanes<u32, N>;
    const U signs = U(number_at<N / 2>(block + 74 + i / 8)) >> 4U * lane_numbers<U>();
    return points_of<N, 4>(grid, code) ^ bit_in_each_byte(signs) * 0xFEU;
  }

  using Grid = Patterns<4, 8>;
  static constexpr int kReach = 9;
  static constexpr float kStep = 0.2F, kEmptyBelow = 0x1p-149F, kSpreadFactor = 2,
                         kStretchD = 1.033F;
  static constexpr bool kEvenSigns = false;
  static constexpr Revisit kRevisit = Revisit::all_if_moved;

  /// Each sub-block is stored where it is read. Here the bytes differ from ggml's, which leaves no
  /// room for a sub-block of zeros, so that the later ones decode wrongly.
  template <class Staged> LOWP_INLINE static void pack(const Staged& staged) {
    staged.for_each_sub([&](u32 j, const u32* words) LOWP_LAMBDA {
      write(staged.block + 2 + 8 * j, to<u8>(load<8>(words)));
      write(staged.block + 74 + 4 * j, to<u8>(load<4>(words) >> 16));
      staged.block[66 + j] = top_bits<8, 1>(words);
    });
    pack_scales(staged, 106);
  }
};

/// d, the codes' low bytes; for each 32 values, 16 bits: the top three bits of four codes, a 3-bit
/// scale, and the sign of the 1/8 that is added to the points.
struct iq1_s : sizes::iq1_s, Gridded<iq1_s>, Integers<7, 25, 16, 32> {
  static constexpr int kDivisor = 8;
  template <class U> LOWP_INLINE static U scale(const u8* block, U sub) {
    return (byte_at(block + 34, 2U * sub + 1U) >> 4) & 7U;
  }

  template <int N>
  LOWP_INLINE static Lanes<u32, N> codes(auto words, const u8* block, u32 i, const u8* grid) {
    const Fields<N / 2, 8> low(words, block + 2 + i / 8);
    const u32 field = number_at<2>(block + 34 + i / 32 * 2);
    const u32 high = field >> i % 32 / 8 * 3;
    const auto code = [&](int j) { return low[j] | (high >> 3 * j & 7U) << 8; };
    return shifted_eighths(points_of<N, 8>(grid, code), Lanes<u32, N>(field >> 15));
  }

  template <class Team, class F>
  LOWP_INLINE static auto encode(const Team& team, const SubBlock<F, 32>& sub, const auto& guide) {
    using U = Like<u32, F>;
    F weight[kSubSize];
    usual_weights(team, guide, sub.x, 2, weight);
    const auto fit = fit_ternary<1>(sub, weight, 1e-12F, guide.neighbours);
    const F top = block_max(team, fit.scale);
    const F d = top / 15.0F;
    Encoded<U, 32> encoded{};
    encoded.header = half_bits(d * 1.125F);
    encoded.sub_scale = top != 0.0F ? odd_steps(fit.scale, d, 7) | (fit.shifts & 1U) << 3 : U(0);
    for_each_part<F, 4>([&](int g) LOWP_LAMBDA {
      encoded.words[g] = TernaryGrid::code(guide.neighbours, fit.points[g]);
    });
    return encoded;
  }

  template <class Staged> LOWP_INLINE static void pack(const Staged& staged) {
    staged.for_each_sub([&](u32 j, const u32* words) LOWP_LAMBDA {
      write(staged.block + 2 + 4 * j, to<u8>(load<4>(words)));
      write(staged.block + 34 + 2 * j, to<u16>(top_bits<4, 3>(words) | staged.sub_scales[j] << 12));
    });
  }
};

/// The codes' low bytes; for each code a nibble with its top three bits and the sign of its 1/8;
/// four times 16 bits with four 3-bit scales under a nibble of d.
struct iq1_m : sizes::iq1_m, Gridded<iq1_m>, Integers<7, 25, 16, 16> {
  static constexpr int kHeaderAt = kNoField;

  LOWP_INLINE static u32 header(const u8* block, u32 /*sub*/) {
    const auto nibble = [&](int k) LOWP_LAMBDA { return u32{block[49 + 2 * k]} >> 4 << 4 * k; };
    return nibble(0) | nibble(1) | nibble(2) | nibble(3);
  }

  static constexpr int kDivisor = 8;
  template <class U> LOWP_INLINE static U scale(const u8* block, U sub) {
    const U low = 8U + sub / 4U * 2U;
    return ((byte_at(block + 40, low) | byte_at(block + 40, low + 1U) << 8) >> (sub % 4U * 3U)) &
           7U;
  }

  template <int N>
  LOWP_INLINE static Lanes<u32, N> codes(auto words, const u8* block, u32 i, const u8* grid) {
    using U = Lanes<u32, N>;
    const Fields<N / 2, 8> low(words, block + i / 8);
    const u32 nibbles = number_at<2>(block + 32 + i / 32 * 2) >> i % 32 / 2;
    const auto code = [&](int j) { return low[j] | (nibbles >> 4 * j & 7U) << 8; };
    const U lower = (U(nibbles) >> (lane_numbers<U>() / 2U * 4U + 3U)) & 1U;
    return shifted_eighths(points_of<N, 8>(grid, code), lower);
  }

  template <class Team, class F>
  LOWP_INLINE static auto encode(const Team& team, const SubBlock<F, 16>& sub, const auto& guide) {
    using U = Like<u32, F>;
    F weight[kSubSize];
    usual_weights(team, guide, sub.x, 2, weight);
    const auto fit = fit_ternary<2>(sub, weight, 1e-7F, guide.neighbours);
    const F top = block_max(team, fit.scale);
    const F d = top / 15.0F;
    Encoded<U, 16> encoded{};
    encoded.sub_scale = odd_steps(fit.scale, d, 7);
    // The sign of a code's 1/8 is stored above its eleven bits.
    const U shifts = top != 0.0F ? fit.shifts : U(0);
    encoded.words[0] = TernaryGrid::code(guide.neighbours, fit.points[0]) | shifts >> 1 << 11;
    encoded.words[1] = TernaryGrid::code(guide.neighbours, fit.points[1]) | (shifts & 1U) << 11;

    // d is fitted once more, to the whole block.
    const F odd = to<float>(as<i32>(2U * encoded.sub_scale + 1U));
    F q[16];
    sweep<F, 16>([&](int i) LOWP_LAMBDA { q[i] = fit.value(i) * odd; });
    const F sum_qx =
        sum_over_block<16>(team, [&](int i) LOWP_LAMBDA { return weight[i] * q[i] * sub.x[i]; });
    const F sum_qq =
        sum_over_block<16>(team, [&](int i) LOWP_LAMBDA { return weight[i] * q[i] * q[i]; });
    encoded.header =
        top != 0.0F ? half_bits((sum_qq > 0.0F ? sum_qx / sum_qq : d) * 1.1125F) : U(0);
    return encoded;
  }

  template <class Staged> LOWP_INLINE static void pack(const Staged& staged) {
    staged.for_each_sub([&](u32 j, const u32* words) LOWP_LAMBDA {
      write(staged.block + 2 * j, to<u8>(load<2>(words)));
      staged.block[32 + j] = top_bits<2, 4>(words);
      if (j % 4 == 0) {
        u32 field = staged.header >> j << 12;
        unrolled<4>([&](int k) LOWP_LAMBDA { field |= staged.sub_scales[j + k] << (3 * k); });
        write(staged.block + 48 + j / 2, to<u16>(field));
      }
    });
  }
};

} // namespace lowp::ggml
