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
    // A subnormal is read as if it had a leading one, and that one's value is then subtracted.
    // Scaling a float32 subnormal would be shorter, but costs a microcode assist on Intel's CPUs.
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

/// Converter::narrow_number in fewer instructions, for a format of 8 bits or fewer.
class ByteRounder {
public:
  LOWP_INLINE constexpr explicit ByteRounder(Format f, bool saturate = false)
      : dropped_(23 - f.mantissa_bits), to_top_(32 - f.width()), sign_(f.sign_mask()),
        unsigned_code_(f.kind == Kind::fnuz ? 0 : ~0U),
        overflow_((f.overflow_code(saturate) << dropped_) + (static_cast<u32>(127 - f.bias) << 23)),
        smallest_normal_(as<u32>(pow2(f.min_exponent()))) {}

  /// The code nearest to |x| in the low byte. The bytes above it hold no particular value.
  template <class F> LOWP_INLINE constexpr Like<u32, F> magnitude(F x) const {
    using U = Like<u32, F>;
    const U bits = lowp::min(as<u32>(x) & ~kSignBit, overflow_);
    // The anchor's ulp is that of the result, so adding it rounds the magnitude and leaves the
    // significand in the sum's low byte. The anchor's own low byte holds an even offset, which
    // changes float32's exponent bias to the format's when the exponent is added next.
    const U power = lowp::max(bits, smallest_normal_) & kInfinityBits;
    const U anchor = power + ((dropped_ << 23) + (-(smallest_normal_ >> dropped_) & 0xFFU));
    return as<u32>(as<float>(bits) + as<float>(anchor)) + (power >> dropped_);
  }

  /// The format's sign bit, from the top bit of a word.
  template <class U> LOWP_INLINE constexpr U sign(U word) const {
    return (word >> to_top_) & sign_;
  }

  /// The whole code, with zeros above it, for lanes that are not NaN.
  template <class F> LOWP_INLINE constexpr Like<u32, F> code(F x) const {
    const auto found = magnitude(x) & 0xFFU;
    return found == unsigned_code_ ? found : found | sign(as<u32>(x));
  }

  /// The distance between the format's values on either side of a magnitude.
  template <class F> LOWP_INLINE constexpr F step_at(F x) const {
    const auto power = lowp::max(as<u32>(x), smallest_normal_) & kInfinityBits;
    return as<float>(power - ((23 - dropped_) << 23));
  }

private:
  u32 dropped_;
  u32 to_top_;
  u32 sign_;
  u32 unsigned_code_; ///< the magnitude that takes no sign: 0 if -0 is NaN, else none
  u32 overflow_;      ///< this and the next are the bits of a float32
  u32 smallest_normal_;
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
