// Attention in the CPU shape. An item decodes a tile of keys into its own memory, each key in a
// lane, and multiplies all its rows with that in register tiles. Then it does the same with the
// values.
#pragma once

#include <lowp/attention/problem.hpp>
#include <lowp/register_tile.hpp>
#include <lowp/transpose.hpp>

namespace lowp::attention {

class CpuTask {
  using F = Lanes<float, kCpuLanes>;
  static constexpr u32 N = kCpuLanes, kTile = kCpuKeys;

public:
  /// Rows are padded with zeros to whole spans.
  struct alignas(64) Memory {
    /// Panels of keys, or else rows of values.
    F tile[kTile * kMaxHeadSize / N];
    /// The keys of one panel, before they are transposed.
    float staged[N * kMaxHeadSize];
    float queries[kCpuQueryRows * kMaxHeadSize];
    float sums[kCpuQueryRows * kMaxHeadSize];
    /// The products with the tile's keys, and then their weights.
    float weights[kCpuQueryRows][kTile];
    F weight_sums[kCpuQueryRows];
    Score<float> tops[kCpuQueryRows];
    /// Whether the weights have the factor kLowered.
    bool is_lowered[kCpuQueryRows];
    float shrinks[kCpuQueryRows];
    Place places[kCpuQueryRows];
    Share visible[kCpuQueryRows];
  };

  LOWP_INLINE CpuTask(const Problem& problem, Memory& memory, bool is_wide)
      : problem_(problem), task_(problem.own_task(kTile)), m_(memory), is_wide_(is_wide),
        key_step_(ceil_div(problem.key_size, N) * N),
        value_step_(ceil_div(task_.columns.end, N) * N) {}

  template <class Cache> LOWP_INLINE void run(const Cache& keys, const Cache& values) const {
    for_each_row([&](u32 r) LOWP_LAMBDA { m_.is_lowered[r] = false; });
#pragma nounroll
    do {
      sum_all(keys, values);
    } while (lowers_a_row());
    for_each_row([&](u32 r) LOWP_LAMBDA {
      const float weights = fold(m_.weight_sums[r], Plus());
      for_each_span(0, task_.columns.end, false, [&](auto span) LOWP_LAMBDA {
        const F sums = load<N>(m_.sums + r * value_step_ + span.column);
        problem_.finish(task_, r, span, mean(sums, weights, m_.is_lowered[r]),
                        {m_.tops[r], weights});
      });
    });
  }

private:
  template <class Cache> LOWP_INLINE void sum_all(const Cache& keys, const Cache& values) const {
    for_each_row([&](u32 r) LOWP_LAMBDA { start(r); });
    // Transposing the keys would take longer than their products.
    const bool has_few_rows = task_.rows <= 4;
    // They use each value only a few times, so it should still be in the L1 cache.
    const u32 step = has_few_rows ? kTile / 2 : kTile;
#pragma nounroll
    for (u32 first = task_.keys.first; first < task_.keys.end; first += step) {
      const Share tile{first, lowp::min(first + step, task_.keys.end)};
#pragma nounroll
      for (u32 panel = 0; panel < ceil_div(tile.end - first, N); ++panel) {
        const u32 key = first + panel * N;
        decode(keys, {key, key + N}, m_.staged, problem_.key_size, key_step_);
        if (has_few_rows) {
          for_each_row([&](u32 r) LOWP_LAMBDA { multiply_staged(r, panel); });
        } else {
          transpose_panel(m_.tile + panel * key_step_, m_.staged, key_step_, key_step_);
        }
      }
      if (!has_few_rows) {
        multiply(tile);
      }
      for_each_row([&](u32 r) LOWP_LAMBDA { weigh(r, tile); });
      if (decode(values, tile, reinterpret_cast<float*>(m_.tile), task_.columns.end, value_step_))
          [[likely]] {
        add_values(tile);
      } else {
        for_each_row([&](u32 r) LOWP_LAMBDA { add_seen_values(r, tile); });
      }
    }
  }

  /// Lowers the rows whose sums are not finite, and tells whether any was not lowered before.
  LOWP_INLINE bool lowers_a_row() const {
    bool is_new = false;
    for_each_row([&](u32 r) LOWP_LAMBDA {
      F spoiled(0);
#pragma nounroll
      for (u32 column = 0; column < value_step_; column += N) {
        spoiled = lowp::fma(load<N>(m_.sums + r * value_step_ + column), 0.0F, spoiled);
      }
      if (any(spoiled != 0.0F)) [[unlikely]] {
        is_new |= !std::exchange(m_.is_lowered[r], true);
      }
    });
    return is_new;
  }

