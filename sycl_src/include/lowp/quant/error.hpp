// The sums behind lp.error, in float32 alone.
#pragma once

#include <lowp/any_element.hpp>
#include <lowp/math.hpp>
#include <lowp/quant/walk.hpp>
#include <lowp/reader.hpp>

namespace lowp::quant {

/// A finite value beyond float32's range has an infinite `high` and a `low` of NaN.
template <class W> LOWP_INLINE auto split_float64(W codes) {
  const auto upper = to<u32>(codes >> 32);
  const auto lower = to<u32>(codes);
  const auto exponent = lowp::clamp(as<i32>((upper >> 20) & 0x7FFU) - 1023, -252, 254);
  const auto first = as<float>(as<u32>(pow2(exponent >> 1)) | (upper & kSignBit));
  const auto second = pow2(exponent - (exponent >> 1));
  const auto high = as<float>(((upper & 0xFFFFFU) << 3) | (lower >> 29) | as<u32>(1.0F));
  const auto low = to<float>(as<i32>(lower & 0x1FFFFFFFU)) * 0x1p-52F;
  using F = Like<float, W>;
  const F value = high * first * second;
  const auto is_finite = (upper & 0x7FF00000U) != 0x7FF00000U;
  const auto is_nan = !is_finite && ((upper & 0xFFFFFU) | lower) != 0U;
  const auto is_beyond = is_finite && lowp::abs(value) == kInfinity;
  return math::Pair<F>{is_nan ? F(kQuietNan) : value,
                       is_beyond ? F(kQuietNan) : low * first * second};
}

/// A dense array of float16, bfloat16, float32 or float64. Only the last has low parts.
struct Floats {
  const char* data;
  u32 word; ///< Format::unpack's argument

  template <class S> LOWP_INLINE math::Pair<Lanes<float, S::lanes>> load(S span) const {
    if (Format::unpack(word).width() == 64) {
      return split_float64(get(pointer_to<u64>(data), span));
    }
    const auto widened = [&]<class E>(E) LOWP_LAMBDA {
      return flat_reader<E>(pointer_to<typename E::Bits>(data)).read(span);
    };
    return {with_element(AnyValue(word), widened), 0};
  }
};

/// The sum of the squares, and the largest magnitude, of terms that are multiplied by 2^shift.
template <class F> struct Squares {
  using I = Like<i32, F>;
  F sum = 0;
  F lost = 0; ///< Kahan's compensation
  F largest = 0;
  F largest_difference = 0; ///< without its factor, and without a positive shift
  I shift = 0;

  /// Adds the term (a - b + rest) * factor, for a factor from 0 to 1. Scaling down comes first, so
  /// that the difference cannot overflow.
  LOWP_INLINE void add(F a, F b, F rest, F factor) {
    const F down = pow2(lowp::min(shift, 0));
    const F difference = (a * down - b * down) + rest * down;
    const F term = difference * (factor * pow2(lowp::max(shift, 0)));
    largest_difference = lowp::max(largest_difference, lowp::abs(difference));
    largest = lowp::max(largest, lowp::abs(term));
    const F addend = lowp::fma(term, term, -lost);
    const F total = sum + addend;
    lost = (total - sum) - addend;
    sum = total;
  }

  /// The shift that brings `largest` into [2^-54, 2^55], where 2^14 squares sum within range.
  LOWP_INLINE I needed_shift(bool across_lanes) const {
    // A difference that has overflowed counts even under the factor 0.
    const F own = largest_difference < kInfinity ? largest : largest_difference;
    const F top = across_lanes ? F(fold(own, Max())) : own;
    return top > 0x1p40F ? I(-84) : (top < 0x1p-40F && top > 0.0F ? I(95) : I(0));
  }
};

/// `out` has a row of `row_size` floats for each ErrorSum. An item fills one column of it, or one
/// for each of its lanes if the tile is by column. If `Weighted`, each element's terms are
/// multiplied by its entry of `factors`, the square root of its importance.
template <class Shape, bool Weighted>
LOWP_INLINE void measure(Tile tile, u32 team, u32 steps, float* out, u32 row_size, Floats reference,
                         Floats x, const u32* factors) {
  constexpr u32 N = is_cpu<Shape> ? kCpuLanes : kGpuErrorLanes;
  using F = Lanes<float, N>;
  const u32 column = tile.by_column ? item_id() * N : item_id();
  if (column >= row_size) {
    return;
  }
  const Walk<Shape, N> walk(tile, team, steps);
  Squares<F> signal;
  Squares<F> noise;
  F non_finite;
  F unlike = 0; ///< 1 if a non-finite place does not hold the same value in both arrays
  // Most data takes one pass. If that meets magnitudes whose squares would overflow or underflow,
  // a second pass sums them again, multiplied by a power of two.
#pragma nounroll
  for (bool shifted = false;; shifted = true) {
    non_finite = 0;
    walk.for_each([&](auto span) LOWP_LAMBDA {
      const auto r = reference.load(span);
      const auto v = x.load(span);
      const auto finite = lowp::abs(r.high) < kInfinity && lowp::abs(v.high) < kInfinity;
      const F wanted = finite ? r.high : F(0);
      F factor(1);
      if constexpr (Weighted) {
        factor = flat_reader<Float32>(factors).read(span);
      }
      signal.add(wanted, F(0), F(0), factor);
      noise.add(finite ? v.high : F(0), wanted, finite ? v.low - r.low : F(0), factor);
      non_finite += finite ? F(0) : F(1);
      const auto both_nan = r.high != r.high && v.high != v.high;
      unlike = finite || both_nan || (r.high == v.high && r.low == v.low) ? unlike : F(1);
    });
    const auto signal_shift = signal.needed_shift(!tile.by_column);
    const auto noise_shift = noise.needed_shift(!tile.by_column);
    if (shifted || !any((signal_shift | noise_shift) != 0)) {
      break;
    }
    signal = {.shift = signal_shift};
    noise = {.shift = noise_shift};
  }

  const auto report = [&](ErrorSum sum, F lanes, auto combine) LOWP_LAMBDA {
    float* place = out + static_cast<u64>(sum) * row_size + column;
    if (tile.by_column) {
      store(place, lanes);
    } else {
      *place = fold(lanes, combine);
    }
  };
  report(ErrorSum::signal, signal.sum, Plus());
  report(ErrorSum::signal_shift, to<float>(signal.shift), Max());
  report(ErrorSum::noise, noise.sum, Plus());
  report(ErrorSum::noise_shift, to<float>(noise.shift), Max());
  report(ErrorSum::largest, noise.largest_difference, Max());
  report(ErrorSum::non_finite, non_finite, Plus());
  report(ErrorSum::unlike, unlike, Max());
}

} // namespace lowp::quant
