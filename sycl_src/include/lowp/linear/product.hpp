// What every kernel of out = x @ weights.T + bias knows besides the weights.
// lowp_sycl/products/launch.py is the other half of this contract.
#pragma once

#include <lowp/any_element.hpp>
#include <lowp/constants.hpp>
#include <lowp/spans.hpp>
#include <lowp/unroll.hpp>

/// `weights_extent` is (m, k), and `x_extent` is the rows of x, in all and in each batch. Those of
/// x, of the bias and of the output count through all batches. With 0 rows in each, `experts` holds
/// Groups. The weights are cut into a grid of parts: `part_extent` is the size of one, and
/// `parts_extent` their number on each axis. A `bias_type` of 0 stands for no bias.
/// `experts_extent` is the fields of Experts.
#define LOWP_PRODUCT_ARGUMENTS                                                                     \
  lowp::u64 weights_extent, lowp::u64 x_extent, lowp::u64 part_extent, lowp::u64 parts_extent,     \
      LOWP_ROWS_OUT(out), lowp::u32 out_type, LOWP_ROWS_IN(x), lowp::u32 x_type,                   \
      LOWP_ROWS_IN(bias), lowp::u32 bias_type, LOWP_IN(experts), lowp::u64 experts_extent
#define LOWP_VALUES(name) {LOWP_ROWS(char, name), lowp::AnyValue(name##_type)}
#define LOWP_PRODUCT                                                                               \
  lowp::linear::Product {                                                                          \
    lowp::Extent(weights_extent), lowp::Extent(x_extent), lowp::Extent(part_extent),               \
        lowp::Extent(parts_extent), LOWP_VALUES(out), LOWP_VALUES(x), LOWP_VALUES(bias), {         \
      LOWP_AT(lowp::u32, experts), static_cast<lowp::u32>(experts_extent >> 32),                   \
          static_cast<lowp::u32>(experts_extent)                                                   \
    }                                                                                              \
  }

/// With `is_sorted`, the rows of a mixture of experts are taken in the order that `route_experts`
/// has made.
#define LOWP_SORTED_ARGUMENTS lowp::u32 is_sorted, LOWP_IN(sorted_pairs), LOWP_IN(sorted_rows)
#define LOWP_SORTED                                                                                \
  lowp::linear::SortedRows {                                                                       \
    is_sorted != 0, LOWP_AT(lowp::u32, sorted_pairs), LOWP_AT(lowp::u32, sorted_rows)              \
  }

namespace lowp::linear {

/// A matrix of float32, float16 or bfloat16. `Char` is char or const char.
template <class Char> struct Values {
  Rows<Char> rows;
  AnyValue type;

  /// Lanes past the span's end are zero.
  template <class S> LOWP_INLINE Lanes<float, S::lanes> load(S span) const {
    return with_element(type, [&]<class E>(E e) LOWP_LAMBDA {
      return e.decode(rows_of(pointer_to<typename E::Bits>(rows.data), rows.stride).load(span));
    });
  }

  /// CPU: copies some columns of a row as float32, with zeros after them up to a whole span.
  LOWP_INLINE void copy_row(float* out, u32 row, Share columns) const {
    with_element(type, [&]<class E>(E e) LOWP_LAMBDA {
      const auto own = rows_of(pointer_to<typename E::Bits>(rows.data), rows.stride);
      for_each_span(columns.first, columns.end, false, [&](auto span) LOWP_LAMBDA {
        span.row = row;
        lowp::store(out + (span.column - columns.first), e.decode(own.load(span)));
      });
    });
  }

  LOWP_INLINE void look_ahead(u32 row, Share columns) const {
    const u32 size = element_bytes(type);
    prefetch(rows.data + (row * rows.stride + columns.first) * size, 0,
             (columns.end - columns.first) * size);
  }

  template <class S, class F> LOWP_INLINE void store(S span, F values) const {
    with_element(type, [&]<class E>(E e) LOWP_LAMBDA {
      rows_of(pointer_to<typename E::Bits>(rows.data), rows.stride).store(span, encode(e, values));
    });
  }
};

LOWP_INLINE Span<1, Access::single> element(u32 row, u32 column) { return {row, column, 1}; }

/// A sum of products, and a measure of the error that rounding the activations has left in it.
struct Total {
  float sum = 0;
  float noise = 0;
};

/// Adds the bias to sums, and rounds them once.
template <class S, class F>
LOWP_INLINE void finish(Values<char> out, Values<const char> bias, S span, F sums) {
  out.store(span, bias.type.word == 0 ? sums : sums + bias.load(span));
}

/// With a `count` other than 0, the weights are a stack of that many matrices, and `chosen` has the
/// one for each batch. A quantized stack is read as one matrix, in which each has `rows`. For
/// floats, `rows` is 0 and the BatchSteps lead to the matrix.
struct Experts {
  const u32* chosen;
  u32 count;
  u32 rows;
};

/// Neighbouring rows of x that have one expert, and that one task takes. `route_experts` makes
/// them.
struct Group {
  u32 expert;
  u32 first_row;
  u32 rows;
};

/// The row of x and that of the result, for each position among a launch's rows.
struct SortedRows {
  bool is_sorted;
  const u32* pairs;
  const u32* rows;

