// On a GPU, a team is a power of two of neighbouring items of a work-group that share one piece
// of work. They pass values to each other through local memory.
#pragma once

#include <lowp/kernel.hpp>
#include <lowp/unroll.hpp>

namespace lowp {

/// This item's number within its work-group, which has at most kMaxTeamGroup items.
LOWP_INLINE u32 local_id() { return static_cast<u32>(this_item().get_local_id(0)); }

/// Waits for every item of the work-group.
LOWP_INLINE void barrier() { sycl::group_barrier(this_item().get_group()); }

/// An uninitialized T that the items of the work-group share.
template <class T> LOWP_INLINE T* local_memory() {
  return sycl::ext::oneapi::group_local_memory_for_overwrite<T>(this_item().get_group()).get();
}

/// Folds the `v` of `count` items into `start`, in the items' order, and gives each the result. The
/// items lie `step` apart; both numbers are powers of two. A std::integral_constant as `count`
/// unrolls the loop. `slots` is local memory with a word for each item of the work-group.
///
/// The whole work-group must call this, and pass a barrier before it writes `slots` again.
template <class V, class Count, class Combine>
LOWP_INLINE V fold_items(u32* slots, Count count, u32 step, V v, V start, Combine combine) {
  slots[local_id()] = as<u32>(v);
  barrier();
  const u32 first = local_id() & ~((count - 1) * step);
  const auto take = [&](u32 k)
                        LOWP_LAMBDA { start = combine(start, as<V>(slots[first + k * step])); };
  if constexpr (std::is_integral_v<Count>) {
#pragma nounroll
    for (u32 k = 0; k < count; ++k) {
      take(k);
    }
  } else {
    unrolled<Count::value>(take);
  }
  return start;
}

} // namespace lowp
