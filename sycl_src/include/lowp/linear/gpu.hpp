// A product in the GPU shape, for weights that lie row by row, and an x of float32.
//
// A team works on kTeamRows rows of weights, so each activation that an item reads is used that
// often. Neighbouring items take neighbouring spans of a row. An item's columns and the order of
// all sums follow from the shape of the weights alone, so a result's bits do not depend on the
// other rows of x, or on the size of a work-group.
//
// Most formats have a quick way that is not right for all numbers. Each result is therefore judged,
// and the few that fail are made again the plain way: each weight in float32, times its activation.
//
// A Source gives the weights of a row. It has
//
//   kSpan                      the columns that an item takes at once
//   on(row, column, stride)    a copy that stands at that span, and `advance()`s by `stride`
//   columns plain()                    the span's weights, as something with `[]`
//
// and, if a row may end inside a span, `one(row, column)` for a single weight. Its quick way, if it
// has one, is
//
//   is_quick()                 whether these weights allow it
//   add(rows, column, x, totals)   adds the span of each row's source, times each row of x
//   Table, fill(table)         what it keeps in local memory, if anything
//   kNoiseFactor               a result is sound if its square is this many times its totals' noise
#pragma once

#include <lowp/linear/product.hpp>
#include <lowp/team.hpp>

namespace lowp::linear {

template <class Source>
concept HasQuickWay = requires(Source source) { source.is_quick(); };

struct NoTable {};
template <class Source> struct TableOf {
  using Table = NoTable;
};
template <class Source>
  requires requires { typename Source::Table; }
struct TableOf<Source> {
  using Table = Source::Table;
};

/// The results of a team. Result j is for its row j % kTeamRows of the weights, and its row
/// j / kTeamRows of x.
inline constexpr u32 kTeamResults = kTeamRows * kRowsOfX;
static_assert(kTeamResults <= kSmallTeam);

/// An item's columns: a span from `first` on, and another every `stride` columns up to `end`.
struct Turns {
  u32 first;
  u32 stride;
  u32 end;
};

/// The rows of x from the `first` of a task on.
struct RowsOfX {
  const Product& product;
  Task task;
  u32 first = 0;

