// top_k's first launch in the CPU shape. An item scans a part against a threshold, the smallest key
// that it keeps. Few elements pass that, so most are only seen as lanes of a maximum.
#pragma once

#include <lowp/top_k/problem.hpp>

namespace lowp::top_k {

using Keys = Lanes<i32, kCpuLanes>;

/// The largest entries so far, sorted in the lanes of two vectors. An insertion has no branch.
struct SortedLanes {
  u32 count;
  Keys keys = kNoKey;
  Keys indices = 0;

  LOWP_INLINE i32 threshold() const { return keys[count - 1]; }

  LOWP_INLINE void offer(i32 key, u32 index) {
    const auto shifted = [](Keys v) LOWP_LAMBDA {
      return __builtin_shufflevector(v, Keys(INT32_MAX), 16, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11,
                                     12, 13, 14);
    };
    const Keys before = shifted(keys);
    indices = before < key ? shifted(indices) : keys < key ? Keys(as<i32>(index)) : indices;
    keys = lowp::max(keys, lowp::min(before, key));
  }

  /// Calls f(rank, entry) for each.
  template <class F> LOWP_INLINE void drain(F f) const {
#pragma nounroll
    for (u32 rank = 0; rank < count; ++rank) {
      f(rank, entry_of(keys[rank], indices[rank]));
    }
  }
};

/// The same for any count, as a binary heap in memory whose root is the smallest.
struct Heap {
  u32 count;
  Entry* entries;

  LOWP_INLINE Heap(u32 count, Entry* memory) : count(count), entries(memory) {
    for (u32 k = 0; k < count; ++k) {
      entries[k] = entry_of(kNoKey, 0);
    }
  }

  LOWP_INLINE i32 threshold() const { return key_of(entries[0]); }

  LOWP_INLINE void offer(i32 key, u32 index) const {
    if (key > threshold()) {
      replace_root(entry_of(key, index));
    }
  }

  /// f may write to the heap's memory at `rank`, which is then free.
  template <class F> LOWP_INLINE void drain(F f) {
    while (count > 0) {
      const Entry smallest = entries[0];
      replace_root(entries[--count]);
      f(count, smallest);
    }
  }

  LOWP_INLINE void replace_root(Entry entry) const {
    u32 hole = 0;
    for (u32 child = 1; child < count; hole = child, child = 2 * child + 1) {
      child += entries[lowp::min(child + 1, count - 1)] < entries[child] ? 1 : 0;
      if (entry <= entries[child]) {
        break;
      }
      entries[hole] = entries[child];
    }
    entries[hole] = entry;
  }
};

/// Each lane's largest key among kChunk elements, at three instructions for a vector. The largest
/// float is the signed maximum of the codes, or if all are negative their unsigned minimum. A
/// negative NaN is their unsigned maximum.
template <class Bits> LOWP_INLINE Keys largest_keys(const Problem<Bits>& problem, const Bits* x) {
  auto high = load<kCpuLanes>(x);
  auto low = high;
  auto signed_high = as<std::make_signed_t<Bits>>(high);
  unrolled<kChunk / kCpuLanes - 1>([&](u64 k) LOWP_LAMBDA {
    const auto codes = load<kCpuLanes>(x + (k + 1) * kCpuLanes);
    high = lowp::max(high, codes);
    low = lowp::min(low, codes);
    signed_high = lowp::max(signed_high, as<std::make_signed_t<Bits>>(codes));
  });
  const auto keys = [&](auto codes) LOWP_LAMBDA { return problem.keys(to<u32>(as<Bits>(codes))); };
  return lowp::max(keys(signed_high), lowp::max(keys(high), keys(low)));
}

/// The lists from `first` on, `count` of them, of parts of 2^part_bits columns.
template <class Bits>
LOWP_INLINE void select(cpu /*shape*/, const Problem<Bits>& problem, u32 first, u32 count,
                        u32 part_bits) {
  for_each_own<cpu>(count, [&](u32 number) LOWP_LAMBDA {
    const u32 row = (first + number) / problem.made.per_row;
    const u32 list = (first + number) % problem.made.per_row;
    const u32 start = list << part_bits;
    const u32 end = lowp::min(start + (1U << part_bits), problem.columns);
    const Bits* const x = problem.x.row(row);
    const auto scan = [&](auto best) LOWP_LAMBDA {
      i32 threshold = kNoKey;
#pragma nounroll
      for (u32 column = start; column < end; column += kChunk) {
        if (column + kChunk <= end && !any(largest_keys(problem, x + column) > threshold)) {
          continue;
        }
        for_each_span(column, lowp::min(column + kChunk, end), false, [&](auto span) LOWP_LAMBDA {
          const Keys keys = problem.keys(get<false>(x, span));
          if (any(keys > threshold)) {
            i32 each[kCpuLanes];
            store(each, keys);
#pragma nounroll
            for (int k = 0; k < span.count; ++k) {
              best.offer(each[k], span.column + k);
            }
            threshold = best.threshold();
          }
        });
      }
      best.drain([&](u32 rank, Entry entry) LOWP_LAMBDA { problem.put(row, list, rank, entry); });
    };
    const u32 kept = lowp::min(problem.made.length, end - start);
    if (kept <= kCpuLanes) {
      scan(SortedLanes{kept});
    } else {
      scan(Heap(kept, problem.made.of(row, list)));
    }
  });
}

} // namespace lowp::top_k
