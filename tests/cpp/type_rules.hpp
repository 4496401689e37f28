// What must hold of the types at compile time, on the host and on a device.
#pragma once

#include <lowp/types.hpp>

#include <cstdint>
#include <type_traits>

template <class T, class... Integers> constexpr bool converts_with() {
  return ((static_cast<Integers>(T(2)) == 2 && T(Integers{2}) == 2 &&
           std::is_same_v<decltype(T() + Integers()), T> &&
           std::is_same_v<decltype(Integers() * T()), T>) &&
          ...);
}

template <class T> constexpr bool follows_the_rules() {
  static_assert(std::is_trivial_v<T> && sizeof(T) == sizeof(typename T::bits_type));
  static_assert(std::is_same_v<decltype(T() - T()), T> && std::is_same_v<decltype(-T()), T>);
  static_assert(std::is_same_v<decltype(T() / 1.0F), float>);
  static_assert(std::is_same_v<decltype(1.0 + T()), double>);
  static_assert(converts_with<T, char, signed char, unsigned char, short, unsigned short, int,
                              unsigned, long, unsigned long, long long, unsigned long long>());
  static_assert(static_cast<bool>(T(1)) && static_cast<double>(T(0.5F)) == 0.5);
  static_assert(T(1) < T(2) && T(2) >= 2 && 2.01F > T(2) && T(1) != 1.001 && T(1) == 1);
  T x = 1;
  x += T(1);
  x *= 2;
  x -= 2.0F;
  x /= std::int64_t{2};
  return x == T(1);
}

#define LOWP_FORMAT(name, ...) static_assert(follows_the_rules<lowp::name>());
#include <lowp/formats.def>
#undef LOWP_FORMAT

constexpr std::int8_t kImplicit = lowp::bfloat16(-3.5F);
static_assert(kImplicit == -3 && static_cast<std::int8_t>(lowp::bfloat16(1e9F)) == 127);
static_assert(lowp::bfloat16(1 + 0x1p-8 + 0x1p-40) == 1.0078125F, "rounded once");
static_assert(lowp::bfloat16((std::int64_t{257} << 40) + 1) == 0x1.02p48F, "rounded once");
static_assert(lowp::float8_e4m3fn(lowp::bfloat16(464)) == 448 && isnan(lowp::float8_e4m3fn(465)));
static_assert(isinf(lowp::float8_e5m2(1e6F)) && isfinite(lowp::float4_e2m1fn(1e6F)));
