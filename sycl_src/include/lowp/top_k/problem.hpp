// What both launch shapes of top_k share. lowp_sycl/ops/top_k.py is the other half of this
// contract.
//
// A row is cut into parts, and a first launch gives each part's largest entries as a sorted list.
// Further launches merge neighbouring lists until one is left. Only integers are compared.
#pragma once

#include <lowp/spans.hpp>

namespace lowp::top_k {

/// An element's sort key above the complement of its index. So no two entries of a row are equal,
/// and of equal elements the earlier has the larger entry.
using Entry = i64;
/// Below the key of every element.
inline constexpr i32 kNoKey = INT32_MIN;

LOWP_INLINE Entry entry_of(i32 key, u32 index) { return i64{key} << 32 | ~index; }
LOWP_INLINE i32 key_of(Entry entry) { return static_cast<i32>(entry >> 32); }

/// The sorted lists of a launch's rows, each in `length` entries of memory.
struct Lists {
  Entry* entries;
  u32 per_row;
  u32 length;

  LOWP_INLINE Entry* of(u32 row, u32 list) const {
    return entries + u64{row * per_row + list} * length;
  }
};

/// `Bits` is the unsigned type of an element's width.
template <class Bits> struct Problem {
  Rows<const Bits> x;
  u32 columns;
  u32 infinity; ///< its bits
  /// What this launch makes. A row's only list is the result, and goes to `indices` and `values`.
  Lists made;
  u32* indices;
  Bits* values;
  bool has_values; ///< argmax has none

  /// Integers in the order of the floats. Both zeros have one key, and all NaNs the largest.
  template <class U> LOWP_INLINE Like<i32, U> keys(U codes) const {
    constexpr u32 kSign = 1U << (8 * sizeof(Bits) - 1);
    const U size = codes & (kSign - 1);
    return as<i32>(size > infinity ? U(INT32_MAX) : codes == size ? size : -size);
  }

  /// Stores the entry that has `rank` larger ones in its list.
  LOWP_INLINE void put(u32 row, u32 list, u32 rank, Entry entry) const {
    if (made.per_row > 1) {
      made.of(row, list)[rank] = entry;
      return;
    }
    const u32 index = ~static_cast<u32>(entry);
    indices[row * made.length + rank] = index;
    if (has_values) {
      values[row * made.length + rank] = x.row(row)[index];
    }
  }

  /// A multiway merge by ranking, for the entry at `position` among all of `given`. Its rank is the
  /// number of larger entries in the `ways` lists that are merged. Each list of `given` stands for
  /// `part` columns, so a row's last may be short.
  LOWP_INLINE void merge(Lists given, u32 part, u32 ways, u32 position) const {
    const u32 row = position / given.length / given.per_row;
    const u32 own = position / given.length % given.per_row;
    const u32 first = own / ways * ways;
    const u32 end = lowp::min(first + ways, given.per_row);
    const auto count = [&](u32 list) LOWP_LAMBDA {
      return list < end ? lowp::min(given.length, columns - list * part) : 0;
    };
    if (position % given.length >= count(own)) {
      return;
    }
    const Entry entry = given.entries[position];
    u32 rank = 0;
#pragma nounroll
    for (u32 list = first; list < end && rank < made.length; list += kMergeSearches) {
      // Binary searches in step, so that their loads overlap.
      u32 larger[kMergeSearches] = {};
#pragma nounroll
      for (u32 step = 1U << (31 - sycl::clz(given.length)); step > 0; step /= 2) {
        unrolled<kMergeSearches>([&](u32 k) LOWP_LAMBDA {
          const u32 probe = larger[k] + step;
          const bool is_there = probe <= count(list + k);
          const Entry other =
              given.entries[is_there ? (row * given.per_row + list + k) * given.length + probe - 1
                                     : position];
          larger[k] = other > entry ? probe : larger[k];
        });
      }
      unrolled<kMergeSearches>([&](u32 k) LOWP_LAMBDA { rank += larger[k]; });
    }
    if (rank < made.length) {
      put(row, own / ways, rank, entry);
    }
  }
};

} // namespace lowp::top_k
