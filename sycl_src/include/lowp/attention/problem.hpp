// What every kernel of attention knows besides the keys and values.
// lowp_sycl/products/attention.py is the other half of this contract.
//
// The query heads that share a head of keys are worked on together, so the keys are read once.
// Their queries are the rows of one matrix, which is cut into query blocks. The blocks are numbered
// through all heads of keys and all sequences, and a launch has a range of them.
//
// A task takes one block, and goes through the keys that its rows see a tile at a time, with an
// online softmax. For each row it keeps the largest score so far, the sum of e^(score - largest),
// and the values summed under the same weights. When the largest grows, both sums shrink to match.
// softmax.hpp has that arithmetic.
//
// Where the keys are many or the blocks too few to fill the device, a block's keys are cut into
// sections (split-KV). Each task then leaves the weighted means of its values with its Totals, and
// a last launch combines them.
#pragma once

#include <lowp/attention/softmax.hpp>
#include <lowp/linear/product.hpp>

/// An array of shape (batches, heads, queries, columns), whose columns are adjacent.
#define LOWP_HEADS_STEPS(name)                                                                     \
  lowp::i64 name##_batch, lowp::i64 name##_head, lowp::i64 name##_query, lowp::u32 name##_type
#define LOWP_HEADS(name)                                                                           \
  {LOWP_AT(char, name), name##_batch, name##_head, name##_query, lowp::AnyValue(name##_type)}

#define LOWP_RESULTS_ARGUMENTS                                                                     \
  LOWP_OUT(out), LOWP_HEADS_STEPS(out), LOWP_IN(sinks), LOWP_HEADS_STEPS(sinks),                   \
      LOWP_OUT(partials), lowp::u32 kv_heads, lowp::u32 query_group, lowp::u32 queries,            \
      lowp::u32 value_size, lowp::u32 block_rows, lowp::u32 first_block, lowp::u32 blocks,         \
      lowp::u32 sections, LOWP_OUT(marks), lowp::u32 only_marked, float scale, float softcap
#define LOWP_RESULTS                                                                               \
  lowp::attention::Results {                                                                       \
    LOWP_HEADS(out), LOWP_HEADS(sinks), LOWP_AT(float, partials), kv_heads, query_group, queries,  \
        value_size, block_rows, first_block, blocks, sections, LOWP_AT(lowp::u8, marks),           \
        only_marked != 0, lowp::attention::Scaling {                                               \
      softcap != 0.0F ? softcap : scale                                                            \
    }                                                                                              \
  }

#define LOWP_PROBLEM_ARGUMENTS                                                                     \
  LOWP_RESULTS_ARGUMENTS, LOWP_IN(q), LOWP_HEADS_STEPS(q), LOWP_IN(mask), LOWP_HEADS_STEPS(mask),  \
      LOWP_IN(lengths), lowp::i64 lengths_step, lowp::u32 length_bytes, lowp::u32 length,          \
      LOWP_OUT(report), lowp::u32 capacity, lowp::u32 key_size, lowp::u32 task_columns,            \
      lowp::u32 first_section, lowp::u32 causal, lowp::u32 window, lowp::u32 mask_by_key,          \
      float inverse_softcap
#define LOWP_PROBLEM                                                                               \
  lowp::attention::Problem {                                                                       \
    LOWP_RESULTS, LOWP_HEADS(q), LOWP_HEADS(mask),                                                 \
        {LOWP_AT(char, lengths), lengths_step, length_bytes, length, LOWP_AT(lowp::u32, report)},  \
        capacity, key_size, task_columns, first_section, causal != 0, window, mask_by_key != 0,    \
        scale, softcap, inverse_softcap                                                            \
  }

namespace lowp::attention {

/// Which query a row is.
struct Place {
  u32 batch;
  u32 head;
  u32 query;
};

template <class Char> struct Heads {
  Char* data;
  i64 batch_step;
  i64 head_step;
  i64 query_step;
  AnyValue type;

  /// A matrix with this one row.
  LOWP_INLINE linear::Values<Char> row(Place at) const {
    const i64 first = at.batch * batch_step + at.head * head_step + at.query * query_step;
    return {{data + first * element_bytes(type), 0}, type};
  }
};

/// What a row has besides its sums of values.
struct Totals {
  Score<float> top; ///< the largest
  float weights;
  /// On the matrix units: for each tile of keys, the weighted sum of each value's largest
  /// magnitude, squared, and summed over the tiles. Rounding errors grow with its root.
  float energy = 0;
};

/// Whether a sum of values is so much smaller than its addends that weights of 16 significant bits
/// could leave it with an error of a quarter of bfloat16's ulp. So it is if the squares underflow.
LOWP_INLINE bool cancels(float sum, float energy) { return !(energy < sum * sum * 0x1p12F); }

/// The matrix units have only the fast path, and mark a row whose largest score is past this. Up to
/// here a score that counts is rounded by at most 2^-15, which a result of 16 bits does not show.
inline constexpr float kXmxScoreLimit = 512.0F;

/// Neighbouring rows that share a head of keys.
struct Block {
  u32 number; ///< within the launch
  u32 batch;
  u32 kv_head;
  u32 first_row;
  u32 rows;
};

/// Which rows a launch has, and where their results go.
struct Results {
  Heads<char> out;
  Heads<const char> sinks; ///< one column; its type is 0 if there are none
  /// For each row of each block and each section: the means of the values, and then its Totals.
  float* partials;
  u32 kv_heads;
  u32 group; ///< the heads of queries for each of those
  u32 queries;
  u32 value_size;
  u32 block_rows;
  u32 first_block;
  u32 blocks;
  u32 sections;
  /// A byte for each row of all heads. The kernel on the matrix units sets those of the rows that
  /// it cannot get right, and launches with `only_marked` then make just those again.
  u8* marks;
  bool only_marked;
  Scaling scaling;

  LOWP_INLINE u8& mark(const Block& block, u32 r) const {
    return marks[(block.batch * kv_heads + block.kv_head) * group * queries + block.first_row + r];
  }

  LOWP_INLINE bool is_left_out(const Block& block, u32 r) const {
    return r >= block.rows || (only_marked && mark(block, r) == 0);
  }

  LOWP_INLINE Block block(u32 number) const {
    const u32 all_rows = group * queries;
    const u32 in_head = ceil_div(all_rows, block_rows);
    const u32 head = (first_block + number) / in_head;
    const u32 first_row = (first_block + number - head * in_head) * block_rows;
    return {number, head / kv_heads, head % kv_heads, first_row,
            lowp::min(all_rows - first_row, block_rows)};
  }

  /// Of the block's r-th row. One past the last repeats that.
  LOWP_INLINE Place place(const Block& block, u32 r) const {
    const u32 row = block.first_row + lowp::min(r, block.rows - 1);
    return {block.batch, block.kv_head * group + row % group, row / group};
  }

  LOWP_INLINE float* partial(const Block& block, u32 r, u32 section) const {
    return partials + (u64{block.number * block_rows + r} * sections + section) * (value_size + 4);
  }

  LOWP_INLINE Totals& totals(const Block& block, u32 r, u32 section) const {
    return *reinterpret_cast<Totals*>(partial(block, r, section) + value_size);
  }

  /// Stores a span of a row, from its means over all keys. The sink joins only here, so it counts
  /// once.
  template <class S, class F> LOWP_INLINE void store(Place at, S span, F means, Totals all) const {
    if (sinks.type.word != 0 && all.weights > 0.0F) {
      const Score<float> sink{0.0F, sinks.row(at).load(linear::element(0, 0))};
      // The larger of the sink and the top has a weight of 1.
      const float above = scaling.difference(sink, all.top);
      const float smaller = weight(0.0F - lowp::abs(above), 0.0F);
      const float of_keys = above > 0.0F ? all.weights * smaller : all.weights;
      means *= math::quotient(of_keys, of_keys + (above > 0.0F ? 1.0F : smaller));
    }
    out.row(at).store(span, means);
  }

  /// The last launch of split-KV, for a span of one of the launch's blocks * block_rows rows.
  template <class S> LOWP_INLINE void combine(u32 row, S span) const {
    const Block own = block(row / block_rows);
    const u32 r = row % block_rows;
    if (is_left_out(own, r)) {
      return;
    }
    Totals all{{}, 0};
#pragma nounroll
    for (u32 section = 0; section < sections; ++section) {
      all.top = scaling.larger(all.top, totals(own, r, section).top);
    }
    const auto summed = [&]<class Columns>(Columns columns, float zoom = 1.0F) LOWP_LAMBDA {
      Lanes<float, Columns::lanes> sums(0);
      all = {all.top, 0};
#pragma nounroll
      for (u32 section = 0; section < sections; ++section) {
        const Totals left = totals(own, r, section);
        const float factor = scaling.exact_weight(left.top, all.top);
        const auto means = rows_of(reinterpret_cast<const u32*>(partial(own, r, section)), 0);
        sums = lowp::fma(as<float>(means.load(columns)), left.weights * factor * zoom, sums);
        all.weights = lowp::fma(left.weights, factor, all.weights);
        all.energy = lowp::fma(left.energy * factor, factor, all.energy);
      }
      return sums;
    };
    auto sums = summed(span);
    const bool is_lowered = any(!(lowp::abs(sums) < kInfinity));
    if (is_lowered) [[unlikely]] {
      sums = summed(span, kLowered);
    }
    store(place(own, r), span, mean(sums, all.weights, is_lowered), all);
    // The sections of the matrix units may cancel each other. As a rule, one of the first columns
    // shows that they do not.
    if (span.column == 0 && all.energy > 0) {
      u32 column = 0;
#pragma nounroll
      while (column < value_size && cancels(summed(linear::element(0, column)), all.energy)) {
        ++column;
      }
      if (column == value_size || is_far(all.top.added, kXmxScoreLimit)) {
        mark(own, r) = 1;
      }
    }
  }
};

/// How many keys each sequence has: one number, or an array of integers of 4 or 8 bytes.
struct Lengths {
  const char* data;
  i64 step;
  u32 bytes; ///< 0 for the number
  u32 number;
  u32* first_bad;

  /// A length past the capacity is reported, and counts as 0.
  LOWP_INLINE u32 of(u32 batch, u32 capacity) const {
    const u64 length = bytes == 0   ? number
                       : bytes == 8 ? pointer_to<u64>(data)[batch * step]
                                    : pointer_to<u32>(data)[batch * step];
    if (length > capacity) [[unlikely]] {
      atomic_lower(*first_bad, 0);
      return 0;
    }
    return static_cast<u32>(length);
  }
};

struct Task : Block {
  u32 section;
  u32 length;
  Share keys;
  Share columns; ///< of the values
};

struct Problem : Results {
  Heads<const char> q;
  Heads<const char> mask; ///< its type is 0 if there is none
  Lengths lengths;
  u32 capacity;
  u32 key_size;
  u32 task_columns;
  u32 first_section; ///< of this launch
  bool causal;
  u32 window; ///< the capacity if there is none
  /// Or else a query has one number for all keys, repeated to fill one vector load.
  bool mask_by_key;
  float scale;
  float softcap; ///< 0 if there is none
  float inverse_softcap;

  /// That of this work-group, for tiles of `tile` keys. Tasks with neighbouring numbers read the
  /// same keys, which are then in the cache. The sections share just the keys that the block sees.
  LOWP_INLINE Task own_task(u32 tile) const {
    auto number = static_cast<u32>(this_item().get_group(0));
    const auto next_index = [&](u32 count) LOWP_LAMBDA {
      return std::exchange(number, number / count) % count;
    };
    const u32 column = next_index(ceil_div(value_size, task_columns)) * task_columns;
    Task task{};
    static_cast<Block&>(task) = block(next_index(blocks));
    task.columns = {column, lowp::min(column + task_columns, value_size)};
    task.section = first_section + number;
    task.length = lengths.of(task.batch, capacity);
    const u32 start = seen(task, place(task, 0)).first;
    const u32 end = seen(task, place(task, task.rows - 1)).end;
    const u32 size = ceil_div(end - start, sections * tile) * tile;
    const u32 first = start + task.section * size;
    task.keys = {first, lowp::min(first + size, end)};
    return task;
  }

  /// The keys that a query sees, but for the mask.
  LOWP_INLINE Share seen(const Task& task, Place at) const {
    const u32 later_queries = causal ? queries - 1 - at.query : 0;
    const u32 end = task.length - lowp::min(later_queries, task.length);
    return {end - lowp::min(window, end), end};
  }

  /// The mask of a span of keys, or zeros if there is none.
  template <class S> LOWP_INLINE Lanes<float, S::lanes> mask_of(Place at, S keys) const {
    keys.column = mask_by_key ? keys.column : 0;
    return mask.type.word == 0 ? Lanes<float, S::lanes>(0.0F) : mask.row(at).load(keys);
  }

  /// The scores of the keys from `first` on, from their products with a query and their mask.
  template <class F>
  LOWP_INLINE Score<F> scores(F products, F added, u32 first, Share visible) const {
    if (softcap != 0.0F) {
      products = math::tanh(products * scale * inverse_softcap);
    }
    const auto key = lane_numbers<Like<u32, F>>() + first;
    return {products, key >= visible.first && key < visible.end ? added : F(-kInfinity)};
  }

  /// The keys of the task that a query sees, but for the mask.
  LOWP_INLINE Share visible(const Task& task, Place at) const {
    const Share all = seen(task, at);
    return {lowp::max(all.first, task.keys.first), lowp::min(all.end, task.keys.end)};
  }

  /// Takes a span of the means of the values of the task's r-th row.
  template <class S, class F>
  LOWP_INLINE void finish(const Task& task, u32 r, S span, F means, Totals own) const {
    if (sections == 1) {
      store(place(task, r), span, means, own);
      return;
    }
    float* const left = partial(task, r, task.section);
    rows_of(reinterpret_cast<u32*>(left), 0).store(span, as<u32>(means));
    if (span.column == 0) {
      totals(task, r, task.section) = own;
    }
  }
};

} // namespace lowp::attention
