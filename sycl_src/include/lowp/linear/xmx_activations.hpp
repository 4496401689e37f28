// The activations of a product on the matrix units (see xmx_product.hpp), and the launch that
// prepares them.
//
// Each row of x is multiplied by the power of two that brings its largest magnitude just under
// 2^15, and is then split into one to three terms of the weights' 16-bit type. Each term is a row
// of A.
#pragma once

#include <lowp/linear/half_tiles.hpp>
#include <lowp/linear/packed.hpp>
#include <lowp/xmx.hpp>

/// `term_rows` is the number of rows in each panel of `terms`. With `is_sorted`, the rows are pairs
/// of a token and an expert, in the order that `route_experts` has given them.
#define LOWP_TERMS_ARGUMENTS                                                                       \
  LOWP_OUT(terms), LOWP_OUT(term_sums), LOWP_OUT(row_facts), lowp::u32 term_rows,                  \
      lowp::u32 term_count, LOWP_SORTED_ARGUMENTS
#define LOWP_TERMS                                                                                 \
  lowp::linear::Terms {                                                                            \
    LOWP_AT(char, terms), LOWP_AT(char, term_sums), LOWP_AT(lowp::linear::RowFacts, row_facts),    \
        term_rows, term_count, LOWP_SORTED                                                         \
  }

namespace lowp::linear {

/// Each term counts this much of the one before it, which keeps it in the range of float16.
inline constexpr float kNextTerm = 0x1p-11F;

/// Whether the piece at `column` has its integers biased downwards; see `operands_of`.
LOWP_INLINE bool is_biased_down(u32 column) { return column / kPiece % 2 != 0; }

/// What the judging of a row's results needs. All but the factor are of the scaled row.
struct RowFacts {
  /// It undoes the scaling.
  float factor;
  /// The sum of the magnitudes that were too small for the terms to hold.
  float lost;
  /// If every weight of a piece were 1, truncating its sums could leave an error e. These are the
  /// sum of e^2 over all pieces, and the root of the sum of e^4.
  float squares;
  float fourths;
};

struct Terms {
  /// Both are in Panels.
  char* words;
  char* sums;
  RowFacts* facts;
  u32 rows;
  u32 count;
  SortedRows order;

  // Where a row of the product lies in the result, and in x.
};

/// Sixteen columns of the terms, from some row on. It keeps offsets, since a pointer that moved
/// would cost Arc 64-bit addresses.
class Panel {
public:
  LOWP_INLINE Panel(const Terms& terms, u32 column, u32 row)
      : terms_(terms), into_words_(row * kWordBytes), into_sums_(row * 4) {
    advance(column);
  }

  LOWP_INLINE void advance(u32 columns) {
    into_words_ += columns / xmx::kDepth * terms_.rows * kWordBytes;
    into_sums_ += columns / xmx::kDepth * terms_.rows * 8;
  }

