// Lanes: one spelling for a scalar and for a SIMD vector, so that each formula is written once.
//
// Code that is generic over lanes uses operators, `&&`, `||`, `!` and `mask ? a : b`, which work
// lane by lane. A mask and the values that it selects must have lanes of the same width.
#pragma once

#include <cstdint>
#include <type_traits>
#include <utility>

#define LOWP_INLINE [[gnu::always_inline]] inline
/// Follows the parameters of a lambda that holds a loop's body.
#define LOWP_LAMBDA __attribute__((always_inline))

namespace lowp {

using u8 = std::uint8_t;
using u16 = std::uint16_t;
using u32 = std::uint32_t;
using u64 = std::uint64_t;
using i8 = std::int8_t;
using i16 = std::int16_t;
using i32 = std::int32_t;
using i64 = std::int64_t;

namespace detail {
template <class T, int N> struct LanesOf {
#ifdef __clang__
  using type [[clang::ext_vector_type(N)]] = T;
#endif
};
template <class T> struct LanesOf<T, 1> {
  using type = T;
};
template <class V, class = void> struct LaneOf {
  using type = V;
};
template <class V> struct LaneOf<V, std::void_t<decltype(std::declval<V>()[0])>> {
  using type = std::decay_t<decltype(std::declval<V>()[0])>;
};
} // namespace detail

/// N lanes of T, for N in 1, 2, 4, 8, 16. One lane is a plain T.
template <class T, int N> using Lanes = typename detail::LanesOf<T, N>::type;
/// The type of one lane of V.
template <class V> using Lane = typename detail::LaneOf<V>::type;
// NOLINTNEXTLINE(bugprone-sizeof-expression): a scalar is its own one lane.
template <class V> inline constexpr int lane_count = sizeof(V) / sizeof(Lane<V>);
/// As many lanes as V has, of T.
template <class T, class V> using Like = Lanes<T, lane_count<V>>;

/// The same bits, read as lanes of T, which has the width of V's lanes.
template <class T, class V> LOWP_INLINE constexpr Like<T, V> as(V v) {
  return __builtin_bit_cast(Like<T, V>, v);
}

/// Each lane's value converted to T. A float must be within the range of an integer T.
template <class T, class V> LOWP_INLINE constexpr Like<T, V> to(V v) {
#ifdef __clang__
  if constexpr (lane_count<V> > 1) {
    return __builtin_convertvector(v, Like<T, V>);
  } else
#endif
  {
    return static_cast<T>(v);
  }
}

/// Lane k, which is `v` itself for a scalar.
template <class V> LOWP_INLINE constexpr Lane<V> lane(V v, [[maybe_unused]] int k) {
  if constexpr (lane_count<V> > 1) {
    return v[k];
  } else {
    return v;
  }
}

template <class V> LOWP_INLINE constexpr void set_lane(V& v, [[maybe_unused]] int k, Lane<V> x) {
  if constexpr (lane_count<V> > 1) {
    v[k] = x;
  } else {
    v = x;
  }
}

/// The vector whose lane k is f(k).
template <class V, class F> LOWP_INLINE constexpr V generate(F f) {
  V v{};
#ifdef __clang__
#pragma unroll
#endif
  for (int k = 0; k < lane_count<V>; ++k) {
    set_lane(v, k, f(k));
  }
  return v;
}

/// `a`, unless `b` is smaller. So a NaN in `a` is kept and one in `b` is dropped.
template <class V, class W> LOWP_INLINE constexpr V min(V a, W b) { return V(b) < a ? V(b) : a; }
/// `a`, unless `b` is larger. So a NaN in `a` is kept and one in `b` is dropped.
template <class V, class W> LOWP_INLINE constexpr V max(V a, W b) { return V(b) > a ? V(b) : a; }
template <class V, class W> LOWP_INLINE constexpr V clamp(V x, W low, W high) {
  return lowp::min(lowp::max(x, low), high);
}

inline constexpr u32 kSignBit = 0x80000000U;
inline constexpr u32 kInfinityBits = 0x7F800000U;
inline constexpr u32 kQuietNanBits = 0x7FC00000U;
inline constexpr float kInfinity = __builtin_bit_cast(float, kInfinityBits);
inline constexpr float kQuietNan = __builtin_bit_cast(float, kQuietNanBits);

template <class F> LOWP_INLINE constexpr F abs(F x) { return as<float>(as<u32>(x) & ~kSignBit); }
template <class F> LOWP_INLINE constexpr F copysign(F magnitude, F sign) {
  return as<float>((as<u32>(magnitude) & ~kSignBit) | (as<u32>(sign) & kSignBit));
}

/// 2^n, for n in [-126, 127].
template <class I> LOWP_INLINE constexpr Like<float, I> pow2(I n) {
  return as<float>((n + 127) << 23);
}

} // namespace lowp
