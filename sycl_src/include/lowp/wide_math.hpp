// The functions of math.hpp on Wide, for finite arguments other than zero. Plain series, right to
// 2^-40 or better; the tests show that this rounds every input of every narrow format correctly.
#pragma once

#include <lowp/turns.hpp>
#include <lowp/wide.hpp>

namespace lowp::exact {

inline constexpr Wide kOne{1};
inline constexpr Wide kHalf = kOne.times_pow2(-1);
inline constexpr Wide kLn2{0xB17217F7D1CF79AC, -1};
inline constexpr Wide kLog2E{0xB8AA3B295C17F0BC, 0};
inline constexpr Wide kHalfPi{0xC90FDAA22168C235, 0};
/// 1 / sqrt(2 pi).
inline constexpr Wide kNormalPeak{0xCC42299EA1B28468, -2};

/// e^z = (1 + excess) * 2^exponent.
struct Exponential {
  Wide excess;
  i32 exponent;

  constexpr Wide value() const { return (excess + 1).times_pow2(exponent); }
  constexpr Wide minus_one() const { return exponent == 0 ? excess : value() - 1; }
};

constexpr Exponential exponential(Wide z) {
  // e^512 is beyond every format, even times or over the largest float.
  if (!z.under_pow2(9)) {
    z = z.negative != 0 ? Wide(-512) : Wide(512);
  }
  constexpr Format kInt32{0, 32, 0, Kind::signed_int};
  const Wide nudge = z.negative != 0 ? -kHalf : Wide(kHalf);
  const auto n = static_cast<i32>(pack_integer<u64>(z * kLog2E + nudge, kInt32));
  const Wide r = z - kLn2 * n;
  Wide series = 1;
#pragma nounroll
  for (u32 k = 13; k > 1; --k) {
    series = (series * r).over(k) + 1;
  }
  return {series * r, n};
}

/// (e^z - 1) / (e^z + 1).
constexpr Wide tanh_of_half(Wide z) {
  const Wide t = exponential(z).minus_one();
  return t / (t + 2);
}

constexpr Wide sigmoid(Wide z) {
  // Near 0, the small part must be added last, or it is lost. Far below, that sum would cancel.
  const Exponential e = exponential(z);
  const Wide t = e.minus_one();
  const bool near_zero = z.under_pow2(0);
  const Wide ratio = (near_zero ? t : e.value()) / (t + 2);
  return near_zero ? ratio.times_pow2(-1) + kHalf : ratio;
}

/// log(1 + t), for t in [-1/2, 1], as 2 atanh(t / (2 + t)).
constexpr Wide log1p(Wide t) {
  const Wide s = t / (t + 2);
  const Wide square = s * s;
  Wide series = 0;
#pragma nounroll
  for (int k = 33; k > 0; k -= 2) {
    series = series * square + Wide(kOne).over(k);
  }
  return (series * s).times_pow2(1);
}

constexpr Wide log(Wide x) {
  // Below 1, scale into [1/2, 1), so that the two terms have the same sign.
  const auto k = static_cast<i32>(x.exponent < 0 ? x.exponent + 1 : x.exponent);
  return kLn2 * k + log1p(x.times_pow2(-k) - 1);
}

/// The standard normal distribution function.
constexpr Wide normal_cdf(Wide x) {
  const Wide square = x * x;
  const Wide density = exponential(-square.times_pow2(-1)).value() * kNormalPeak;
  if (x.under_pow2(2)) {
    // 1/2 + density * (x + x^3 / 3 + x^5 / (3 * 5) + ...), which loses 15 bits at -4.
    Wide series = x;
    Wide term = x;
#pragma nounroll
    for (u32 k = 3; term.exponent > series.exponent - 60; k += 2) {
      term = (term * square).over(k);
      series = series + term;
    }
    return density * series + kHalf;
  }
  // Laplace's fraction a + 1 / (a + 2 / (a + ...)), from its far end, as top / bottom.
  const Wide a = x.magnitude();
  Wide top = a;
  Wide bottom = 1;
#pragma nounroll
  for (int k = a.under_pow2(4) ? 32 : 0; k > 0; --k) {
    const Wide next = a * top + bottom * k;
    bottom = top;
    top = next;
  }
  const Wide tail = density * bottom / top;
  return x.negative != 0 ? tail : Wide(1) - tail;
}

/// sin(|x| + phase * pi / 2), for an x that float32 holds.
LOWP_INLINE Wide sine(Wide x, u32 phase) {
  Wide r = x.magnitude();
  if (!x.under_pow2(-1)) {
    const auto angle = as<float>(static_cast<u32>(pack<u64>(r, formats::float32)));
    const QuarterTurns turns = quarter_turns(angle);
    constexpr Format kInt64{0, 64, 0, Kind::signed_int};
    r = Wide(unpack(static_cast<u64>(turns.fraction_q62), kInt64)).times_pow2(-62) * kHalfPi;
    phase += turns.whole;
  }
  const bool is_cosine = (phase & 1U) != 0;
  const Wide square = r * r;
  Wide series = 1;
#pragma nounroll
  for (u32 k = is_cosine ? 18 : 19; k > 1; k -= 2) {
    series = Wide(1) - (series * square).over(k * (k - 1));
  }
  const Wide y = is_cosine ? series : series * r;
  return (phase & 2U) != 0 ? -y : y;
}

} // namespace lowp::exact