  /// Eight for each row.
  LOWP_INLINE u32* words() const { return pointer_to<u32>(terms_.words + into_words_); }
  /// For each row, its sum over the `Size` columns that start here: 16, or in every other panel 32.
  template <u32 Size> LOWP_INLINE float* sums() const {
    return pointer_to<float>(terms_.sums + into_sums_) + (Size == kPiece ? 0 : terms_.rows);
  }

private:
  static constexpr u32 kWordBytes = 4 * xmx::kWords;
  const Terms& terms_;
  u32 into_words_;
  u32 into_sums_;
};

/// Calls f(k, value) for the piece of x that starts at `column`. Past the row's `end` it is zeros.
template <class F>
LOWP_INLINE void for_each_in_piece(Values<const char> x, u32 row, u32 column, u32 end, F f) {
  unrolled<kPiece / 8>([&](u32 part) LOWP_LAMBDA {
    const u32 first = column + 8 * part;
    const auto count = static_cast<int>(lowp::min(end - lowp::min(first, end), 8U));
    const auto values = x.load(Span<8, Access::checked>{row, first, count});
    unrolled<8>([&](u32 k) LOWP_LAMBDA { f(8 * part + k, float{values[k]}); });
  });
}

/// Makes the terms of a row, in a work-group whose items each take whole pieces.
template <class Element> class TermsOfRow {
public:
  LOWP_INLINE TermsOfRow(Terms terms, DigitOrder order)
      : terms_(terms), order_(order), row_(static_cast<u32>(this_item().get_group(0))) {}

  LOWP_INLINE void make(Values<const char> x, u32 columns) {
    TeamSlots& slots = *local_memory<TeamSlots>();
    const auto for_each_piece = [&](auto f) LOWP_LAMBDA {
#pragma nounroll
      for (u32 column = local_id() * kPiece; column < columns; column += group_items() * kPiece) {
        float piece[kPiece];
        for_each_in_piece(x, terms_.order.of_x(row_), column, columns,
                          [&](u32 k, float value) LOWP_LAMBDA { piece[k] = value; });
        f(column, piece);
      }
    };
    const int exponent = half_range_exponent(slots, [&](auto f) LOWP_LAMBDA {
      for_each_piece([&](u32 /*column*/, const auto& piece) LOWP_LAMBDA {
        unrolled<kPiece>([&](u32 k) LOWP_LAMBDA { f(piece[k]); });
      });
    });
    for_each_piece([&](u32 column, auto& piece) LOWP_LAMBDA {
      put_in_order(order_, piece);
      split(column, piece, pow2(-exponent));
    });
    const auto total = [&](float own)
                           LOWP_LAMBDA { return fold_team(slots, group_items(), own, Plus()); };
    const float squares = total(squares_);
    const float drift = total(drift_);
    const float coherence = squares > 0 ? 1 + drift * drift / squares : 1.0F;
    const RowFacts facts{pow2(exponent), total(lost_), squares * coherence,
                         lowp::sqrt(total(fourths_)) * coherence};
    if (local_id() == 0) {
      terms_.facts[row_] = facts;
    }
  }

private:
  /// The mean error of a truncated float32, relative to its value.
  static constexpr float kTruncation = 0.72F * 0x1p-24F;

  LOWP_INLINE void split(u32 column, float (&rest)[kPiece], float scale) {
    unrolled<kPiece>([&](u32 k) LOWP_LAMBDA {
      const float scaled = rest[k] * scale;
      // A value that the scaling takes to zero must still count as lost.
      lost_ += scaled == 0 && rest[k] != 0 ? 0x1p-126F : 0.0F;
      rest[k] = scaled;
    });
    float weight = 1;
#pragma nounroll
    for (u32 term = 0; term < terms_.count; ++term, weight *= kNextTerm) {
      float held[kPiece];
      u32 codes[kPiece];
      unrolled<kPiece>([&](u32 k) LOWP_LAMBDA {
        // No term is subnormal, so it does not matter whether a device flushes those.
        const bool is_tiny = lowp::abs(rest[k]) < pow2(Element::format().min_exponent());
        codes[k] = is_tiny ? 0 : encode(Element(), rest[k]);
        held[k] = Element::decode(codes[k]);
        lost_ += is_tiny && term + 1 == terms_.count ? lowp::abs(rest[k]) * weight : 0.0F;
        rest[k] = (rest[k] - held[k]) * (1 / kNextTerm);
      });
      store_term(column, row_ * terms_.count + term, codes, held, weight);
    }
  }

  /// A word of weights has its even bytes in one word of B and its odd ones in the next, so each
  /// four activations are stored in the order 0, 2, 1, 3.
  LOWP_INLINE void store_term(u32 column, u32 row, const u32 (&codes)[kPiece],
                              const float (&held)[kPiece], float weight) {
    float sum = 0;
    float error = 0;
    unrolled<2>([&](u32 half) LOWP_LAMBDA {
      float of_half = 0;
      const auto words = generate<Lanes<u32, xmx::kWords>>([&](u32 j) LOWP_LAMBDA {
        const u32 k = half * xmx::kDepth + j / 2 * 4 + j % 2;
        // The hardware adds two products at a time to its sum.
        sum += held[k] + held[k + 2];
        of_half += held[k] + held[k + 2];
        error += lowp::abs(sum) + lowp::abs(held[k]) + lowp::abs(held[k + 2]);
        drift_ += sum * weight * (is_biased_down(column) ? -kTruncation : kTruncation);
        return codes[k] | codes[k + 2] << 16;
      });
      const Panel panel(terms_, column + half * xmx::kDepth, row);
      store(panel.words(), words);
      *panel.sums<xmx::kDepth>() = of_half;
    });
    *Panel(terms_, column, row).sums<kPiece>() = sum;
    const float square = (error * weight * kTruncation) * (error * weight * kTruncation);
    squares_ += square;
    fourths_ = lowp::fma(square, square, fourths_);
  }

  Terms terms_;
  DigitOrder order_;
  u32 row_;
  float lost_ = 0;
  float squares_ = 0;
  float fourths_ = 0;
  /// The sum of the errors with their signs. It is large where they do not cancel between pieces.
  float drift_ = 0;
};

} // namespace lowp::linear
