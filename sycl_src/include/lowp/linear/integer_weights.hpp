// What the CPU's two products in 16-bit integers share: integer_dot.hpp and integer_tiles.hpp.
#pragma once

#include <lowp/integers.hpp>
#include <lowp/register_tile.hpp>

#include <concepts>

namespace lowp::linear {

/// The columns that are decoded at once.
inline constexpr u32 kStretch = 256;
/// The promise of the products.
inline constexpr float kMaxNmse = 1e-8F;

/// A matrix of small integers, as a CPU's products read it. For GEMV it may also have:
///
/// - `runs(stretch, column)`: a run of 16 integers from each member of a group.
/// - `kEvensFirst`: whether those runs are a member's even columns, and then its odd ones.
template <class T>
concept IntegerWeights = requires(const T weights, u32 row, u32 column, float* steps) {
  // Its Integers; whether a row is always whole stretches; and the bytes of one.
  typename T::Form;
  T::kWholeStretches;
  T::kStretchBytes;
  // A piece of the stretch that starts at an address.
  { weights.integers(weights.address(row, column), u32{}) } -> std::same_as<PieceWords>;
  // Stores the step and the minimum of each sub-block in a range of columns. It may overshoot by
  // up to 16 of each.
  weights.fill(row, column, column, steps, steps);
  // The format's ordinary reader.
  weights.reader;
};

/// How far apart the sub-blocks of a group are: 1, unless the format's layout suits 2 better.
template <class Form> inline constexpr u32 kSubsApart = 1;
template <class Form>
  requires requires { Form::kSubsApart; }
inline constexpr u32 kSubsApart<Form> = Form::kSubsApart;

/// The even and the odd bytes of words, each widened to 16 bits.
struct Widened {
  Pairs even;
  Pairs odd;
};

/// Of two pieces, side by side. `Integer` is i8 or u8.
template <class Integer> LOWP_INLINE Widened widened(PieceWords first, PieceWords second) {
  using Shorts = Lanes<std::conditional_t<std::is_signed_v<Integer>, i16, u16>, 16>;
  const auto high_bytes = [&](u16 raised) LOWP_LAMBDA {
    const auto of = [&](PieceWords piece) LOWP_LAMBDA {
      const Lanes<u16, 16> pairs = __builtin_bit_cast(Lanes<u16, 16>, piece) << raised;
      return __builtin_bit_cast(PieceWords, __builtin_bit_cast(Shorts, pairs) >> 8);
    };
    return concatenate(of(first), of(second));
  };
  return {high_bytes(8), high_bytes(0)};
}

template <class Integer> LOWP_INLINE Widened widened(Pairs bytes) {
  if constexpr (std::is_signed_v<Integer>) {
    return widened<Integer>(bytes.lo, bytes.hi);
  } else {
    // These merge with the shifts and masks that took the bytes out of their planes.
    return {bytes & 0x00FF00FFU, bytes >> 8 & 0x00FF00FFU};
  }
}

/// x / unit, rounded to an integer of at most 15 bits and a sign.
struct InUnits {
  Lanes<float, kCpuLanes> values;
  Lanes<u32, kCpuLanes> in_low_halves;

  LOWP_INLINE InUnits(Lanes<float, kCpuLanes> x, Lanes<float, kCpuLanes> inverse_unit) {
    // The sum's last place is 1, so its low bits are the rounded value.
    constexpr float kAnchor = 0x1.8p23F;
    const auto anchored = lowp::fma(x, inverse_unit, kAnchor);
    values = anchored - kAnchor;
    in_low_halves = as<u32>(anchored);
  }
};

/// The errors of rounding a row of x, in lanes.
struct RoundingErrors {
  Lanes<float, kCpuLanes> sum = 0;
  Lanes<float, kCpuLanes> squares = 0;

  LOWP_INLINE void add(Lanes<float, kCpuLanes> error) {
    sum += error;
    squares = lowp::fma(error, error, squares);
  }

  LOWP_INLINE float energy() const { return fold(squares, Plus()); }

  /// A factor for the noise. Errors that lean one way, as those of many equal values do, add up
  /// instead of cancelling where the weights have one sign too. Chance makes them lean far enough
  /// to count once in 100,000 rows.
  LOWP_INLINE float coherence() const {
    const float lean = fold(sum, Plus()) * fold(sum, Plus());
    return lean > 20 * energy() ? lean / energy() : 1.0F;
  }
};

/// The true noise in some results passes this many times the expected one only once in 100,000: 1.9
/// for 64 independent results, 3.3 for 16, and 19 for one. That fits the chi-squared distribution.
///
/// `concentration` is the sum of the squares of each result's share in the noise, and `alike` is
/// the results' squared mean over their mean square. Results that are all alike count as one.
LOWP_INLINE float noise_margin(float concentration, float alike) {
  const float inverse_count = lowp::max(concentration, alike * alike * alike * alike);
  return 1 + 6 * lowp::sqrt(inverse_count) + 12 * inverse_count;
}

} // namespace lowp::linear
