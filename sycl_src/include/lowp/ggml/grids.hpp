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
template <class Codec> struct Signed : Gridded {
  static constexpr Revisit kRevisit = Revisit::moved;
  static constexpr bool kFitsTop = false;
  /// Set in a sub_scale if the sub-block was searched.
  static constexpr u32 kSearched = 256;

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
    encoded.sub_scale = odd_steps(fit.scale, d, 15) | as<u32>(fit.searched) * kSearched;
    for_each_part<F, Size / Grid::kSize>([&](int g) LOWP_LAMBDA {
      const U signs = g < Size / 8 ? fit.signs[g % (Size / 8)] : U(0);
      const U word = Grid::code(guide.neighbours, fit.points[g]) | signs << 16;
      // In the formats with even signs, ggml clears a block that has no scale.
      encoded.words[g] = Codec::kEvenSigns ? (top != 0.0F ? word : U(0)) : word;
    });
    return encoded;
  }

  /// What signed_by_word reads.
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
struct iq2_xxs : sizes::iq2_xxs, Signed<iq2_xxs> {
  LOWP_INLINE static Eight from_grid(const u8* block, Scales<float> s, u32 i, const u8* grid) {
    const u8* sub = block + 2 + i / 32 * 8;
    return signed_by_word(point(grid, sub[i / 8 % 4]), read<u32>(sub + 4), s, i, 0.125F);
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
struct iq2_xs : sizes::iq2_xs, Signed<iq2_xs> {
  LOWP_INLINE static Eight from_grid(const u8* block, Scales<float> s, u32 i, const u8* grid) {
    const u32 field = read<u16>(block + 2 + i / 8 * 2);
    const float d = step(s, Plane<66, 4, 1>::codes<1>(block, i / 16), 0.125F);
    return with_signs(point(grid, field & 511U) * d, with_parity(field >> 9));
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
struct iq2_s : sizes::iq2_s, Signed<iq2_s> {
  LOWP_INLINE static Eight from_grid(const u8* block, Scales<float> s, u32 i, const u8* grid) {
    const u32 code = block[2 + i / 8] | Plane<66, 2, 1>::codes<1>(block, i / 8) << 8;
    const float d = step(s, Plane<74, 4, 1>::codes<1>(block, i / 16), 0.125F);
    return with_signs(point(grid, code) * d, block[34 + i / 8]);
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
struct iq3_xxs : sizes::iq3_xxs, Signed<iq3_xxs> {
  LOWP_INLINE static Eight from_grid(const u8* block, Scales<float> s, u32 i, const u8* grid) {
    const Eight points = two_points(grid, block[2 + i / 4], block[3 + i / 4]);
    return signed_by_word(points, read<u32>(block + 66 + i / 32 * 4), s, i, 0.25F);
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
struct iq3_s : sizes::iq3_s, Signed<iq3_s> {
  LOWP_INLINE static Eight from_grid(const u8* block, Scales<float> s, u32 i, const u8* grid) {
    const auto code = [&](u32 k) LOWP_LAMBDA {
      return block[2 + k] | Plane<66, 1, 1>::codes<1>(block, k) << 8;
    };
    const float d = step(s, Plane<106, 4, 1>::codes<1>(block, i / 32));
    return with_signs(two_points(grid, code(i / 4), code(i / 4 + 1)) * d, block[74 + i / 8]);
  }

  using Grid = Patterns<4, 8>;
  static constexpr int kReach = 9;
  static constexpr float kStep = 0.2F, kEmptyBelow = 0x1p-149F, kSpreadFactor = 2,
                         kStretchD = 1.033F;
  static constexpr bool kEvenSigns = false;
  static constexpr Revisit kRevisit = Revisit::all_if_moved;

  /// ggml leaves no room for the low bytes and signs of a sub-block of zeros, so those of the later
  /// sub-blocks move up and decode wrongly. Its bytes are kept even there.
  template <class Staged> LOWP_INLINE static void pack(const Staged& staged) {
    staged.for_each_sub([&](u32 j, const u32* words) LOWP_LAMBDA {
      Lanes<u32, 8> moved_here(0);
      u32 searched = 0;
      unrolled<kSubs>([&](u32 k) LOWP_LAMBDA {
        if ((staged.sub_scales[k] & kSearched) != 0 && searched++ == j) {
          moved_here = load<8>(staged.words_of(k));
        }
      });
      write(staged.block + 2 + 8 * j, to<u8>(moved_here));
      write(staged.block + 74 + 4 * j, to<u8>(moved_here.lo >> 16));
      staged.block[66 + j] = top_bits<8, 1>(words);
    });
    pack_scales(staged, 106);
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
struct iq1_m : sizes::iq1_m, Gridded {
  static constexpr int kHeaderAt = kNoField;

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
