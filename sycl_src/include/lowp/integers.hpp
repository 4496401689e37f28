// Weights that are small integers, each times the step of its sub-block. Products read those much
// faster than floats.
#pragma once

#include <lowp/words.hpp>

namespace lowp {

/// A piece is 32 adjacent weights of a row. Its integers take a byte each.
inline constexpr u32 kPiece = 32;
using PieceWords = Lanes<u32, kPiece / 4>;

/// CPU: the most columns whose steps are decoded at once.
inline constexpr u32 kFillColumns = 2048;

/// The step of a sub-block, and its minimum in a format that has them.
template <class F> struct Affine {
  F step;
  F min = 0.0F;
};

/// What is known of a format whose integers go from `Lowest` to `Highest`, and whose weights are
/// (integer - Zero) * step. `StepSize` adjacent weights, 16 or 32, share a step.
template <int Lowest, int Highest, int Zero, u32 StepSize> struct Integers {
  static constexpr int kLowest = Lowest, kHighest = Highest, kZero = Zero;
  static constexpr u32 kStepSize = StepSize;
  static constexpr bool kHasMins = false;
  /// The type of an integer's byte.
  using Integer = std::conditional_t<(Lowest < 0), i8, u8>;
};

/// The same, for weights that are integer * step + min.
template <int Lowest, int Highest, u32 StepSize>
struct IntegersAndMins : Integers<Lowest, Highest, 0, StepSize> {
  static constexpr bool kHasMins = true;
};

/// The weights that `integers`, as floats, stand for in the format `Form`.
template <class Form, class F> LOWP_INLINE F weights_of(F integers, Affine<float> by) {
  if constexpr (Form::kHasMins) {
    return integers * by.step + by.min;
  } else {
    return (integers - float{Form::kZero}) * by.step;
  }
}

/// A format whose stored codes are not the integers, but indices into this table of 16 of them.
template <class Form>
concept HasLevels = requires { Form::kLevels; };

/// float4_e2m1's values, doubled. Code 8, which is -0, becomes +0.
inline constexpr i8 kDoubledE2m1[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};

template <u32 StepSize> struct DoubledE2m1 : Integers<-12, 12, 0, StepSize> {
  static constexpr auto& kLevels = kDoubledE2m1;
};

/// CPU: each of 16 bytes, all below 16, replaced by its level. This is one instruction.
LOWP_INLINE Lanes<i8, 16> levels_of(const i8 (&levels)[16], Lanes<u8, 16> codes) {
  return __spirv_ocl_shuffle(generate<Lanes<i8, 16>>([&](int k) { return levels[k]; }), codes);
}

/// The same for the bytes of 4, 8 or 16 words.
template <class U> LOWP_INLINE U levels_of_words(const i8 (&levels)[16], U codes) {
  if constexpr (lane_count<U> == 4) {
    return __builtin_bit_cast(U, levels_of(levels, bytes_of<u8>(codes)));
  } else {
    return concatenate(levels_of_words(levels, HalfOf<U>(codes.lo)),
                       levels_of_words(levels, HalfOf<U>(codes.hi)));
  }
}

/// GPU: one level, by selects and shifts, which are faster than a load.
LOWP_INLINE i32 level_of(const i8 (&levels)[16], u32 code) {
  const auto word = [&](int k) LOWP_LAMBDA {
    const auto byte = [&](int j) { return static_cast<u32>(static_cast<u8>(levels[4 * k + j])); };
    return byte(0) << 24 | byte(1) << 16 | byte(2) << 8 | byte(3);
  };
  const bool odd = (code & 4U) != 0;
  const u32 four = (code & 8U) != 0 ? (odd ? word(3) : word(2)) : (odd ? word(1) : word(0));
  return as<i32>(four << ((code & 3U) << 3)) >> 24;
}

} // namespace lowp
