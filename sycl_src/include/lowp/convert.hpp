// The fast conversions between float32 and a signed format of 16 bits or fewer, without branches.
// round.hpp has the general conversion.
#pragma once

#include <lowp/format.hpp>

namespace lowp {

/// The constants of a format's conversions. For a format that is known only at run time, make one
/// outside the loop: the compiler does not move them there by itself.
class Converter {
public:
  LOWP_INLINE constexpr explicit Converter(Format f, bool saturate = false)
      : dropped_(23 - f.mantissa_bits), to_top_(32 - f.width()), sign_(f.sign_mask()),
        rebias_(static_cast<u32>(127 - f.bias) << 23), smallest_normal_(pow2(f.min_exponent())),
        anchor_(pow2(f.min_exponent() + dropped_)), max_code_(static_cast<i32>(f.max_code())),
        last_number_(max_code_ + (f.has_infinity() ? 1 : 0)), overflow_(f.overflow_code(saturate)),
        lone_nan_(f.kind == Kind::fnuz ? f.sign_mask() : ~0U),
        unsigned_code_(f.kind == Kind::fnuz ? 0U : ~0U) {}

  /// The values of `codes`, which are lanes of u32. Exact.
  template <class U> LOWP_INLINE constexpr Like<float, U> widen(U codes) const {
    const auto magnitude = as<i32>(codes & (sign_ - 1));
    const U normal = (as<u32>(magnitude) << dropped_) + rebias_;
    // A subnormal is given the smallest normal's leading one, which is then subtracted. Scaling a
    // float32 subnormal would be shorter, but costs a microcode assist on Intel's CPUs.
    const U subnormal = as<u32>(as<float>(normal + (1U << 23)) - smallest_normal_);
    U bits = as<i32>(normal) < as<i32>(smallest_normal_) ? subnormal : normal;
    bits = magnitude > max_code_ ? U(kInfinityBits) : bits;
    bits = magnitude > last_number_ || codes == lone_nan_ ? U(kQuietNanBits) : bits;
    return as<float>(bits | ((codes << to_top_) & kSignBit));
  }

  /// The codes nearest to `x`, ties to even, for lanes that are not NaN.
  template <class F> LOWP_INLINE constexpr Like<u32, F> narrow_number(F x) const {
    using U = Like<u32, F>;
    const U magnitude = as<u32>(x) & ~kSignBit;
    const u32 offset = (1U << (dropped_ - 1)) - 1 - rebias_;
    const U normal = (magnitude + offset + ((magnitude >> dropped_) & 1U)) >> dropped_;
    // The anchor's ulp is the smallest subnormal, so the sum has the rounded code in its low bits.
    const U subnormal = as<u32>(as<float>(magnitude) + anchor_) - as<u32>(anchor_);
    const U code =
        lowp::min(as<i32>(magnitude) < as<i32>(smallest_normal_) ? subnormal : normal, overflow_);
    return code == unsigned_code_ ? code : code | ((as<u32>(x) >> to_top_) & sign_);
  }

private:
  int dropped_;
  int to_top_;
  u32 sign_;
  u32 rebias_;
  float smallest_normal_;
  float anchor_;
  i32 max_code_;
  i32 last_number_;
  u32 overflow_;
  u32 lone_nan_;
  u32 unsigned_code_;
};

template <class U> LOWP_INLINE constexpr Like<float, U> widen(U codes, Format f) {
  return Converter(f).widen(codes);
}

template <class F>
LOWP_INLINE constexpr Like<u32, F> narrow_number(F x, Format f, bool saturate = false) {
  return Converter(f, saturate).narrow_number(x);
}

/// As narrow_number, and every NaN becomes the format's positive NaN: devices disagree on the
/// sign of a NaN that arithmetic makes.
template <class F> LOWP_INLINE constexpr Like<u32, F> narrow(F x, Format f, bool saturate = false) {
  return x != x ? Like<u32, F>(f.nan_code()) : narrow_number(x, f, saturate);
}

} // namespace lowp
