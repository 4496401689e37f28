// The sums behind lp.error, in float32 alone.
#pragma once

#include <lowp/element.hpp>
#include <lowp/lane_math.hpp>
#include <lowp/quant/walk.hpp>

namespace lowp::quant {

/// The value high + low. Only a float64 has a low part.
template <class F> struct TwoFloats {
  F high;
  F low;
};

/// Beyond float32's range, `high` is infinite.
template <class W> LOWP_INLINE auto split_float64(W codes) {
  const auto upper = to<u32>(codes >> 32);
  const auto lower = to<u32>(codes);
  const auto exponent = lowp::clamp(as<i32>((upper >> 20) & 0x7FFU) - 1023, -252, 254);
  const auto first = as<float>(as<u32>(pow2(exponent >> 1)) | (upper & kSignBit));
  const auto second = pow2(exponent - (exponent >> 1));
  const auto high = as<float>(((upper & 0xFFFFFU) << 3) | (lower >> 29) | as<u32>(1.0F));
  const auto low = to<float>(as<i32>(lower & 0x1FFFFFFFU)) * 0x1p-52F;
  return TwoFloats<Like<float, W>>{high * first * second, low * first * second};
}

/// A dense array of float16, bfloat16, float32 or float64.
struct Floats {
  const char* data;
  Format format;

  template <class S> LOWP_INLINE TwoFloats<Lanes<float, S::lanes>> load(S span) const {
    if (format.width() == 32) {
      return {as<float>(get(pointer_to<u32>(data), span)), 0};
    }
    if (format.width() == 64) {
      return split_float64(get(pointer_to<u64>(data), span));
    }
    const auto codes = get(pointer_to<u16>(data), span);
    return {format.exponent_bits == 8 ? BFloat16::decode(codes) : SoftHalf::decode(codes), 0};
  }
};

/// The sum of the squares, and the largest magnitude, of terms that are multiplied by 2^shift.
template <class F> struct Squares {
  using I = Like<i32, F>;
  F sum = 0;
  F lost = 0; ///< Kahan's compensation
  F largest = 0;
  I shift = 0;

  /// Adds the term a - b + rest. Scaling down comes first, so that the difference cannot overflow.
  LOWP_INLINE void add(F a, F b, F rest) {
    const F down = pow2(lowp::min(shift, 0));
    const F term = ((a * down - b * down) + rest * down) * pow2(lowp::max(shift, 0));
    largest = lowp::max(largest, lowp::abs(term));
    const F addend = lowp::fma(term, term, -lost);
    const F total = sum + addend;
    lost = (total - sum) - addend;
    sum = total;
  }

  /// The shift that brings `largest` into [2^-54, 2^55], where 2^14 squares sum within range.
  LOWP_INLINE I needed_shift(bool across_lanes) const {
    const F top =
        across_lanes ? F(fold(largest, [](auto a, auto b) { return lowp::max(a, b); })) : largest;
    return top > 0x1p40F ? I(-84) : (top < 0x1p-40F && top > 0.0F ? I(95) : I(0));
  }
};

/// The planes of the output, which has a column for each item, or by column for each lane.
enum Plane : u8 { kSignal, kSignalShift, kNoise, kNoiseShift, kLargest, kNonFinite };

template <class Shape>
LOWP_INLINE void measure(Tile tile, u32 team, u32 steps, float* out, u32 plane_size,
                         Floats reference, Floats x) {
  // More lanes of all these sums would not fit a GPU's registers.
  constexpr u32 N = is_cpu<Shape> ? 16 : 2;
  using F = Lanes<float, N>;
  const u32 column = tile.by_column ? item_id() * N : item_id();
  if (column >= plane_size) {
    return;
  }
  const Walk<Shape, N> walk(tile, team, steps);
  Squares<F> signal;
  Squares<F> noise;
  F non_finite;
  // Ordinary data takes one pass. That also finds the shifts for a second, if it is not ordinary.
#pragma nounroll
  for (bool shifted = false;; shifted = true) {
    non_finite = 0;
    walk.for_each([&](auto span) LOWP_LAMBDA {
      const auto r = reference.load(span);
      const auto v = x.load(span);
      const auto finite = lowp::abs(r.high) < kInfinity && lowp::abs(v.high) < kInfinity;
      const F wanted = finite ? r.high : F(0);
      signal.add(wanted, F(0), F(0));
      noise.add(finite ? v.high : F(0), wanted, finite ? v.low - r.low : F(0));
      non_finite += finite ? F(0) : F(1);
    });
    const auto signal_shift = signal.needed_shift(!tile.by_column);
    const auto noise_shift = noise.needed_shift(!tile.by_column);
    if (shifted || !any((signal_shift | noise_shift) != 0)) {
      break;
    }
    signal = {.shift = signal_shift};
    noise = {.shift = noise_shift};
  }

  const auto write = [&](Plane plane, F lanes, auto combine) LOWP_LAMBDA {
    float* place = out + u64{plane} * plane_size + column;
    if (tile.by_column) {
      store(place, lanes);
    } else {
      *place = fold(lanes, combine);
    }
  };
  const auto plus = [](auto a, auto b) { return a + b; };
  const auto larger = [](auto a, auto b) { return lowp::max(a, b); };
  write(kSignal, signal.sum, plus);
  write(kSignalShift, to<float>(signal.shift), larger);
  write(kNoise, noise.sum, plus);
  write(kNoiseShift, to<float>(noise.shift), larger);
  write(kLargest, noise.largest, larger);
  write(kNonFinite, non_finite, plus);
}

} // namespace lowp::quant