  LOWP_INLINE u32 number(u32 b) const { return task.x_row(first + b); }
  LOWP_INLINE const float* floats(u32 b) const {
    return pointer_to<float>(product.x.rows.data) + number(b) * product.x.rows.stride;
  }
};

/// Adds a span of each of R rows of weights, times each of B rows of x.
template <u32 Span, u32 B, u32 R, class Weights>
LOWP_INLINE void add_floats(const Weights (&weights)[R], u32 column, const RowsOfX& x,
                            Total (&totals)[B][R]) {
  unrolled<Span / 4 * B>([&](u32 i) LOWP_LAMBDA {
    const u32 first = i / B * 4;
    const auto four = load<4>(x.floats(i % B) + column + first);
    unrolled<4 * R>([&](u32 j) LOWP_LAMBDA {
      float& sum = totals[i % B][j / 4].sum;
      sum = lowp::fma(weights[j / 4][first + j % 4], four[j % 4], sum);
    });
  });
}

template <class Source> class TeamProduct {
  static constexpr u32 kSpan = Source::kSpan;
  static_assert(kTeamRows == 2);

  struct alignas(16) Local {
    /// It comes first, since an entry's address is then only a shift of its number.
    typename TableOf<Source>::Table table;
    alignas(16) float sums[kTeamResults][kMaxTeamGroup];
    /// A result is sound if these add up to zero or more.
    float margins[HasQuickWay<Source> ? kTeamResults : 1][kMaxTeamGroup];
    /// For each team, at its first item's number: 1 for each result that is to be made again.
    u8 verdicts[kMaxTeamGroup];
  };

public:
  LOWP_INLINE TeamProduct(const Product& product, const Source& source)
      : product_(product), task_(product.own_task()), source_(source),
        team_(group_items() * kTeamRows == product.part.rows * kSmallTeam ? kSmallTeam
                                                                          : 2 * kSmallTeam),
        member_(local_id() & (team_ - 1)),
        first_row_(local_id() / kSmallTeam / (team_ == kSmallTeam ? 1 : 2) * kTeamRows),
        // A team past the last row has no columns, but must still meet every barrier.
        turns_{task_.columns.first + member_ * kSpan, team_ * kSpan,
               first_row_ < task_.rows ? task_.columns.end : 0},
        local_(*local_memory<Local>()) {
    if constexpr (requires { source_.fill(local_.table); }) {
      source_.fill(local_.table);
    }
  }

  LOWP_INLINE void run() const {
    if (task_.x_rows == 1) {
      sum<1>();
    } else if (task_.x_rows == 2) {
      sum<2>();
    } else {
      sum<kRowsOfX>();
    }
    barrier();
    // Each of a team's first members adds up one result from all members' sums.
    const bool has_result =
        member_ < kTeamRows * task_.x_rows && first_row_ + member_ % kTeamRows < task_.rows;
    if constexpr (HasQuickWay<Source>) {
      local_.verdicts[local_id()] = has_result && !(over_team(local_.margins[member_]) >= 0.0F);
      barrier();
      mend();
      barrier();
    }
    if (has_result) {
      const auto place = element(task_.x_row(member_ / kTeamRows), row(member_ % kTeamRows));
      product_.finish(task_, place, over_team(local_.sums[member_]));
    }
  }

private:
  /// The team's r-th row of the weights. One past the last repeats that.
  LOWP_INLINE u32 row(u32 r) const {
    return task_.first_row + lowp::min(first_row_ + r, task_.rows - 1);
  }

  /// The rows of x, from that of result j on.
  LOWP_INLINE RowsOfX x(u32 j = 0) const { return {product_, task_, j / kTeamRows}; }

  /// Calls f(column) for each of this item's whole spans, with the sources standing there.
  template <u32 R, class F> LOWP_INLINE void in_turns(Source (&rows)[R], F f) const {
#pragma nounroll
    for (u32 column = turns_.first; column < turns_.end / kSpan * kSpan; column += turns_.stride) {
      f(column);
      unrolled<R>([&](u32 r) LOWP_LAMBDA { rows[r].advance(); });
    }
  }

  LOWP_INLINE Source source_on(u32 r) const {
    return source_.on(row(r), turns_.first, turns_.stride);
  }

  LOWP_INLINE float over_team(const float* parts) const {
    Lanes<float, 4> total(0);
#pragma nounroll
    for (u32 first = local_id() - member_; first < local_id() - member_ + team_;
         first += kSmallTeam) {
      unrolled<kSmallTeam / 4>([&](u32 j) LOWP_LAMBDA { total += load<4>(parts + first + 4 * j); });
    }
    return (total[0] + total[1]) + (total[2] + total[3]);
  }

  /// Leaves this item's part of each result in local memory.
  template <u32 B> LOWP_INLINE void sum() const {
    Total totals[B][kTeamRows];
    Source rows[] = {source_on(0), source_on(1)};
    if constexpr (!HasQuickWay<Source>) {
      in_turns(rows, [&](u32 column) LOWP_LAMBDA {
        const decltype(source_.plain()) weights[] = {rows[0].plain(), rows[1].plain()};
        add_floats<kSpan>(weights, column, x(), totals);
      });
    } else if (source_.is_quick()) {
      in_turns(rows, [&](u32 column) LOWP_LAMBDA { source_.add(rows, column, x(), totals); });
    }
    unrolled<B * kTeamRows>([&](u32 j) LOWP_LAMBDA {
      const Total total = totals[j / kTeamRows][j % kTeamRows];
      const float sum = total.sum + rest(j);
      local_.sums[j][local_id()] = sum;
      if constexpr (HasQuickWay<Source>) {
        // sum - sum is NaN for a sum that is not finite.
        const float margin = lowp::fma(sum, sum, total.noise * -Source::kNoiseFactor) + (sum - sum);
        local_.margins[j][local_id()] = source_.is_quick() ? margin : -1.0F;
      }
    });
  }

  /// This item's part of result j in the columns after the last whole span.
  LOWP_INLINE float rest(u32 j) const {
    if constexpr (requires { source_.one(0, 0); }) {
      static_assert(kSpan <= kSmallTeam);
      if (const u32 column = turns_.end / kSpan * kSpan + member_; column < turns_.end) {
        return source_.one(row(j % kTeamRows), column) * x(j).floats(0)[column];
      }
    }
    return -0.0F;
  }

  LOWP_INLINE void mend() const {
    const u8* const verdicts = local_.verdicts + (local_id() - member_);
    const auto all = load_words<kTeamResults>(verdicts);
    if (!any(__builtin_bit_cast(Lanes<u32, kTeamResults / 4>, all))) [[likely]] {
      return;
    }
#pragma nounroll
    for (u32 j = 0; j < kTeamResults; ++j) {
      if (verdicts[j] == 0) {
        continue;
      }
      Source rows[] = {source_on(j % kTeamRows)};
      Total totals[1][1];
      in_turns(rows, [&](u32 column) LOWP_LAMBDA {
        const decltype(source_.plain()) weights[] = {rows[0].plain()};
        add_floats<kSpan>(weights, column, x(j), totals);
      });
      local_.sums[j][local_id()] = totals[0][0].sum + rest(j);
    }
  }

  const Product& product_;
  Task task_;
  Source source_;
  u32 team_; ///< its items, which follow from the rows of a part
  u32 member_;
  u32 first_row_; ///< the team's, within the task
  Turns turns_;
  Local& local_;
};

template <class Source>
LOWP_INLINE void multiply_in_teams(const Product& product, const Source& source) {
  if (product.own_task().rows != 0) {
    TeamProduct<Source>(product, source).run();
  }
}

} // namespace lowp::linear
