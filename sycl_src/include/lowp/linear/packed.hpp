// The quick way (see gpu.hpp) of a GPU's sources whose weights are small integers. A GPU multiplies
// the four bytes of one word with those of another, and adds up the products, in one instruction.
//
// A launch before the product rounds each piece of x to integers of 22 bits under one power of two,
// and splits those into three signed bytes, the digits. Their products with the weights are exact.
#pragma once

#include <lowp/integers.hpp>
#include <lowp/linear/gpu.hpp>

namespace lowp::linear {

/// `sum`, plus the products of the bytes of `Count` words of `a` and `b`, from word `first` on. The
/// bytes of `a` are of the type Integer, and those of `b` are signed.
template <class Integer, u32 Count>
LOWP_INLINE i32 packed_products(PieceWords a, PieceWords b, u32 first, i32 sum) {
  unrolled<Count>([&](u32 k) LOWP_LAMBDA {
    const auto x = bytes_of<Integer>(u32{a[first + k]});
    const auto y = bytes_of<i8>(u32{b[first + k]});
    // Intel's compiler makes one dp4a of exactly this form.
    sum = sum + x[0] * y[0] + x[1] * y[1] + x[2] * y[2] + x[3] * y[3];
  });
  return sum;
}

/// The column of a piece whose digits lie at `place`. Putting nibbles back in order would cost a
/// product more than it costs to give the digits their order.
///
///   evens_first    of every 16 columns the even ones, then the odd ones
///   pairs_N        as LevelPairs gives them, where the two codes of a byte lie N columns apart
LOWP_INLINE constexpr u32 column_at(DigitOrder order, u32 place) {
  if (order == DigitOrder::natural) {
    return place;
  }
  if (order == DigitOrder::evens_first) {
    return place / 16 * 16 + place % 8 * 2 + place / 8 % 2;
  }
  const u32 apart = order == DigitOrder::pairs_1 ? 1 : order == DigitOrder::pairs_8 ? 8 : 16;
  const u32 byte = place / 4 * 2 + place % 2;
  return byte / apart * 2 * apart + byte % apart + place / 2 % 2 * apart;
}

LOWP_INLINE void put_in_order(DigitOrder order, float (&piece)[kPiece]) {
  float given[kPiece];
  unrolled<kPiece>([&](u32 k) LOWP_LAMBDA { given[k] = piece[k]; });
  unrolled<static_cast<int>(DigitOrder::pairs_16) + 1>([&](int number) LOWP_LAMBDA {
    if (const auto each = static_cast<DigitOrder>(number); each == order) {
      unrolled<kPiece>([&](u32 k) LOWP_LAMBDA { piece[k] = given[column_at(each, k)]; });
    }
  });
}

/// The digits of x. A piece has seven quads: two for each digit, the highest first, and its Facts.
/// Each quad lies beside the same quad of the neighbouring pieces, for kSmallTeam pieces at a time,
/// which is the order in which a team reads them.
template <class U32> struct Digits {
  using Quad = Lanes<u32, 4>;
  static constexpr u32 kQuads = 7;
  static_assert(kQuads * sizeof(Quad) == kPieceDigitBytes);

  struct Facts {
    /// An activation is its integer times this. It is NaN if one is not finite.
    float unit;
    /// The least noise of a product with this piece, or 0 if it is all zeros. It keeps a result
    /// whose square has underflowed from passing as sound.
    float least_noise;
    /// Of the rounded activations of each half.
    float sums[2];
  };

  Rows<U32> rows;

  /// The piece at `column` must be this item's: their numbers are equal modulo kSmallTeam.
  LOWP_INLINE U32* quad(u32 row, u32 column, u32 number) const {
    const u32 neighbours_before = local_id() % kSmallTeam;
    return rows.row(row) - (kQuads - 1) * 4 * neighbours_before + column / 8 * kQuads +
           4 * kSmallTeam * number;
  }

  LOWP_INLINE void set(u32 row, u32 column, const float (&x)[kPiece]) const {
    u32 largest = 0;
    unrolled<kPiece>([&](u32 k)
                         LOWP_LAMBDA { largest = lowp::max(largest, as<u32>(lowp::abs(x[k]))); });
    // The largest magnitude is below 2^22 units.
    const int exponent = lowp::max(static_cast<int>(largest >> 23) - 127 - 21, -126);
    const float unit = largest >= kInfinityBits ? kQuietNan : largest == 0 ? 0 : pow2(exponent);
    PieceWords digits[3] = {};
    i32 sums[2] = {};
    unrolled<kPiece>([&](u32 k) LOWP_LAMBDA {
      // The sum's last place is 1, so its low bits are the rounded value.
      constexpr float kAnchor = 0x1.8p23F;
      const u32 integer = as<u32>(lowp::fma(x[k], pow2(-exponent), kAnchor)) - as<u32>(kAnchor);
      sums[k / 16] = as<i32>(as<u32>(sums[k / 16]) + integer);
      // A digit of 128 or more is read as negative, so the digit above it must be one larger.
      const u32 bytes = (integer + 0x8080U) ^ 0x8080U;
      unrolled<3>([&](u32 d) LOWP_LAMBDA {
        digits[d][k / 4] |= (bytes >> 8 * (2 - d) & 255U) << k % 4 * 8;
      });
    });
    unrolled<3>([&](u32 d) LOWP_LAMBDA {
      store(quad(row, column, 2 * d), Quad(digits[d].lo));
      store(quad(row, column, 2 * d + 1), Quad(digits[d].hi));
    });
    const Facts facts{
        unit, largest == 0 ? 0 : 0x1p-126F, {to<float>(sums[0]) * unit, to<float>(sums[1]) * unit}};
    store(quad(row, column, kQuads - 1), __builtin_bit_cast(Quad, facts));
  }
};

/// The sum of the products of `Count` words of integers, from word `first` on, with a piece's
/// digits.
template <class Form, u32 Count>
LOWP_INLINE float times_digits(PieceWords integers, const PieceWords (&digits)[3], u32 first) {
  const auto add = [&](i32 sum, u32 d) LOWP_LAMBDA {
    return packed_products<typename Form::Integer, Count>(integers, digits[d], first, sum);
  };
  // Up to here, the whole sum fits 32 bits.
  if constexpr (lowp::max(Form::kHighest, -Form::kLowest) * 4 * Count < 500) {
    return to<float>(add(add(add(0, 0) * 256, 1) * 256, 2));
  } else {
    return lowp::fma(to<float>(add(0, 0)), 65536.0F, to<float>(add(add(0, 1) * 256, 2)));
  }
}

/// A piece of weights in the format `Form`.
template <class Form> struct IntegerPiece {
  static constexpr u32 kSubs = kPiece / Form::kStepSize;
  PieceWords integers;
  Affine<float> affine[kSubs];
};

/// Turns codes of 4 bits into their levels, two at a time, through a table in local memory. That is
/// half the instructions of any arithmetic.
class LevelPairs {
public:
  /// Entry `low | high << 4` has those two levels in its bytes 1 and 3, and the entry 256 on has
  /// them in its bytes 0 and 2.
  using Table = u32[512];

