// The CPU's Dot (see cpu.hpp) for weights that are small integers (lowp/integers.hpp).
//
// Every four activations become 16-bit integers under one unit, which gives the largest of them 15
// bits. One instruction then multiplies 16 of them with 16 weights, and adds neighbours into 32
// bits. A piece takes two, for its even and its odd places, and those sums are exact. A format's
// zero or minimum enters through the sum of each sub-block's activations.
//
// Rounding the activations leaves noise in a result. Its expected square is bounded along with the
// sum, and results for which it is too large are made again in float32.
//
// `Weights` has
//
//   Form                           its Integers
//   kWholeStretches                whether a row is always a multiple of 256
//   kStretchBytes                  the size of 256 weights
//   kStreams                       see cpu.hpp
//   address(row, column)
//   integers(address, j)           the j-th piece of the stretch that starts there
//   fill(row, first, end, steps, mins)   for each sub-block
//   reader                         the format's ordinary reader
#pragma once

#include <lowp/integers.hpp>
#include <lowp/linear/cpu.hpp>

namespace lowp::linear {

/// The columns that one turn of the inner loop takes.
inline constexpr u32 kStretch = 256;

using Shorts = Lanes<i16, 16>;
using Eight = Lanes<float, 8>;

/// The numbers at the even and at the odd places of a piece.
struct Piece {
  Shorts even;
  Shorts odd;
};

/// A piece from 32 bytes, of the type i8 or u8.
template <class Integer> LOWP_INLINE Piece piece_of(PieceWords bytes) {
  const auto pairs = __builtin_bit_cast(Lanes<u16, 16>, bytes);
  if constexpr (std::is_signed_v<Integer>) {
    return {as<i16>(pairs << 8) >> 8, as<i16>(pairs) >> 8};
  } else {
    return {as<i16>(pairs & 255), as<i16>(pairs >> 8)};
  }
}

/// Lane j is the sum of the piece's products 4j to 4j + 3.
LOWP_INLINE Lanes<i32, 8> dot_product(Piece a, Piece b) {
  const auto even = to<i32>(a.even) * to<i32>(b.even);
  const auto odd = to<i32>(a.odd) * to<i32>(b.odd);
  return (even.even + even.odd) + (odd.even + odd.odd);
}

/// 256 activations as integers, for weights whose sub-blocks have `StepSize` of them.
template <u32 StepSize> struct Stretch {
  Piece pieces[kStretch / kPiece];
  /// An activation is its integer times the lane of `units` that `dot_product` adds it to.
  Eight units[kStretch / kPiece];
  /// For each sub-block: the sum of its rounded activations, and that of their squared errors.
  float sums[kStretch / StepSize];
  float errors[kStretch / StepSize];

  /// Takes the j-th piece from two halves.
  LOWP_INLINE void set(u32 j, Lanes<float, 16> low, Lanes<float, 16> high) {
    using F = Lanes<float, 16>;
    const F even = concatenate(Eight(low.even), Eight(high.even));
    const F odd = concatenate(Eight(low.odd), Eight(high.odd));
    // As integers, magnitudes keep their order, and infinity and NaN come last. Either makes the
    // unit, and so the results, not finite. What is too small for a unit is all error.
    const auto pairs = lowp::max(as<i32>(lowp::abs(even)), as<i32>(lowp::abs(odd)));
    const Eight largest = as<float>(lowp::max(Lanes<i32, 8>(pairs.even), Lanes<i32, 8>(pairs.odd)));
    const auto is_tiny = largest < 0x1p-80F;
    units[j] = is_tiny ? Eight(0) : largest * (1.0F / 32767);
    const Eight inverse = is_tiny ? Eight(0) : 1.0F / units[j];

    F sum(0);
    F error(0);
    const auto integers = [&](F x) LOWP_LAMBDA {
      // The sum's last place is 1, so its low bits are the rounded value.
      constexpr float kAnchor = 0x1.8p23F;
      const F anchored = lowp::fma(x, inverse.s0011223344556677, kAnchor);
      const F rounded = (anchored - kAnchor) * units[j].s0011223344556677;
      // Where a zero or a minimum cancels the products, float32's own rounding counts too.
      const F off = lowp::fma(lowp::abs(x), 0x1p-21F, lowp::abs(x - rounded));
      sum += rounded;
      error = lowp::fma(off, off, error);
      return to<i16>(as<i32>(anchored));
    };
    pieces[j] = {integers(even), integers(odd)};
    const auto keep = [&](float* totals, F terms) LOWP_LAMBDA {
      if constexpr (StepSize == kPiece) {
        totals[j] = fold(terms, Plus());
      } else {
        totals[2 * j] = fold(Eight(terms.lo), Plus());
        totals[2 * j + 1] = fold(Eight(terms.hi), Plus());
      }
    };
    keep(sums, sum);
    keep(errors, error);
  }
};

template <class Weights> struct IntegerDot {
  using Form = typename Weights::Form;
  static constexpr u32 kSlab = 2048, kStreams = Weights::kStreams;
  static constexpr u32 kStepSize = Form::kStepSize;
  Weights weights;

  template <u32 B, u32 Columns> struct Window {
    static constexpr u32 kRows = B;
    Stretch<kStepSize> stretches[Columns / kStretch][B];

    /// Activations from `end` on count as zeros.
    LOWP_INLINE void fill(Values<const char> source, u32 b, u32 x_row, u32 first, u32 end) {
#pragma nounroll
      for (u32 c = 0; c < ceil_div(end - first, kStretch) * kStretch; c += kPiece) {
        Lanes<float, 16> halves[2] = {};
        if (c < end - first) {
          unrolled<2>([&](u32 h) LOWP_LAMBDA {
            halves[h] = source.load(Span<16, Access::whole>{x_row, first + c + 16 * h, 16});
          });
        }
        stretches[c / kStretch][b].set(c % kStretch / kPiece, halves[0], halves[1]);
      }
    }
  };

  template <u32 R, class W, u32 B = W::kRows>
  LOWP_INLINE void add(const W& window, u32 start, Streams rows, u32 first, u32 end,
                       Total (*totals)[B]) const {
    constexpr u32 kBytes = Weights::kStretchBytes;
    constexpr u32 kSubs = kStretch / kStepSize;
    // Several rows of x take long enough for one request to serve a whole slab of a later row.
    if constexpr (B > 1) {
      prefetch(weights.address(rows[0] + 2, first), 0, kBytes * (kSlab / kStretch));
    }
    // A step is cheaper to copy into all lanes from memory than from a register. The arrays have
    // room for a store to overshoot.
    alignas(32) float steps[R][kSlab / kStepSize + 16];
    alignas(32) float mins[R][kSlab / kStepSize + 16];
#pragma nounroll
    for (u32 r = 0; r < R; ++r) {
      weights.fill(rows[r], first, end, steps[r], mins[r]);
      if (!Weights::kWholeStretches && (end - first) % kStretch != 0) {
        store(steps[r] + (end - first) / kStepSize, Lanes<float, 16>(0));
        store(mins[r] + (end - first) / kStepSize, Lanes<float, 16>(0));
      }
    }

    // An index k stands for the row k / B of the weights, and the row k % B of x.
    Eight sums[R * B] = {};
    Eight noise[R * B] = {};
#pragma nounroll
    for (u32 column = first; column < end; column += kStretch) {
      // With one row of x, a long request would stall until most of it had arrived.
      constexpr u32 kBatch = kBytes < 100 ? 4 : kBytes < 200 ? 2 : 1;
      if (B == 1 && column / kStretch % kBatch == 0) {
        // The next slab's steps are all read at its start.
        constexpr u32 kAhead = kBytes * (kSlab / kStretch) + (R == 1 ? 3072 : 1536);
        unrolled<R>([&](int r) LOWP_LAMBDA {
          prefetch(weights.address(rows[r], column), kAhead, kBatch * kBytes);
        });
      }
      const auto* const x = window.stretches[(column - start) / kStretch];
      const u32 sub = (column - first) / kStepSize;
      Eight lanes[R * B] = {};
      unrolled<kSubs / 8 * R>([&](u32 i) LOWP_LAMBDA {
        const u32 r = i % R;
        const u32 at = i / R * 8;
        const Eight step = load<8>(steps[r] + sub + at);
        Eight offset = step * float{-Form::kZero};
        Eight square = step * step;
        if constexpr (Form::kHasMins) {
          offset = load<8>(mins[r] + sub + at);
          const Eight centre = lowp::fma(offset, 1 / kReach, step * (kCentre / kReach));
          square = lowp::fma(centre, centre, square);
        }
        unrolled<B>([&](u32 b) LOWP_LAMBDA {
          noise[r * B + b] = lowp::fma(square, load<8>(x[b].errors + at), noise[r * B + b]);
          if constexpr (Form::kHasMins || Form::kZero != 0) {
            lanes[r * B + b] = lowp::fma(offset, load<8>(x[b].sums + at), lanes[r * B + b]);
          }
        });
      });
      const auto add_piece = [&](u32 j) LOWP_LAMBDA {
        unrolled<R>([&](int r) LOWP_LAMBDA {
          const Piece integers = weights.integers(weights.address(rows[r], column), j);
          const Eight step = step_of(steps[r] + sub, j);
          unrolled<B>([&](int b) LOWP_LAMBDA {
            Eight& own = lanes[r * B + b];
            const Eight products = to<float>(dot_product(integers, x[b].pieces[j]));
            own = lowp::fma(products * x[b].units[j], step, own);
          });
        });
      };
      if (Weights::kWholeStretches || column + kStretch <= end) {
        unrolled<kStretch / kPiece>(add_piece);
      } else {
#pragma nounroll
        for (u32 j = 0; j < (end - column) / kPiece; ++j) {
          add_piece(j);
        }
      }
      unrolled<R * B>([&](int k) LOWP_LAMBDA { sums[k] += lanes[k]; });
    }
    unrolled<R * B>([&](int k) LOWP_LAMBDA {
      totals[k / B * rows.apart][k % B].sum += fold(sums[k], Plus());
      totals[k / B * rows.apart][k % B].noise += fold(noise[k], Plus());
    });
  }

  /// Up to kCpuLanes results are judged together, since a single one may be near zero by chance.
  /// One that is not finite is made again in any case. That tells infinity from NaN, and gets past
  /// an overflow that came only from the size of the integers.
  template <u32 B>
  LOWP_INLINE void mend(const Product& product, u32 x_row, u32 row, u32 rows, Total (*totals)[B],
                        u32 b) const {
    const auto is_finite = [&](u32 r)
                               LOWP_LAMBDA { return lowp::abs(totals[r][b].sum) < kInfinity; };
    float signal = 0;
    float noise = 0;
#pragma nounroll
    for (u32 r = 0; r < rows; ++r) {
      signal += is_finite(r) ? totals[r][b].sum * totals[r][b].sum : 0;
      noise += is_finite(r) ? totals[r][b].noise : 0;
    }
    // Outside these limits the squares say nothing.
    const bool is_sound =
        signal > 0x1p-80F && signal < kInfinity && noise * (kReach * kReach) <= kMaxNmse * signal;
#pragma nounroll
    for (u32 r = 0; r < rows; ++r) {
      if (!is_sound || !is_finite(r)) [[unlikely]] {
        Lanes<float, 16> lanes(0);
        weights.reader.for_each(
            row + r, 0, product.weights.columns, [&](auto span, auto w) LOWP_LAMBDA {
              lanes = lowp::fma(w, product.x.load(Span<16, Access::whole>{x_row, span.column, 16}),
                                lanes);
            });
        totals[r][b].sum = fold(lanes, Plus());
      }
    }
  }

private:
  /// The promise of the products.
  static constexpr float kMaxNmse = 1e-8F;
  /// No integer is further than kReach from kCentre.
  static constexpr float kCentre =
      Form::kHasMins ? (Form::kLowest + Form::kHighest) / 2.0F : Form::kZero;
  static constexpr float kReach = lowp::max(kCentre - Form::kLowest, Form::kHighest - kCentre);

  LOWP_INLINE static Eight step_of(const float* steps, u32 piece) {
    if constexpr (kStepSize == kPiece) {
      return steps[piece];
    } else {
      return concatenate(Lanes<float, 4>(steps[2 * piece]), Lanes<float, 4>(steps[2 * piece + 1]));
    }
  }
};

} // namespace lowp::linear
