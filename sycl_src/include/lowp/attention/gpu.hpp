// Attention in the GPU shape. A work-group takes four rows, and a tile has a key for each item.
//
// First each item multiplies its own key with the four queries, which lie in local memory, so no
// product needs another item. The weights then go through local memory. For the values,
// neighbouring items take neighbouring spans of one key, and the group takes several keys at once.
#pragma once

#include <lowp/attention/problem.hpp>
#include <lowp/team.hpp>

namespace lowp::attention {

class GpuTask {
  static constexpr u32 N = kGpuLanes, R = kGpuQueryRows;
  /// A number for each row.
  using ByRow = Lanes<float, R>;
  using F = Lanes<float, N>;

  struct Coding {
    u32 element;
    u32 options;
    i64 head;
  };

  struct alignas(16) Local {
    /// The queries, a column at a time. At the end, each item's sums of values for one row.
    float numbers[R * kMaxHeadSize];
    float weights[R * kGpuKeys];
    // Only the fallback reads these two, so they take no registers.
    Score<float> scores[kGpuKeys][R];
    /// Of the rows whose largest score is far.
    Score<float> far_tops[R];
    TeamSlots slots;
    // These are read again for each tile. Intel's compiler would otherwise work out every
    // format's addresses and constants ahead of the loop over tiles, and spill them.
    /// Each item's first column of the values.
    u32 columns[kGpuKeys];
    /// Of the keys, and of the values.
    Coding codings[2];
    u32 items; ///< of the work-group
    Place places[R];
    Share visible[R];
  };
  static_assert(R * kMaxHeadSize >= N * kGpuKeys && kGpuKeys <= kMaxTeamGroup &&
                kMaxHeadSize % N == 0);

public:
  LOWP_INLINE explicit GpuTask(const Problem& problem)
      : problem_(problem), task_(problem.own_task(group_items())), local_(*local_memory<Local>()),
        spans_(problem.task_columns / N) {}

  template <class Cache> LOWP_INLINE void run(const Cache& keys, const Cache& values) {
    bool is_wanted = false;
    unrolled<R>([&](u32 r) LOWP_LAMBDA { is_wanted |= !problem_.is_left_out(task_, r); });
    if (!is_wanted) {
      return;
    }
    local_.columns[local_id()] = task_.columns.first + (local_id() & (spans_ - 1)) * N;
    if (local_id() == 0) {
      local_.codings[0] = {keys.element, keys.options, keys.head_of(task_)};
      local_.codings[1] = {values.element, values.options, values.head_of(task_)};
      local_.items = group_items();
#pragma nounroll
      for (u32 r = 0; r < R; ++r) {
        local_.places[r] = problem_.place(task_, r);
        local_.visible[r] = problem_.visible(task_, local_.places[r]);
      }
    }
    load_queries();
#pragma nounroll
    do {
      tops_ = -kInfinity;
      weight_sums_ = 0;
      unrolled<R>([&](u32 r) LOWP_LAMBDA { sums_[r] = 0; });
#pragma nounroll
      for (u32 first = task_.keys.first; first < task_.keys.end; first += group_items()) {
        weigh(scores(with(keys, local_.codings[0]), first + local_id()));
        add_values(with(values, local_.codings[1]), first);
      }
    } while (lowers_a_row());
#pragma nounroll
    for (u32 r = 0; r < R; ++r) {
      finish(r);
    }
  }

private:
  template <class Cache> LOWP_INLINE static Cache with(Cache cache, Coding coding) {
    cache.element = coding.element;
    cache.options = coding.options;
    return cache;
  }

  LOWP_INLINE static auto span_of(u32 key, u32 column, u32 end) {
    return Span<N, Access::checked>{key, column, static_cast<int>(lowp::min(end - column, N))};
  }

  /// Registers cannot be indexed.
  LOWP_INLINE static float of_row(u32 r, ByRow all) {
    float found = all[0];
    unrolled<R>([&](u32 k) LOWP_LAMBDA { found = k == r ? all[k] : found; });
    return found;
  }

  LOWP_INLINE void load_queries() const {
#pragma nounroll
    for (u32 k = local_id(); k < ceil_div(problem_.key_size, N) * N * R; k += group_items()) {
      const auto query = problem_.q.row(problem_.place(task_, k % R));
      local_.numbers[k] = k / R < problem_.key_size ? query.load(linear::element(0, k / R)) : 0.0F;
    }
    barrier();
  }

  template <class Cache> LOWP_INLINE ByRow scores(const Cache& keys, u32 key) const {
    ByRow found(-kInfinity);
    if (key >= task_.keys.end) {
      unrolled<R>([&](u32 r) LOWP_LAMBDA { local_.scores[local_id()][r] = {}; });
      return found;
    }
    ByRow products(0);
    keys.with_reader(local_.codings[0].head, [&](auto read) LOWP_LAMBDA {
#pragma nounroll
      for (u32 column = 0; column < problem_.key_size; column += N) {
        const F some = read(span_of(key, column, problem_.key_size));
        ByRow part(0);
        unrolled<N>([&](u32 k) LOWP_LAMBDA {
          part = lowp::fma(load<R>(local_.numbers + (column + k) * R), some[k], part);
        });
        products += part;
      }
    });
    unrolled<R>([&](u32 r) LOWP_LAMBDA {
      const float added = problem_.mask_of(local_.places[r], linear::element(0, key));
      const auto own = problem_.scores(float{products[r]}, added, key, local_.visible[r]);
      local_.scores[local_id()][r] = own;
      found[r] = problem_.scaling.rounded(own);
    });
    return found;
  }

