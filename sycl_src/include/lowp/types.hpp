// The narrow floats as C++ types, for SYCL kernels and for host code (C++17, icpx, clang or GCC).
//
//   lowp::bfloat16 a = 1.5f;
//   lowp::float8_e4m3fn b(a * a + 1);     // between two narrow types, conversion is explicit
//   float c = b;                          // to float it is implicit, and exact
//
// There is one type for each row of formats.def, with std::numeric_limits. They use no hardware
// half, and no double unless the caller brings one.
#pragma once

#include <lowp/convert.hpp>
#include <lowp/round.hpp>

namespace lowp {

namespace detail {
template <class T> using IfInteger = std::enable_if_t<std::is_integral_v<T>, int>;
template <class T> using IfArithmetic = std::enable_if_t<std::is_arithmetic_v<T>, int>;

template <class T> constexpr Format integer_format() {
  return {0, 8 * sizeof(T), 0, std::is_signed_v<T> ? Kind::signed_int : Kind::unsigned_int};
}
} // namespace detail

template <const Format& F> class Narrow {
public:
  using bits_type = std::conditional_t<(F.width() > 8), u16, u8>;
  static constexpr Format format = F;

  /// Trivial, as float's is: `T x;` is uninitialized, and `T{}` has no bit set.
  Narrow() = default;

  /// Rounds once, to nearest even. Overflow gives infinity, else NaN, else the largest value.
  template <class T, detail::IfArithmetic<T> = 0>
  constexpr Narrow(T value) : bits_(static_cast<bits_type>(encode(value))) {}

  template <const Format& Other>
  constexpr explicit Narrow(Narrow<Other> other) : Narrow(other.value()) {}

  static constexpr Narrow from_bits(bits_type bits) {
    Narrow result{};
    result.bits_ = bits;
    return result;
  }
  constexpr bits_type bits() const { return bits_; }

  /// The value, exactly.
  constexpr float value() const {
    if constexpr (F.has_sign_bit()) {
      return widen(u32{bits_}, F);
    } else {
      return as<float>(pack(unpack(u32{bits_}, F), formats::float32));
    }
  }
  constexpr operator float() const { return value(); }

  /// Truncates and saturates; NaN gives 0. Being an exact match, this is never ambiguous.
  template <class T, detail::IfInteger<T> = 0> constexpr explicit operator T() const {
    if constexpr (std::is_same_v<T, bool>) {
      return value() != 0.0F;
    } else {
      return static_cast<T>(pack_integer(unpack(u64{bits_}, F), detail::integer_format<T>()));
    }
  }

  constexpr Narrow operator-() const { return -value(); }
  constexpr Narrow operator+() const { return *this; }

// With its own type or an integer, the result is a Narrow; with a float or a double, it is that.
// Templates keep double out of the kernels that do not ask for it.
#define LOWP_ARITHMETIC_OPERATOR(symbol)                                                           \
  friend constexpr Narrow operator symbol(Narrow a, Narrow b) {                                    \
    return a.value() symbol b.value();                                                             \
  }                                                                                                \
  template <class T, detail::IfArithmetic<T> = 0>                                                  \
  friend constexpr auto operator symbol(Narrow a, T b) {                                           \
    return Result<T>(Common<T>(a.value()) symbol Common<T>(b));                                    \
  }                                                                                                \
  template <class T, detail::IfArithmetic<T> = 0>                                                  \
  friend constexpr auto operator symbol(T a, Narrow b) {                                           \
    return Result<T>(Common<T>(a) symbol Common<T>(b.value()));                                    \
  }                                                                                                \
  template <class T> constexpr Narrow& operator symbol## = (T other) {                             \
    return *this = Narrow(*this symbol other);                                                     \
  }

private:
  template <class T> using Common = std::common_type_t<T, float>;
  template <class T> using Result = std::conditional_t<std::is_integral_v<T>, Narrow, T>;

public:
  LOWP_ARITHMETIC_OPERATOR(+)
  LOWP_ARITHMETIC_OPERATOR(-)
  LOWP_ARITHMETIC_OPERATOR(*)
  LOWP_ARITHMETIC_OPERATOR(/)
#undef LOWP_ARITHMETIC_OPERATOR

// Comparisons are of the values: the other side is not rounded to this type first.
#define LOWP_COMPARISON(symbol)                                                                    \
  friend constexpr bool operator symbol(Narrow a, Narrow b) { return a.value() symbol b.value(); } \
  template <class T, detail::IfArithmetic<T> = 0>                                                  \
  friend constexpr bool operator symbol(Narrow a, T b) {                                           \
    return Common<T>(a.value()) symbol Common<T>(b);                                               \
  }                                                                                                \
  template <class T, detail::IfArithmetic<T> = 0>                                                  \
  friend constexpr bool operator symbol(T a, Narrow b) {                                           \
    return Common<T>(a) symbol Common<T>(b.value());                                               \
  }
  LOWP_COMPARISON(==)
  LOWP_COMPARISON(!=)
  LOWP_COMPARISON(<)
  LOWP_COMPARISON(<=)
  LOWP_COMPARISON(>)
  LOWP_COMPARISON(>=)
#undef LOWP_COMPARISON

private:
  template <class T> static constexpr u64 encode(T value) {
    if constexpr (std::is_integral_v<T>) {
      return pack(unpack(static_cast<u64>(value), detail::integer_format<T>()), F);
    } else if constexpr (sizeof(T) > sizeof(float)) {
      static_assert(sizeof(T) == sizeof(u64), "long double would be rounded twice");
      return pack(unpack(__builtin_bit_cast(u64, value), formats::float64), F);
    } else if constexpr (F.has_sign_bit()) {
      const u32 bits = as<u32>(static_cast<float>(value));
      return (bits & ~kSignBit) > kInfinityBits ? F.nan_code(bits > kSignBit)
                                                : narrow_number(as<float>(bits), F);
    } else {
      return pack(unpack(as<u32>(static_cast<float>(value)), formats::float32), F);
    }
  }

  bits_type bits_;
};

// These read the code, so they hold under fast math too.
template <const Format& F> constexpr bool isnan(Narrow<F> x) {
  return unpack(u32{x.bits()}, F).exponent == Unpacked<u32>::kNan;
}
template <const Format& F> constexpr bool isinf(Narrow<F> x) {
  return F.has_infinity() && (x.bits() & F.magnitude_mask()) == F.max_code() + 1;
}
template <const Format& F> constexpr bool isfinite(Narrow<F> x) { return !isnan(x) && !isinf(x); }

#define LOWP_FORMAT(name, exponent_bits, mantissa_bits, bias, kind)                                \
  using name = Narrow<formats::name>;
#include <lowp/formats.def>
#undef LOWP_FORMAT

} // namespace lowp

#include <lowp/limits.hpp>