  template <class G> LOWP_INLINE void for_each_row(G g) const {
#pragma nounroll
    for (u32 r = 0; r < task_.rows; ++r) {
      g(r);
    }
  }

  LOWP_INLINE void start(u32 r) const {
    m_.places[r] = problem_.place(task_, r);
    m_.visible[r] = problem_.visible(task_, m_.places[r]);
    m_.tops[r] = {};
    m_.weight_sums[r] = 0;
    for_each_span(0, problem_.key_size, false, [&](auto span) LOWP_LAMBDA {
      store(m_.queries + r * key_step_ + span.column, problem_.q.row(m_.places[r]).load(span));
    });
#pragma nounroll
    for (u32 column = 0; column < value_step_; column += N) {
      store(m_.sums + r * value_step_ + column, F(0));
    }
  }

  /// Returns whether all are finite. Past the task's last key, that one is repeated.
  template <class Cache>
  LOWP_INLINE bool decode(const Cache& cache, Share keys, float* out, u32 size, u32 step) const {
    Like<u32, F> largest(0);
    const i64 head = cache.head_of(task_);
    cache.with_reader(head, [&](auto read) LOWP_LAMBDA {
#pragma nounroll
      for (u32 key = keys.first; key < keys.end; ++key, out += step) {
        cache.look_ahead(head, key + N, size);
        for_each_span(0, size, false, [&]<class S>(S span) LOWP_LAMBDA {
          span.row = lowp::min(key, task_.keys.end - 1);
          const F found = read(span);
          const auto is_there = lane_numbers<Like<i32, F>>() < span.count;
          const F kept = S::is_whole ? found : is_there ? found : F(0);
          store(out + span.column, kept);
          largest = lowp::max(largest, as<u32>(lowp::abs(kept)));
        });
      }
    });
    return !any(largest >= kInfinityBits);
  }

  /// A row's products with the keys that are staged, whose columns are still in lanes.
  LOWP_INLINE void multiply_staged(u64 r, u64 panel) const {
    constexpr u32 kAtOnce = 4;
#pragma nounroll
    for (u64 key = 0; key < N; key += kAtOnce) {
      F lanes[kAtOnce] = {};
#pragma nounroll
      for (u64 column = 0; column < key_step_; column += N) {
        const F x = load<N>(m_.queries + r * key_step_ + column);
        unrolled<kAtOnce>([&](u64 k) LOWP_LAMBDA {
          lanes[k] = lowp::fma(x, load<N>(m_.staged + (key + k) * key_step_ + column), lanes[k]);
        });
      }
      store(m_.weights[r] + panel * N + key, sum_of_each(lanes));
    }
  }

  LOWP_INLINE void multiply(Share keys) const {
    const u32 panels = ceil_div(keys.end - keys.first, N);
    for_each_tile_rows(is_wide_, task_.rows, [&]<u32 R>(Count<R>, u64 top) LOWP_LAMBDA {
      for_each_tile_vectors<R>(is_wide_, panels, [&]<u32 C>(Count<C>, u64 panel) LOWP_LAMBDA {
        register_tile<R, C>(
            problem_.key_size,
            [&](u64 r, u64 c) LOWP_LAMBDA { return m_.queries[(top + r) * key_step_ + c]; },
            [&](u64 c, u64 p) LOWP_LAMBDA { return m_.tile[(panel + p) * key_step_ + c]; },
            [&](u64 r, u64 p, F sums)
                LOWP_LAMBDA { store(m_.weights[top + r] + (panel + p) * N, sums); });
      });
    });
  }

  /// Of a row with the h-th N keys of a tile.
  LOWP_INLINE Score<F> scores(u32 r, Share keys, u32 h) const {
    const u32 key = keys.first + h * N;
    const u32 end = lowp::min(keys.end, m_.visible[r].end);
    if (key >= end) {
      return {};
    }
    F added;
    with_span<cpu>(key, lowp::min(end - key, N),
                   [&](auto span) LOWP_LAMBDA { added = problem_.mask_of(m_.places[r], span); });
    return problem_.scores(load<N>(m_.weights[r] + h * N), added, key, m_.visible[r]);
  }

