// The angles of rope: position * frequency / factor, carried in two floats, since one would be
// wrong by 0.06 radians at position 2^20. The error is about 2^-46 of the angle.
#pragma once

#include <lowp/math.hpp>
#include <lowp/row_ops/grid.hpp>
#include <lowp/unroll.hpp>

namespace lowp::row_ops {

/// The position of each token: integers of any type, or with a `word` of 0, first + token * stride.
struct Positions {
  const char* data;
  i64 stride;
  i64 sequence_stride;
  u32 word;
  i64 first;

  LOWP_INLINE math::Pair<float> operator[](RowIndex head) const {
    const i64 offset = head.middle * stride + head.outer * sequence_stride;
    const i64 position = word == 0 ? first + offset : stored(offset);
    // The limit keeps the conversion back within range.
    const float high = lowp::min(static_cast<float>(position), 0x1p62F);
    return {high, static_cast<float>(position - static_cast<i64>(high))};
  }

private:
  LOWP_INLINE i64 stored(i64 index) const {
    const Format format = Format::unpack(word);
    const int width = format.mantissa_bits;
    const u64 code = width == 64   ? pointer_to<u64>(data)[index]
                     : width == 32 ? pointer_to<u32>(data)[index]
                     : width == 16 ? pointer_to<u16>(data)[index]
                                   : pointer_to<u8>(data)[index];
    const u64 at_top = code << (64 - width);
    return format.kind == Kind::signed_int ? static_cast<i64>(at_top) >> (64 - width)
                                           : static_cast<i64>(at_top >> (64 - width));
  }
};

template <class F> struct Rotation {
  F cos;
  F sin;
};

/// The rotation by position * frequency quarter turns.
template <class F>
LOWP_INLINE Rotation<F> rotation(math::Pair<float> position, math::Pair<F> frequency) {
  const math::Pair<F> angle = math::exact_product(frequency.high, F(position.high));
  const F low =
      lowp::fma(frequency.low, position.high, lowp::fma(frequency.high, position.low, angle.low));
  // Whole turns leave each part exactly. What is left is a number of quadrants, and r.
  const auto within_a_turn = [](F part) LOWP_LAMBDA {
    return lowp::fma(lowp::rint(part * 0.25F), -4.0F, part);
  };
  const F head = within_a_turn(angle.high);
  const F tail = within_a_turn(low);
  constexpr float kShifter = 0x1.8p23F;
  const F shifted = (head + tail) + kShifter;
  const F r = (head - (shifted - kShifter)) + tail;
  const auto quadrant = as<u32>(shifted);
  // The sine and cosine of r * pi / 2, for |r| <= 0.5. Errors 2^-24.5 and 2^-26.4.
  const F s = r * r;
  const F odd =
      r * math::polynomial(s, 0x1.921fb6p0F, -0x1.4abbb8p-1F, 0x1.465e92p-4F, -0x1.2d92f2p-8F);
  const F even =
      math::polynomial(s, 1.0F, -0x1.3bd3ccp0F, 0x1.03c1dep-2F, -0x1.55c5ep-6F, 0x1.d9d56ep-11F);
  const auto sine = [&](auto quadrants) LOWP_LAMBDA {
    return as<float>(as<u32>((quadrants & 1U) != 0U ? even : odd) ^ ((quadrants & 2U) << 30));
  };
  return {sine(quadrant + 1U), sine(quadrant)};
}

/// The frequency of each pair, in quarter turns for each position.
struct Frequencies {
  /// `pairs` high parts, then as many low parts.
  const float* table;
  u32 pairs;
  Optional<AnyValue> factors;
  /// What YaRN multiplies the turned pairs by.
  float magnitude;

  /// The rotations of a span of pairs.
  template <class Shape, class S>
  LOWP_INLINE Rotation<Lanes<float, S::lanes>> at(math::Pair<float> position, S span) const {
    using V = Lanes<float, S::lanes>;
    const Source<Float32> highs{reinterpret_cast<const char*>(table), {}, Float32()};
    const Source<Float32> lows{reinterpret_cast<const char*>(table + pairs), {}, Float32()};
    V high = highs.load<Shape>(span);
    V low = lows.load<Shape>(span);
    if (factors.is_given()) {
      // An infinite factor stops the rotation, and must not make NaN of the remainder.
      const auto finite = [](auto f) LOWP_LAMBDA { return lowp::clamp(f, -0x1p126F, 0x1p126F); };
      const V factor = lanewise<Shape>(finite, factors.load<Shape>(span));
      const auto divide = [](auto n, auto d) LOWP_LAMBDA { return math::divide(n, d); };
      const V quotient = lanewise<Shape>(divide, high, factor);
      low = lanewise<Shape>(divide, lowp::fma(-quotient, factor, high) + low, factor);
      high = quotient;
    }
    if constexpr (is_cpu<Shape>) {
      const auto result = rotation<V>(position, {high, low});
      return {result.cos * magnitude, result.sin * magnitude};
    } else {
      Rotation<V> result;
      unrolled<S::lanes>([&](int k) LOWP_LAMBDA {
        const auto one = rotation<float>(position, {high[k], low[k]});
        result.cos[k] = one.cos * magnitude;
        result.sin[k] = one.sin * magnitude;
      });
      return result;
    }
  }
};

} // namespace lowp::row_ops
