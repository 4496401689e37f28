// top_k's first launch in the GPU shape: bitonic top-k (Shanbhag, Pirk and Madden, 2018).
//
// A work-group has one part, or several short ones, in local memory. It runs a bitonic sort, except
// that a merge of two runs that are long enough goes on with the larger half alone. For k = 1 that
// is a reduction tree.
#pragma once

#include <lowp/team.hpp>
#include <lowp/top_k/problem.hpp>

namespace lowp::top_k {

/// The lists from `first` on, `count` of them, of parts of 2^part_bits columns.
template <class Bits>
LOWP_INLINE void select(gpu /*shape*/, const Problem<Bits>& problem, u32 first, u32 count,
                        u32 part_bits) {
  Entry* const entries = *local_memory<Entry[1U << kGpuPartBits]>();
  // Short parts give each item one pair.
  const u32 most_parts = lowp::max(2 * group_items() >> part_bits, 1U);
  const u32 own = static_cast<u32>(this_item().get_group(0)) * most_parts;
  const u32 parts = lowp::min(count - own, most_parts);
  const auto each = [](u32 total, auto f) LOWP_LAMBDA {
#pragma nounroll
    for (u32 k = local_id(); k < total; k += group_items()) {
      f(k);
    }
    barrier();
  };
  // Parts that share a group are whole rows, so they are all the same list of their rows.
  const u32 first_row = (first + own) / problem.made.per_row;
  const u32 list = (first + own) % problem.made.per_row;
  each(parts << part_bits, [&](u32 k) LOWP_LAMBDA {
    const u32 column = (list << part_bits) + (k & ~(~0U << part_bits));
    const Bits* const x = problem.x.row(first_row + (k >> part_bits));
    entries[k] = entry_of(column < problem.columns ? problem.keys(u32{x[column]}) : kNoKey, column);
  });

  const u32 kept_bits = 32 - sycl::clz(problem.made.length - 1);
#pragma nounroll
  for (u32 level = 1; level <= part_bits; ++level) {
    // In each block of 2^level entries, puts the larger of 2^pair_bits pairs first.
    const auto order = [&](u32 pair_bits, auto pair) LOWP_LAMBDA {
      each(parts << (part_bits - level + pair_bits), [&](u32 k) LOWP_LAMBDA {
        Entry* const block = entries + (k >> pair_bits << level);
        const auto [i, j] = pair(k & ~(~0U << pair_bits));
        const Entry a = block[i], b = block[j];
        block[i] = lowp::max(a, b);
        block[j] = lowp::min(a, b);
      });
    };
    // Each half of a block starts with a sorted run. Pairing one with the other's reverse leaves
    // two bitonic runs, with the larger entries in the first.
    const u32 run_bits = lowp::min(level - 1, kept_bits);
    const u32 last = (1U << (level - 1)) + (1U << run_bits) - 1;
    order(run_bits, [&](u32 k) LOWP_LAMBDA { return std::pair(k, last - k); });
#pragma nounroll
    for (u32 gap = 1U << run_bits >> 1; gap > 0; gap /= 2) {
      order(lowp::min(level, kept_bits) - 1,
            [&](u32 k) LOWP_LAMBDA { return std::pair(k + (k & -gap), k + (k & -gap) + gap); });
    }
  }

  each(parts << kept_bits, [&](u32 k) LOWP_LAMBDA {
    if (const u32 part = k >> kept_bits, rank = k - (part << kept_bits);
        rank < problem.made.length) {
      problem.put(first_row + part, list, rank, entries[(part << part_bits) + rank]);
    }
  });
}

} // namespace lowp::top_k
