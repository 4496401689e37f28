// On a GPU, a team is a power of two of neighbouring items of a work-group that share one piece
// of work. They pass values to each other through local memory.
#pragma once

#include <lowp/kernel.hpp>
#include <lowp/unroll.hpp>

namespace lowp {

/// This item's number within its work-group, which has at most kMaxTeamGroup items.
LOWP_INLINE u32 local_id() { return static_cast<u32>(this_item().get_local_id(0)); }

LOWP_INLINE u32 group_items() { return static_cast<u32>(this_item().get_local_range(0)); }

/// Waits for every item of the work-group.
LOWP_INLINE void barrier() { sycl::group_barrier(this_item().get_group()); }

/// An uninitialized T that the items of the work-group share.
template <class T> LOWP_INLINE T* local_memory() {
  return sycl::ext::oneapi::group_local_memory_for_overwrite<T>(this_item().get_group()).get();
}

/// The local memory of fold_team. Each stage has its own slots, so the other's barrier lies between
/// its reads and its next write.
struct alignas(16) TeamSlots {
  /// The most values that a stage folds.
  static constexpr u32 kStage = 16;
  static_assert(kStage * kStage >= kMaxTeamGroup);
  u32 of_items[kMaxTeamGroup];
  u32 of_stages[kMaxTeamGroup];
};

/// Folds the `v` of a team of `team` items, and gives each the result. The order follows from
/// `team` alone. The whole work-group must call this.
template <class V, class Combine>
LOWP_INLINE V fold_team(TeamSlots& slots, u32 team, V v, Combine combine) {
  const auto stage = [&](const u32* values, u32 count) LOWP_LAMBDA {
    const auto four = [&](u32 first) LOWP_LAMBDA {
      const auto quad = load<4>(values + first);
      return combine(combine(as<V>(quad[0]), as<V>(quad[1])),
                     combine(as<V>(quad[2]), as<V>(quad[3])));
    };
    if (count < 4) {
      return count == 1 ? as<V>(values[0]) : combine(as<V>(values[0]), as<V>(values[1]));
    }
    V folded = four(0);
    if (count > 4) {
      folded = combine(folded, four(4));
    }
    return count > 8 ? combine(folded, combine(four(8), four(12))) : folded;
  };
  const u32 near = lowp::min(team, TeamSlots::kStage);
  const u32 leader = local_id() & -team;
  slots.of_items[local_id()] = as<u32>(v);
  barrier();
  v = stage(slots.of_items + (local_id() & -near), near);
  if ((local_id() & (near - 1)) == 0) {
    slots.of_stages[leader + (local_id() - leader) / TeamSlots::kStage] = as<u32>(v);
  }
  barrier();
  return stage(slots.of_stages + leader, ceil_div(team, TeamSlots::kStage));
}

} // namespace lowp
