// On a GPU, a function of a byte is computed once for each work-group and then looked up.
#pragma once

#include <lowp/team.hpp>

namespace lowp {

template <class T> using ByteTable = T[256];

/// Sets table[code] = f(code) for every code, in local memory. The whole work-group must call this.
template <class T, class F> LOWP_INLINE void tabulate(ByteTable<T>& table, F f) {
#pragma nounroll
  for (u32 code = local_id(); code < 256; code += group_items()) {
    table[code] = f(code);
  }
  barrier();
}

/// A function that gives what `f` gives for a byte. The whole work-group must call this.
template <class F> LOWP_INLINE auto tabulated(F f) {
  auto* table = local_memory<ByteTable<u32>>();
  tabulate(*table, f);
  return [table](u32 code) LOWP_LAMBDA { return (*table)[code]; };
}

} // namespace lowp
