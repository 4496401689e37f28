// What every kernel of attention knows besides the keys and values.
// lowp_sycl/products/attention.py is the other half of this contract.
//
// The query heads that share a head of keys are worked on together, so the keys are read once.
// Their queries are the rows of one matrix. A task takes some of those rows, and goes through its
// keys a tile at a time. For each row it keeps the largest score so far, the sum of e^(score -
// largest), and the values summed under the same weights. When the largest grows, both sums shrink
// to match.
//
// Where the rows are too few to fill the device, the keys are cut into sections. Each task then
// leaves those three things, and a second launch combines them.
#pragma once

#include <lowp/linear/product.hpp>
#include <lowp/math.hpp>

/// An array of shape (batches, heads, queries, columns), whose columns are adjacent.
#define LOWP_HEADS_STEPS(name)                                                                     \
  lowp::i64 name##_batch, lowp::i64 name##_head, lowp::i64 name##_query, lowp::u32 name##_type
#define LOWP_HEADS(name)                                                                           \
  {LOWP_AT(char, name), name##_batch, name##_head, name##_query, lowp::AnyValue(name##_type)}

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

/// What the sections leave: for each row and section, the sums of values, then the largest score
/// and the sum of weights.
struct Partials {
  float* data;
  u32 heads;
  u32 queries;
  u32 sections;
  u32 value_size;

  LOWP_INLINE float* of(Place at, u32 section) const {
    const u64 row = (u64{at.batch} * heads + at.head) * queries + at.query;
    return data + (row * sections + section) * (value_size + 2);
  }
};

/// e^(score - top), for a `top` that is no smaller. It is 0 for a score of -infinity.
template <class F> LOWP_INLINE F weight(F score, float top) {
  return math::short_exp(lowp::max(score - (top > -kInfinity ? top : 0.0F), -88.0F));
}

/// What turns a sum of values into their mean. A query that has seen nothing gives zeros.
LOWP_INLINE float mean_factor(float weights) {
  return weights > 0.0F ? math::quotient(1.0F, weights) : weights;
}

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

struct Task {
  u32 batch;
  u32 kv_head;
  u32 section;
  u32 first_row;
  u32 rows;
  u32 length;
  Share keys;
  Share columns; ///< of the values
};

struct Problem {
  Heads<char> out;
  Heads<const char> q;
  Heads<const char> mask; ///< its type is 0 if there is none
  Partials partials;
  Lengths lengths;
  u32 kv_heads;
  u32 capacity;
  u32 key_size;
  u32 task_rows;
  u32 task_columns;
  bool causal;
  float scale;

  LOWP_INLINE u32 group() const { return partials.heads / kv_heads; }

  /// That of this work-group, for tiles of `tile` keys. Tasks with neighbouring numbers read the
  /// same keys, which are then in the cache.
  LOWP_INLINE Task own_task(u32 tile) const {
    auto number = static_cast<u32>(this_item().get_group(0));
    const auto next_index = [&](u32 count) LOWP_LAMBDA {
      return std::exchange(number, number / count) % count;
    };
    const u32 all_rows = group() * partials.queries;
    Task task{};
    task.first_row = next_index(ceil_div(all_rows, task_rows)) * task_rows;
    task.rows = lowp::min(all_rows - task.first_row, task_rows);
    const u32 column = next_index(ceil_div(partials.value_size, task_columns)) * task_columns;
    task.columns = {column, lowp::min(column + task_columns, partials.value_size)};
    task.section = next_index(partials.sections);
    task.kv_head = next_index(kv_heads);
    task.batch = number;
    task.length = lengths.of(task.batch, capacity);
    const u32 size = ceil_div(task.length, partials.sections * tile) * tile;
    const u32 first = task.section * size;
    task.keys = {first, lowp::min(first + size, seen(task, place(task, task.rows - 1)))};
    return task;
  }

  /// Of the task's r-th row. One past the last repeats that.
  LOWP_INLINE Place place(const Task& task, u32 r) const {
    const u32 row = task.first_row + lowp::min(r, task.rows - 1);
    return {task.batch, task.kv_head * group() + row % group(), row / group()};
  }

  /// The query sees the keys before this one.
  LOWP_INLINE u32 seen(const Task& task, Place at) const {
    const u32 later_queries = causal ? partials.queries - 1 - at.query : 0;
    return task.length - lowp::min(later_queries, task.length);
  }

  /// The scores of a span of keys, from their products with the query. A hidden key may hold NaN.
  template <class S, class F> LOWP_INLINE F scores(Place at, S keys, F products) const {
    if (mask.type.word == 0) {
      return products * scale;
    }
    const F added = mask.row(at).load(keys);
    return added == -kInfinity ? added : lowp::fma(products, scale, added);
  }

  /// Takes a span of a row's sums of values.
  template <class S, class F>
  LOWP_INLINE void finish(const Task& task, Place at, S span, F sums, float top,
                          float weights) const {
    if (partials.sections == 1) {
      out.row(at).store(span, sums * mean_factor(weights));
      return;
    }
    float* const left = partials.of(at, task.section);
    rows_of(reinterpret_cast<u32*>(left), 0).store(span, as<u32>(sums));
    if (span.column == 0) {
      left[partials.value_size] = top;
      left[partials.value_size + 1] = weights;
    }
  }
};

/// The second launch, for a span of one row.
template <class S> LOWP_INLINE void combine(Heads<char> out, Partials partials, u32 row, S span) {
  const u32 head = row / partials.queries;
  const Place at{head / partials.heads, head % partials.heads, row % partials.queries};
  float top = -kInfinity;
#pragma nounroll
  for (u32 section = 0; section < partials.sections; ++section) {
    top = lowp::max(top, partials.of(at, section)[partials.value_size]);
  }
  Lanes<float, S::lanes> sums(0);
  float weights = 0;
#pragma nounroll
  for (u32 section = 0; section < partials.sections; ++section) {
    const float* const left = partials.of(at, section);
    const float factor = weight(left[partials.value_size], top);
    sums = lowp::fma(as<float>(rows_of(reinterpret_cast<const u32*>(left), 0).load(span)), factor,
                     sums);
    weights = lowp::fma(left[partials.value_size + 1], factor, weights);
  }
  out.row(at).store(span, sums * mean_factor(weights));
}

} // namespace lowp::attention
