// The weights of a product on the matrix units (see xmx_product.hpp). None is ever rounded.
#pragma once

#include <lowp/linear/by_columns.hpp>
#include <lowp/linear/xmx_activations.hpp>

#include <bit>

namespace lowp::linear {

/// A piece of one row, as two columns of B. A weight is its element of B times the step of its
/// sub-block, plus the offset of that.
template <class Type, u32 Subs, bool HasOffsets, int ReachUnit> struct Operands {
  using Element = Type;
  static constexpr u32 kSubs = Subs;
  static constexpr bool kHasOffsets = HasOffsets;
  static constexpr float kReachUnit = ReachUnit;
  xmx::Column columns[2];
  float steps[Subs];
  float offsets[Subs];
  /// No element of B times its step is larger than this times kReachUnit.
  float reach;
};

/// Integers of up to 6 bits become the top of a float16's mantissa, in a third of the instructions
/// of a conversion. That adds a bias, which the offset takes away again. It is downwards in every
/// other piece, so that the errors of truncated sums cancel where all activations have one sign.
template <class Form> LOWP_INLINE auto operands_of(const IntegerPiece<Form>& piece, u32 column) {
  constexpr bool kIsSigned = Form::kLowest < 0;
  constexpr int kBits = std::bit_width(u32{Form::kHighest}) + (kIsSigned ? 1 : 0);
  constexpr bool kIsBiased = kBits <= 6;
  Operands<Half, IntegerPiece<Form>::kSubs, kIsBiased || Form::kHasMins || Form::kZero != 0,
           2 << kBits>
      found;
  float bias = 0;
  if constexpr (kIsBiased) {
    constexpr u32 kBoth = 0x10001U, kMask = ((1U << kBits) - 1) << (10 - kBits);
    constexpr u32 kUp = (15 + kBits) << 10 | (kIsSigned ? 1 << 9 : 0), kDown = kUp ^ kMask ^ 0x8000;
    const bool is_down = is_biased_down(column);
    bias = (is_down ? 1 - (2 << kBits) : 1 << kBits) + (kIsSigned ? 1 << (kBits - 1) : 0);
    unrolled<16>([&](u32 j) LOWP_LAMBDA {
      const u32 word = piece.integers[j / 2];
      const u32 moved = j % 2 == 0 ? word << (10 - kBits) : word >> (kBits - 2);
      found.columns[j / 8][j % 8] =
          as<i32>((moved & kMask * kBoth) ^ (is_down ? kDown * kBoth : kUp * kBoth));
    });
  } else {
    unrolled<16>([&](u32 j) LOWP_LAMBDA {
      const auto bytes = bytes_of<typename Form::Integer>(u32{piece.integers[j / 2]});
      const Lanes<_Float16, 2> pair{to<_Float16>(bytes[j % 2]), to<_Float16>(bytes[j % 2 + 2])};
      found.columns[j / 8][j % 8] = __builtin_bit_cast(i32, pair);
    });
  }
  unrolled<IntegerPiece<Form>::kSubs>([&](u32 sub) LOWP_LAMBDA {
    const Affine<float> by = piece.affine[sub];
    found.steps[sub] = by.step;
    found.offsets[sub] = lowp::fma(by.step, -(bias + Form::kZero), Form::kHasMins ? by.min : -0.0F);
    found.reach = sub == 0 ? lowp::fabs(by.step) : lowp::fmax(found.reach, lowp::fabs(by.step));
  });
  return found;
}

/// 32 weights of the type Half or BFloat16, two in each word.
template <class Element> struct FloatPiece {
  u32 words[kPiece / 2];
  LOWP_INLINE float operator[](u32 k) const {
    return Element::decode(words[k / 2] >> k % 2 * 16 & 0xFFFFU);
  }
};

template <class Element>
LOWP_INLINE auto operands_of(const FloatPiece<Element>& piece, u32 /*column*/) {
  Operands<Element, 1, false, 1> found{{}, {1}, {}, 0};
  u32 bits = 0;
  unrolled<16>([&](u32 j) LOWP_LAMBDA {
    found.columns[j / 8][j % 8] = as<i32>(piece.words[j]);
    bits |= piece.words[j];
  });
  // This bound is loose, but matters only for rare activations, and saves 2 instructions a weight.
  found.reach =
      Element::decode(lowp::min((bits | bits >> 16) & 0x7FFFU, Element::format().max_code()));
  return found;
}

/// A source (see gpu.hpp) of such pieces. If `IsDense`, rows are whole pieces of adjacent weights,
/// and start on a word. Otherwise they may have any length and any strides.
template <class Element, bool IsDense> struct FloatPieceSource {
  using Bits = typename Element::Bits;
  StridedWeights<Element> weights;
  u32 columns;
  u32 column = 0;
  u32 stride = 0;

  LOWP_INLINE FloatPieceSource on(u32 r, u32 c, u32 by) const {
    FloatPieceSource moved{weights, columns, c, by};
    moved.weights.data += r * weights.row_stride;
    return moved;
  }
  LOWP_INLINE void advance() { column += stride; }

  /// Past the row's end, it repeats the last weight, which meets activations of zero.
  LOWP_INLINE FloatPiece<Element> quick() const {
    FloatPiece<Element> piece;
    if constexpr (IsDense) {
      unrolled<4>([&](u32 part) LOWP_LAMBDA {
        const auto four = load<4>(reinterpret_cast<const u32*>(weights.data + column) + 4 * part);
        unrolled<4>([&](u32 j) LOWP_LAMBDA { piece.words[4 * part + j] = four[j]; });
      });
    } else {
      i64 offset = column * weights.column_stride;
      unrolled<kPiece>([&](u32 k) LOWP_LAMBDA {
        const u32 code = weights.data[offset];
        piece.words[k / 2] = k % 2 == 0 ? code : piece.words[k / 2] | code << 16;
        offset += k + 1 < columns - column ? weights.column_stride : 0;
      });
    }
    return piece;
  }

  /// Past the row's end, it has zeros.
  LOWP_INLINE FloatPiece<Element> plain() const {
    FloatPiece<Element> piece = quick();
    unrolled<IsDense ? 0 : kPiece>([&](u32 k) LOWP_LAMBDA {
      piece.words[k / 2] &= column + k < columns ? ~0U : ~(0xFFFFU << k % 2 * 16);
    });
    return piece;
  }
};

} // namespace lowp::linear
