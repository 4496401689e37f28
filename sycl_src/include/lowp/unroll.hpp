// Loops whose count is known when they are compiled.
#pragma once

#include <lowp/lanes.hpp>

namespace lowp {

/// Calls f(0) to f(Count - 1), with no loop. `#pragma unroll` is only passed on to the driver as a
/// hint, whereas this lets the compiler fold the indices and keep arrays out of memory.
template <int Count, class F> LOWP_INLINE void unrolled(F f) {
  [&]<int... K>(std::integer_sequence<int, K...>)
      LOWP_LAMBDA { (f(K), ...); }(std::make_integer_sequence<int, Count>());
}

/// The same calls, in a loop that makes `Step` of them at a time.
template <int Count, int Step, class F> LOWP_INLINE void in_steps_of(F f) {
  if constexpr (Step >= Count) {
    unrolled<Count>(f);
  } else {
#pragma nounroll
    for (int first = 0; first < Count; first += Step) {
      unrolled<Step>([&](int k) LOWP_LAMBDA { f(first + k); });
    }
  }
}

} // namespace lowp
