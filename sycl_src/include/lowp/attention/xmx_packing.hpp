// The keys and values of attention as operands of the matrix units (see xmx.hpp beside this file),
// and the launch that packs them so from a cache of any format.
//
// If the queries, keys and values are all float16, the operands are too. Otherwise each number is
// the sum of up to three terms of bfloat16, which has the range of float32.
#pragma once

#include <lowp/attention/problem.hpp>
#include <lowp/xmx.hpp>

/// `packed` has `head_tiles` tiles for each head from `first_head` on, which counts through all
/// sequences.
#define LOWP_PACKED_ARGUMENTS                                                                      \
  LOWP_OUT(packed), lowp::u32 first_head, lowp::u32 head_tiles, lowp::u32 key_terms,               \
      lowp::u32 value_terms
#define LOWP_PACKED                                                                                \
  lowp::attention::Packed {                                                                        \
    LOWP_AT(char, packed), first_head, head_tiles, key_terms, value_terms,                         \
        lowp::ceil_div(key_size, lowp::kXmxKeys) * lowp::kXmxKeys,                                 \
        lowp::ceil_div(value_size, task_columns) * task_columns                                    \
  }

namespace lowp::attention {

/// Takes a term off each of 8 numbers, and gives those in pairs. A number of which a term could be
/// a subnormal of bfloat16 gives NaN, so that the rows which meet it are made again.
template <class Element> LOWP_INLINE Lanes<u32, 4> take_terms(Lanes<float, 8>& rest, u32 term) {
  u32 codes[8];
  unrolled<8>([&](u32 k) LOWP_LAMBDA {
    const float number = rest[k];
    const bool is_tiny = term == 0 && number != 0 && lowp::abs(number) < 0x1p-100F;
    codes[k] = encode(Element(), is_tiny ? kQuietNan : number);
    rest[k] = number - Element::decode(codes[k]);
  });
  return generate<Lanes<u32, 4>>([&](int k) { return codes[2 * k] | codes[2 * k + 1] << 16; });
}

/// A tile holds kXmxKeys keys. For each term of the keys and each 16 of their columns, it has those
/// columns of each key. For each term of the values and each 16 keys, it has each column of those
/// keys. It ends with the largest magnitude in each key's value, as the first two rows of a matrix
/// whose others do not count, and with the sum of those as a float.
struct Packed {
  static constexpr u32 kPanelBytes = 2 * kXmxKeys * xmx::kDepth;
  char* data;
  u32 first_head;
  u32 head_tiles;
  u32 key_terms;
  u32 value_terms;
  /// These two are padded with zeros.
  u32 key_size;
  u32 value_size;

  // These are offsets in bytes: of a tile in `data`, and of a part in its tile.
  LOWP_INLINE u32 tile(u32 head, u32 number) const {
    return ((head - first_head) * head_tiles + number) *
           (largest(0) + 2 * xmx::kRows * xmx::kDepth);
  }
  LOWP_INLINE u32 keys(u32 term, u32 column) const {
    return (term * key_size + column) / xmx::kDepth * kPanelBytes;
  }
  LOWP_INLINE u32 values(u32 term, u32 key) const {
    return keys(key_terms, 0) +
           2 * (term * kXmxKeys + key / xmx::kDepth * xmx::kDepth) * value_size;
  }
  LOWP_INLINE u32 largest(u32 key) const { return values(value_terms, 0) + 2 * key; }

  template <class T> LOWP_INLINE T* at(u32 offset) const { return pointer_to<T>(data + offset); }
};

/// The key with which the first tile of a head starts: the first that any query sees.
LOWP_INLINE u32 first_packed_key(const Problem& problem, const Task& task) {
  return problem.seen(task, {task.batch, 0, 0}).first;
}

/// A work-group packs one tile. Keys past the length are not read, and become zeros.
template <class Cache>
LOWP_INLINE void pack(const Problem& problem, Packed packed, bool in_half, const Cache& keys,
                      const Cache& values) {
  const auto number = static_cast<u32>(this_item().get_group(0));
  const u32 head = packed.first_head + number / packed.head_tiles;
  Task task{};
  task.batch = head / problem.kv_heads;
  task.kv_head = head % problem.kv_heads;
  task.length = problem.lengths.of(task.batch, problem.capacity);
  const u32 tile = number % packed.head_tiles;
#pragma nounroll
  for (u32 r = tile * group_items() + local_id(); r < problem.group * problem.queries;
       r += packed.head_tiles * group_items()) {
    problem.mark(task, r) = 0;
  }
  const u32 first = first_packed_key(problem, task) + tile * kXmxKeys;
  if (first >= task.length) {
    return;
  }
  const u32 start = packed.tile(head, tile);
  const u32 key = local_id() % kXmxKeys;
  // Calls f(column, term, the terms of 8 columns) for this item's part of a key or a value.
  const auto for_each = [&](const Cache& cache, u32 size, u32 padded, u32 terms,
                            auto f) LOWP_LAMBDA {
    float largest = 0;
#pragma nounroll
    for (u32 column = local_id() / kXmxKeys * 8; column < padded;
         column += group_items() / kXmxKeys * 8) {
      Lanes<float, 8> rest(0);
      if (first + key < task.length && column < size) {
        const auto count = static_cast<int>(lowp::min(size - column, 8U));
        cache.with_reader(cache.head_of(task), [&](auto read) LOWP_LAMBDA {
          rest = read(Span<8, Access::checked>{first + key, column, count});
        });
        unrolled<8>([&](int k) LOWP_LAMBDA {
          rest[k] = k < count ? rest[k] : 0.0F;
          largest = lowp::fmax(largest, lowp::abs(float{rest[k]}));
        });
      }
#pragma nounroll
      for (u32 term = 0; term < terms; ++term) {
        f(column, term, in_half ? take_terms<Half>(rest, term) : take_terms<BFloat16>(rest, term));
      }
    }
    return largest;
  };
  for_each(keys, problem.key_size, packed.key_size, packed.key_terms,
           [&](u32 column, u32 term, Lanes<u32, 4> pairs) LOWP_LAMBDA {
             u32* const panel = packed.at<u32>(start + packed.keys(term, column));
             store(panel + (key * xmx::kDepth + column % xmx::kDepth) / 2, pairs);
           });
  const float own = for_each(values, problem.value_size, packed.value_size, packed.value_terms,
                             [&](u32 column, u32 term, Lanes<u32, 4> pairs) LOWP_LAMBDA {
                               u16* const panel = packed.at<u16>(start + packed.values(term, key));
                               unrolled<8>([&](u32 k) LOWP_LAMBDA {
                                 panel[(column + k) * xmx::kDepth + key % xmx::kDepth] =
                                     pairs[k / 2] >> k % 2 * 16;
                               });
                             });
  auto& of_items = *local_memory<float[kMaxTeamGroup]>();
  of_items[local_id()] = own;
  barrier();
  float largest = 0;
#pragma nounroll
  for (u32 item = key; item < group_items(); item += kXmxKeys) {
    largest = lowp::max(largest, of_items[item]);
  }
  const float sum = fold_team(*local_memory<TeamSlots>(), kXmxKeys, largest, Plus());
  if (local_id() < kXmxKeys) {
    *packed.at<u16>(start + packed.largest(key)) =
        in_half ? encode(Half(), largest) : encode(BFloat16(), largest);
  }
  if (local_id() == 0) {
    *packed.at<float>(start + packed.largest(kXmxKeys)) = sum;
  }
}

} // namespace lowp::attention