  /// The whole work-group must call this.
  LOWP_INLINE void fill(Table& table, const i8 (&levels)[16]) {
    table_ = table;
#pragma nounroll
    for (u32 k = local_id(); k < 256; k += group_items()) {
      const u32 both = (level_of(levels, k) & 255U) | (level_of(levels, k >> 4) & 255U) << 16;
      table[k] = both << 8;
      table[k + 256] = both;
    }
    barrier();
  }

  /// The levels of 16 bytes of codes. Each word has those of two bytes: first of their low nibbles,
  /// then of their high ones.
  LOWP_INLINE PieceWords of(Lanes<u32, 4> codes) const {
    return generate<PieceWords>([&](u32 k) LOWP_LAMBDA {
      const auto bytes = bytes_of<u8>(u32{codes[k / 2]});
      return table_[bytes[k % 2 * 2] + 256] | table_[bytes[k % 2 * 2 + 1]];
    });
  }

private:
  const u32* table_ = nullptr;
};

/// The base of a source whose `quick()` gives an IntegerPiece<Form>.
template <class Form> struct PackedSource {
  static constexpr u32 kSpan = kPiece;
  /// Rounding leaves an error of about 2 units in a sub-block's sum for each 1 in its largest
  /// integer. A result is sound if that makes an NMSE of at most 2^-29.
  static constexpr float kLargest = lowp::max(Form::kHighest, -Form::kLowest);
  static constexpr float kNoiseFactor = 4 * kLargest * kLargest * 0x1p29F;

  Digits<const u32> digits;
  /// False if the device has failed the self-check of its packed products. There are no digits
  /// then.
  bool has_digits;
  /// It is 0, but the compiler does not know that. Where that can tell that some bits of the
  /// integers are clear, it rewrites their products, and then no longer sees a dp4a in them.
  u32 zero;
  LevelPairs levels{};

  using Table = std::conditional_t<HasLevels<Form>, LevelPairs::Table, NoTable>;
  LOWP_INLINE void fill(Table& table) {
    if constexpr (HasLevels<Form>) {
      levels.fill(table, Form::kLevels);
    }
  }

  template <u32 B, class Source>
  LOWP_INLINE void add(const Source (&rows)[kTeamRows], u32 column, const RowsOfX& x,
                       Total (&totals)[B][kTeamRows]) const {
    constexpr u32 kSubs = IntegerPiece<Form>::kSubs;
    IntegerPiece<Form> pieces[] = {rows[0].quick(), rows[1].quick()};
    if constexpr (Form::kLowest >= 0) {
      unrolled<kTeamRows>([&](u32 r) LOWP_LAMBDA { pieces[r].integers ^= zero; });
    }
    unrolled<B>([&](u32 b) LOWP_LAMBDA {
      const auto quad = [&](u32 number) LOWP_LAMBDA {
        return load<4>(digits.quad(x.number(b), column, number));
      };
      const PieceWords own[] = {concatenate(quad(0), quad(1)), concatenate(quad(2), quad(3)),
                                concatenate(quad(4), quad(5))};
      const auto facts = __builtin_bit_cast(Digits<const u32>::Facts, quad(6));
      unrolled<kTeamRows>([&](u32 r) LOWP_LAMBDA {
        Total& total = totals[b][r];
        total.noise += facts.least_noise;
        unrolled<kSubs>([&](u32 sub) LOWP_LAMBDA {
          const Affine<float> by = pieces[r].affine[sub];
          const float factor = by.step * facts.unit;
          total.noise = lowp::fma(factor, factor, total.noise);
          total.sum = lowp::fma(times_digits<Form, 8 / kSubs>(pieces[r].integers, own, 4 * sub),
                                factor, total.sum);
          const float sum = kSubs == 1 ? facts.sums[0] + facts.sums[1] : facts.sums[sub];
          if constexpr (Form::kHasMins) {
            total.sum = lowp::fma(by.min, sum, total.sum);
          } else if constexpr (Form::kZero != 0) {
            total.sum = lowp::fma(by.step, sum * float{-Form::kZero}, total.sum);
          }
        });
      });
    });
  }
};

} // namespace lowp::linear

#define LOWP_DIGITS_ARGUMENTS LOWP_ROWS_IN(digits), lowp::u32 has_digits
#define LOWP_DIGITS {{LOWP_ROWS(lowp::u32, digits)}, has_digits != 0, has_digits >> 1}