  /// A step of the online softmax, from the rounded scores of this item's key.
  LOWP_INLINE void weigh(ByRow scores) {
    const u32 items = local_.items;
    ByRow tops;
    ByRow shrinks;
    ByRow weights;
    unrolled<R>([&](u32 r) LOWP_LAMBDA {
      const float own = lowp::max(float{tops_[r]}, scores[r]);
      tops[r] = fold_team(local_.slots, items, own, Max());
      shrinks[r] = weight(float{tops_[r]}, tops[r]);
      weights[r] = weight(float{scores[r]}, tops[r]);
    });
    // The fallback. Rows that are not far keep their bits.
    const u32 rows = any(is_far(tops)) ? R : 0;
#pragma nounroll
    for (u32 r = 0; r < rows; ++r) {
      const auto is_own = lane_numbers<Lanes<u32, R>>() == r && is_far(tops);
      const Scaling& scaling = problem_.scaling;
      const Score<float> before = exact_top(r, of_row(r, tops_));
      const Score<float> score = local_.scores[local_id()][r];
      const Score<float> top = largest_of_group(r, scaling.larger(before, score));
      shrinks = is_own ? scaling.exact_weight(before, top) : shrinks;
      weights = is_own ? scaling.exact_weight(score, top) : weights;
      if (local_id() == 0) {
        local_.far_tops[r] = top;
      }
    }
    tops_ = tops;
    weight_sums_ = lowp::fma(weight_sums_, shrinks, weights);
    unrolled<R>([&](u32 r) LOWP_LAMBDA {
      sums_[r] *= shrinks[r];
      weights[r] *= is_lowered(r) ? kLowered : 1.0F;
    });
    store(local_.weights + local_id() * R, weights);
    barrier();
  }

  /// The largest score of a row, whose `tops_` has it rounded.
  LOWP_INLINE Score<float> exact_top(u32 r, float rounded) const {
    return is_far(rounded) ? local_.far_tops[r] : Score<float>{0.0F, rounded};
  }

  /// A butterfly reduction. Both items of a pair compare in one order, so all get the same bits.
  LOWP_INLINE Score<float> largest_of_group(u32 r, Score<float> own) const {
#pragma nounroll
    for (u32 bit = 1; bit < group_items(); bit *= 2) {
      local_.scores[local_id()][r] = own;
      barrier();
      own = problem_.scaling.larger(local_.scores[local_id() & ~bit][r],
                                    local_.scores[local_id() | bit][r]);
      barrier();
    }
    return own;
  }

  template <class Cache> LOWP_INLINE void add_values(const Cache& values, u32 first) {
    const u32 column = local_.columns[local_id()];
    const u32 count =
        column < task_.columns.end ? lowp::min(task_.keys.end - first, group_items()) : 0;
    values.with_reader(local_.codings[1].head, [&](auto read) LOWP_LAMBDA {
#pragma nounroll
      for (u32 j = local_id() / spans_; j < count; j += group_items() / spans_) {
        const F some = read(span_of(first + j, column, task_.columns.end));
        const ByRow weights = load<R>(local_.weights + j * R);
        unrolled<R>([&](u32 r) LOWP_LAMBDA {
          // A hidden value may be NaN.
          if (weights[r] != 0.0F) {
            sums_[r] = lowp::fma(some, weights[r], sums_[r]);
          }
        });
      }
    });
  }

  LOWP_INLINE bool is_lowered(u32 r) const { return (lowered_ >> r & 1) != 0; }

  /// Lowers the rows whose sums are not finite, or might not be once the items' are added up, and
  /// tells whether any was not lowered before.
  LOWP_INLINE bool lowers_a_row() {
    u32 rows = lowered_;
    unrolled<R>([&](u32 r) LOWP_LAMBDA {
      rows |= any(!(lowp::abs(sums_[r]) < 0x1p127F / kGpuKeys)) ? 1U << r : 0;
    });
    rows = fold_team(local_.slots, local_.items, rows, [](u32 a, u32 b) { return a | b; });
    return std::exchange(lowered_, rows) != rows;
  }

  LOWP_INLINE void finish(u32 r) const {
    const float weights = fold_team(local_.slots, local_.items, of_row(r, weight_sums_), Plus());
    F sums = sums_[0];
    unrolled<R>([&](u32 k) LOWP_LAMBDA { sums = k == r ? sums_[k] : sums; });
    store(local_.numbers + local_id() * N, sums);
    barrier();
    const u32 columns =
        problem_.is_left_out(task_, r) ? 0 : task_.columns.end - task_.columns.first;
#pragma nounroll
    for (u32 column = local_id(); column < columns; column += group_items()) {
      float sum = 0;
#pragma nounroll
      for (u32 k = column; k < group_items() * N; k += spans_ * N) {
        sum += local_.numbers[k];
      }
      problem_.finish(task_, r, linear::element(0, task_.columns.first + column),
                      mean(sum, weights, is_lowered(r)), {exact_top(r, of_row(r, tops_)), weights});
    }
  }

  const Problem& problem_;
  Task task_;
  Local& local_;
  u32 spans_;               ///< the items that share a key's values: a power of two
  u32 lowered_ = 0;         ///< a bit for each row whose weights have the factor kLowered
  ByRow tops_ = -kInfinity; ///< rounded
  ByRow weight_sums_ = 0;   ///< of this item's own keys
  /// Named one by one, since a loop over them would keep this whole object in memory.
  F sums_[R] = {F(0), F(0), F(0), F(0)};
};

template <class Cache>
LOWP_INLINE void attend_on_gpu(const Problem& problem, const Cache& keys, const Cache& values) {
  GpuTask(problem).run(keys, values);
}

} // namespace lowp::attention