  LOWP_INLINE u32 of_x(u32 position) const { return is_sorted ? rows[position] : position; }
  LOWP_INLINE u32 of_out(u32 position) const { return is_sorted ? pairs[position] : position; }
};

/// The part of a product that one item, or on a GPU one work-group, computes.
struct Task {
  u32 matrix;    ///< the batch, or its expert
  u32 first_row; ///< of the weights
  u32 rows;      ///< none if the expert is out of range
  /// On a GPU, long rows may be cut into sections. A CPU takes all columns.
  u32 section;
  Share columns;
  u32 first_x_row;
  u32 x_rows; ///< at least 1

  /// A kernel that always takes kRowsOfX rows repeats the last one, and drops those results.
  LOWP_INLINE u32 x_row(u32 b) const { return first_x_row + lowp::min(b, x_rows - 1); }
};

struct Product {
  Extent weights;
  Extent x_rows;
  Extent part;
  Extent parts;
  Values<char> out;
  Values<const char> x;
  Values<const char> bias;
  Experts experts;

  /// That of this work-group, which on a CPU is one item. Tasks with neighbouring numbers read the
  /// same weights, which are then in the cache.
  LOWP_INLINE Task own_task(u32 most_x_rows = kRowsOfX) const {
    auto number = static_cast<u32>(this_item().get_group(0));
    // A GPU takes long to divide, and with one row of x never has to.
    const auto next_index = [&](u32 count) LOWP_LAMBDA {
      const u32 before = number;
      number = count <= 1 ? before : before < count ? 0 : before / count;
      return before - number * lowp::max(count, 1U);
    };
    const u32 n = x_rows.columns;
    const u32 x_row = next_index(ceil_div(n, most_x_rows)) * most_x_rows;
    const u32 row = next_index(parts.rows) * part.rows;
    const u32 section = next_index(parts.columns);
    const u32 column = section * part.columns;
    Group group{number, number * n + x_row, lowp::min(n - x_row, most_x_rows)};
    if (n == 0) {
      group = reinterpret_cast<const Group*>(experts.chosen)[number];
    } else if (experts.count != 0) {
      group.expert = experts.chosen[number];
    }
    const bool is_there = experts.count == 0 || group.expert < experts.count;
    return {group.expert,
            group.expert * experts.rows + row,
            is_there ? lowp::min(weights.rows - row, part.rows) : 0,
            section,
            {column, column + lowp::min(weights.columns - column, part.columns)},
            group.first_row,
            group.rows};
  }

  /// A span's columns are rows of the weights. Each section has its own matrix of sums, below that
  /// of the section before it.
  template <class S, class F> LOWP_INLINE void finish(Task task, S span, F sums) const {
    span.column -= task.matrix * experts.rows;
    span.row += task.section * x_rows.rows;
    linear::finish(out, bias, span, sums);
  }
};

/// Where each batch's float weights start. The batches form a matrix with rows of `inner`.
struct BatchSteps {
  u32 inner;
  i64 outer_step;
  i64 inner_step;

  LOWP_INLINE i64 offset(u32 batch) const {
    return batch / inner * outer_step + batch % inner * inner_step;
  }
};

} // namespace lowp::linear

#define LOWP_BATCH_ARGUMENTS lowp::u32 inner_batches, lowp::i64 outer_step, lowp::i64 inner_step
#define LOWP_BATCH_OFFSET(task)                                                                    \
  lowp::linear::BatchSteps{inner_batches, outer_step, inner_step}.offset((task).matrix)
