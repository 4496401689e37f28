// The fast conversions between float32 and a signed format of 16 bits or fewer, without branches.
// With a constant Format the constants fold; otherwise they are computed once, outside the loop.
// round.hpp has the general conversion.
#pragma once

#include <lowp/format.hpp>

namespace lowp {

/// The values of `codes`, which are lanes of u32. Exact.
template <class U> LOWP_INLINE constexpr Like<float, U> widen(U codes, Format f) {
  using I = Like<i32, U>;
  const I magnitude = as<i32>(codes & f.magnitude_mask());
  const I normal = (magnitude << (23 - f.mantissa_bits)) + ((127 - f.bias) << 23);
  // A subnormal is given the smallest normal's leading one, which is then subtracted. Scaling a
  // float32 subnormal would be shorter, but costs a microcode assist on Intel's CPUs.
  const I subnormal = as<i32>(as<float>(normal + (1 << 23)) - pow2(f.min_exponent()));
  I bits = magnitude < (1 << f.mantissa_bits) ? subnormal : normal;

  const auto max_code = static_cast<i32>(f.max_code());
  const i32 last_number = max_code + (f.has_infinity() ? 1 : 0);
  bits = magnitude > max_code ? I(static_cast<i32>(kInfinityBits)) : bits;
  const u32 lone_nan = f.kind == Kind::fnuz ? f.sign_mask() : ~0U;
  bits = magnitude > last_number || codes == lone_nan ? I(static_cast<i32>(kQuietNanBits)) : bits;
  return as<float>(as<u32>(bits) | ((codes << (32 - f.width())) & kSignBit));
}

/// The codes nearest to `x`, ties to even, for lanes that are not NaN.
template <class F>
LOWP_INLINE constexpr Like<u32, F> narrow_number(F x, Format f, bool saturate = false) {
  using U = Like<u32, F>;
  const U magnitude = as<u32>(x) & ~kSignBit;
  const int dropped = 23 - f.mantissa_bits;
  const u32 offset = (1U << (dropped - 1)) - 1 - (static_cast<u32>(127 - f.bias) << 23);
  const U normal = (magnitude + offset + ((magnitude >> dropped) & 1U)) >> dropped;
  // Adding a number whose ulp is the smallest subnormal leaves the rounded code in the low bits.
  const float anchor = pow2(f.min_exponent() + dropped);
  const U subnormal = as<u32>(as<float>(magnitude) + anchor) - as<u32>(anchor);
  U code = as<i32>(magnitude) < as<i32>(pow2(f.min_exponent())) ? subnormal : normal;
  code = lowp::min(code, f.overflow_code(saturate));

  const U sign = (as<u32>(x) >> (32 - f.width())) & f.sign_mask();
  const u32 unsigned_code = f.kind == Kind::fnuz ? 0U : ~0U;
  return code == unsigned_code ? code : code | sign;
}

/// As narrow_number, and every NaN becomes the format's positive NaN: devices disagree on the
/// sign of a NaN that arithmetic makes.
template <class F> LOWP_INLINE constexpr Like<u32, F> narrow(F x, Format f, bool saturate = false) {
  return x != x ? Like<u32, F>(f.nan_code()) : narrow_number(x, f, saturate);
}

} // namespace lowp