  /// A step of the online softmax, which turns a row's products into weights.
  LOWP_INLINE void weigh(u32 r, Share keys) const {
    const Scaling& scaling = problem_.scaling;
    F rounded[kTile / N];
    F tops(-kInfinity);
    unrolled<kTile / N>([&](u32 h) LOWP_LAMBDA {
      rounded[h] = scaling.rounded(scores(r, keys, h));
      tops = lowp::max(tops, rounded[h]);
    });
    const float before = scaling.rounded(m_.tops[r]);
    const float top = lowp::max(before, fold(tops, Max()));
    const float zoom = m_.is_lowered[r] ? kLowered : 1.0F;
    F sum(-0.0F);
    const auto keep = [&](u32 h, F weights) LOWP_LAMBDA {
      store(m_.weights[r] + h * N, weights * zoom);
      sum += weights;
    };
    if (is_far(top)) [[unlikely]] {
      const Score<float> exact = exact_top(r, keys);
      m_.shrinks[r] = scaling.exact_weight(std::exchange(m_.tops[r], exact), exact);
#pragma nounroll
      for (u32 h = 0; h < kTile / N; ++h) {
        keep(h, scaling.exact_weight(scores(r, keys, h), Score<F>{exact.product, exact.added}));
      }
    } else {
      m_.tops[r] = {0.0F, top};
      m_.shrinks[r] = weight(before, top);
      unrolled<kTile / N>([&](u32 h) LOWP_LAMBDA { keep(h, weight(rounded[h], top)); });
    }
    m_.weight_sums[r] = lowp::fma(m_.weight_sums[r], m_.shrinks[r], sum);
  }

  /// A row's largest score, up to the end of this tile.
  LOWP_INLINE Score<float> exact_top(u32 r, Share keys) const {
    Score<F> tops{m_.tops[r].product, m_.tops[r].added};
#pragma nounroll
    for (u32 h = 0; h < kTile / N; ++h) {
      tops = problem_.scaling.larger(tops, scores(r, keys, h));
    }
    return problem_.scaling.largest(tops);
  }

  LOWP_INLINE void add_to_sums(u64 r, u64 span, F more) const {
    float* const sums = m_.sums + r * value_step_ + span * N;
    store(sums, lowp::fma(load<N>(sums), m_.shrinks[r], more));
  }

  LOWP_INLINE void add_values(Share keys) const {
    const u32 spans = value_step_ / N;
    for_each_tile_rows(is_wide_, task_.rows, [&]<u32 R>(Count<R>, u64 top) LOWP_LAMBDA {
      for_each_tile_vectors<R>(is_wide_, spans, [&]<u32 C>(Count<C>, u64 span) LOWP_LAMBDA {
        register_tile<R, C>(
            keys.end - keys.first, [&](u64 r, u64 j) LOWP_LAMBDA { return m_.weights[top + r][j]; },
            [&](u64 j, u64 s) LOWP_LAMBDA { return m_.tile[j * spans + span + s]; },
            [&](u64 r, u64 s, F sums) LOWP_LAMBDA { add_to_sums(top + r, span + s, sums); });
      });
    });
  }

  /// The same sums, where a hidden value may be NaN.
  LOWP_INLINE void add_seen_values(u32 r, Share keys) const {
    const u32 spans = value_step_ / N;
#pragma nounroll
    for (u32 span = 0; span < spans; ++span) {
      F sums(0);
#pragma nounroll
      for (u32 j = 0; j < keys.end - keys.first; ++j) {
        if (const float w = m_.weights[r][j]; as<u32>(w) != 0) {
          sums = lowp::fma(m_.tile[j * spans + span], w, sums);
        }
      }
      add_to_sums(r, span, sums);
    }
  }

  const Problem& problem_;
  Task task_;
  Memory& m_;
  bool is_wide_;
  u32 key_step_;
  u32 value_step_;
};

template <class Cache>
LOWP_INLINE void attend_on_cpu(const Problem& problem, const Cache& keys, const Cache& values,
                               bool is_wide) {
  CpuTask::Memory memory;
  CpuTask(problem, memory, is_wide).run(keys, values);
}

} // namespace lowp::attention
