// The operations on lanes that have no operator. The IEEE ones are exact or rounded once.
//
// `/` and `sqrt` are correctly rounded too: the build marks a module that holds either, and the
// runtime then asks the driver for exact division, which is several times slower on a GPU.
#pragma once

#include <lowp/lanes.hpp>
#include <lowp/unroll.hpp>

namespace lowp {

template <class F, class B, class C> LOWP_INLINE F fma(F a, B b, C c) {
  return __builtin_elementwise_fma(a, F(b), F(c));
}
template <class F> LOWP_INLINE F floor(F x) { return __builtin_elementwise_floor(x); }
template <class F> LOWP_INLINE F ceil(F x) { return __builtin_elementwise_ceil(x); }
template <class F> LOWP_INLINE F trunc(F x) { return __builtin_elementwise_trunc(x); }
template <class F> LOWP_INLINE F rint(F x) { return __builtin_elementwise_rint(x); }
template <class F> LOWP_INLINE F sqrt(F x) { return __builtin_elementwise_sqrt(x); }

/// `abs` for an operand of arithmetic, where it costs a GPU nothing. It may change a NaN's bits.
template <class F> LOWP_INLINE F fabs(F x) { return __builtin_elementwise_abs(x); }

/// One instruction on a GPU, where `min` and `max` take two. For a NaN they give the other number
/// or NaN, and of two zeros either.
LOWP_INLINE float fmin(float a, float b) { return __builtin_fminf(a, b); }
LOWP_INLINE float fmax(float a, float b) { return __builtin_fmaxf(a, b); }

/// To the nearest integer, ties away from zero. The addend is the float just below one half.
template <class F> LOWP_INLINE F round(F x) {
  return lowp::trunc(x + lowp::copysign(F(0x1.fffffep-2F), x));
}

/// 0, 1, 2 and so on.
template <class V> LOWP_INLINE V lane_numbers() {
  return generate<V>([](int k) { return k; });
}

/// f(k) in the first `count` lanes, and zeros in the others, for which f is not called.
template <class U, class F> LOWP_INLINE U generate_first(u32 count, F f) {
  U found(0);
  if (count >= lane_count<U>) {
    unrolled<lane_count<U>>([&](int k) LOWP_LAMBDA { found[k] = f(k); });
  } else {
#pragma nounroll
    for (u32 k = 0; k < count; ++k) {
      found = lane_numbers<U>() == U(k) ? U(f(k)) : found;
    }
  }
  return found;
}

/// GPU: f of each lane of the inputs, in a loop. That is slow but short, for what is rare.
template <class V, class F, class... In> LOWP_INLINE V lane_by_lane(F f, In... inputs) {
  V results(0);
#pragma nounroll
  for (int k = 0; k < lane_count<V>; ++k) {
    // Registers cannot be indexed.
    const auto picked = [&](auto input) LOWP_LAMBDA {
      auto found = lane(input, 0);
      unrolled<lane_count<V>>([&](int j) LOWP_LAMBDA { found = j == k ? lane(input, j) : found; });
      return found;
    };
    const auto result = static_cast<Lane<V>>(f(picked(inputs)...));
    results = generate<V>([&](int j) LOWP_LAMBDA { return j == k ? result : lane(results, j); });
  }
  return results;
}

/// The type of `v.lo` and `v.hi`, the two halves of a vector.
template <class V> using HalfOf = Lanes<Lane<V>, lane_count<V> / 2>;

/// The lanes of `a`, then those of `b`. Each has 4 or 8.
template <class V> LOWP_INLINE Lanes<Lane<V>, 2 * lane_count<V>> concatenate(V a, V b) {
  if constexpr (lane_count<V> == 4) {
    return __builtin_shufflevector(a, b, 0, 1, 2, 3, 4, 5, 6, 7);
  } else {
    return __builtin_shufflevector(a, b, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
  }
}

// `+`, `max` and `min` as arguments for a fold.
struct Plus {
  template <class V> LOWP_INLINE V operator()(V a, V b) const { return a + b; }
};
struct Max {
  template <class V> LOWP_INLINE V operator()(V a, V b) const { return lowp::max(a, b); }
};
struct Min {
  template <class V> LOWP_INLINE V operator()(V a, V b) const { return lowp::min(a, b); }
};

/// Folds the lanes of `v` pairwise with `combine`, which takes two vectors or two scalars.
template <class V, class Combine> LOWP_INLINE Lane<V> fold(V v, Combine combine) {
  if constexpr (lane_count<V> == 1) {
    return v;
  } else {
    return fold(combine(HalfOf<V>(v.lo), HalfOf<V>(v.hi)), combine);
  }
}

/// GPU: whether any lane is NaN, or infinities of both signs meet. A sum finds that in fewer
/// instructions than comparisons do.
template <class V> LOWP_INLINE bool may_hold_nan(V v) {
  float sum = lane(v, 0);
  unrolled<lane_count<V> - 1>([&](int k) LOWP_LAMBDA { sum += lane(v, k + 1); });
  return sum != sum;
}

/// Whether a comparison holds in any lane.
template <class Mask> LOWP_INLINE bool any(Mask mask) {
  return fold(mask, [](auto a, auto b) { return a | b; }) != 0;
}

} // namespace lowp
