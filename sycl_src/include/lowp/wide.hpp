// Wide: a float in integer arithmetic, with 64 significant bits and an exponent that cannot
// overflow. It stands in for the double that many GPUs lack, when lookup tables are filled.
//
// An inexact result has its last bit set. So it never lands on a midpoint of a narrow format that
// the exact value only comes close to, as x/2 + x^2/4 does for a tiny x.
#pragma once

#include <lowp/round.hpp>

namespace lowp {

struct Wide : Unpacked<u64> {
  constexpr Wide(Unpacked<u64> x) : Unpacked<u64>(x) {}
  constexpr Wide(int n) : Wide(normalize<u64, i64>(n < 0, n < 0 ? -n : n, 0)) {}
  /// A positive constant, whose leading one weighs 2^exponent.
  constexpr Wide(u64 significand, int exponent) : Unpacked<u64>{0, exponent, significand} {}

  constexpr Wide operator-() const { return Unpacked<u64>{negative ^ 1, exponent, significand}; }
  constexpr Wide magnitude() const { return Unpacked<u64>{0, exponent, significand}; }
  constexpr Wide times_pow2(i64 n) const {
    return Unpacked<u64>{negative, significand == 0 ? kZero : exponent + n, significand};
  }
  /// Whether the magnitude is below 2^n.
  constexpr bool under_pow2(int n) const { return exponent < n; }

  friend constexpr Wide operator+(Wide a, Wide b) {
    if (a.exponent < b.exponent || (a.exponent == b.exponent && a.significand < b.significand)) {
      const Wide larger = b;
      b = a;
      a = larger;
    }
    // One bit of room for the carry.
    const u64 big = shifted_right(a.significand, 1);
    const u64 small = shifted_right(b.significand, a.exponent - b.exponent + 1);
    const u64 sum = a.negative == b.negative ? big + small : big - small;
    return normalize<u64, i64>(sum == 0 ? 0 : a.negative, sum, a.exponent - 62);
  }

  friend constexpr Wide operator-(Wide a, Wide b) { return a + -b; }

  friend constexpr Wide operator*(Wide a, Wide b) {
    constexpr u64 kLow = 0xFFFFFFFF;
    const u64 lowest = (a.significand & kLow) * (b.significand & kLow);
    const u64 middle = (a.significand >> 32) * (b.significand & kLow) + (lowest >> 32);
    const u64 other = (a.significand & kLow) * (b.significand >> 32) + (middle & kLow);
    const u64 high = (a.significand >> 32) * (b.significand >> 32) + (middle >> 32) + (other >> 32);
    const u64 inexact = ((lowest | other) & kLow) != 0 ? 1 : 0;
    return normalize<u64, i64>(a.negative ^ b.negative, high | inexact,
                               a.exponent + b.exponent - 62);
  }

  /// Long division. `b` is not zero.
  friend constexpr Wide operator/(Wide a, Wide b) {
    const u64 divisor = shifted_right(b.significand, 1);
    u64 remainder = shifted_right(a.significand, 1);
    u64 quotient = 0;
#pragma nounroll
    for (int bit = 0; bit < 64; ++bit) {
      const bool fits = remainder >= divisor;
      quotient = quotient << 1 | (fits ? 1 : 0);
      remainder = (fits ? remainder - divisor : remainder) << 1;
    }
    return normalize<u64, i64>(a.negative ^ b.negative, quotient | (remainder != 0 ? 1 : 0),
                               a.exponent - b.exponent - 63);
  }

  /// Quicker, for the terms of a series, and short by as many bits as the divisor has.
  constexpr Wide over(u32 divisor) const {
    const u64 quotient = significand / divisor;
    const u64 inexact = quotient * divisor != significand ? 1 : 0;
    return normalize<u64, i64>(negative, quotient | inexact, exponent - 63);
  }

private:
  static constexpr u64 shifted_right(u64 bits, i64 count) {
    const u64 kept = count < 64 ? bits >> count : 0;
    return kept | (kept << (count & 63) != bits ? 1 : 0);
  }
};

} // namespace lowp
