// Attention in the CPU shape. An item decodes a tile of keys into its own memory, and uses it for
// each of its rows. Then it does the same with the values.
#pragma once

#include <lowp/attention/problem.hpp>

namespace lowp::attention {

class CpuTask {
  using F = Lanes<float, kCpuLanes>;
  using Four = Lanes<float, 4>;
  static constexpr u32 N = kCpuLanes, kTile = 2 * N;

public:
  /// Rows are padded with zeros to whole spans.
  struct alignas(64) Memory {
    float tile[kTile * kMaxHeadSize];
    float queries[kCpuQueryRows * kMaxHeadSize];
    float sums[kCpuQueryRows * kMaxHeadSize];
    /// The products with the tile's keys, and then their weights.
    float weights[kCpuQueryRows][kTile];
    F weight_sums[kCpuQueryRows];
    float tops[kCpuQueryRows];
    float shrinks[kCpuQueryRows];
    Place places[kCpuQueryRows];
    Share visible[kCpuQueryRows];
  };

  LOWP_INLINE CpuTask(const Problem& problem, Memory& memory)
      : problem_(problem), task_(problem.own_task(kTile)), m_(memory),
        key_step_(ceil_div(problem.key_size, N) * N),
        value_step_(ceil_div(task_.columns.end, N) * N) {}

  template <class Cache> LOWP_INLINE void run(const Cache& keys, const Cache& values) const {
    for_each_row([&](u32 r) LOWP_LAMBDA { start(r); });
#pragma nounroll
    for (u32 first = task_.keys.first; first < task_.keys.end; first += kTile) {
      const u32 count = lowp::min(task_.keys.end - first, kTile);
      decode(keys, first, count, problem_.key_size, key_step_);
      for_each_row([&](u32 r) LOWP_LAMBDA { multiply(r, count); });
      for_each_row([&](u32 r) LOWP_LAMBDA { weigh(r, first, count); });
      decode(values, first, count, task_.columns.end, value_step_);
      for_each_row([&](u32 r) LOWP_LAMBDA { add_values(r, count); });
    }
    for_each_row([&](u32 r) LOWP_LAMBDA {
      const float weights = fold(m_.weight_sums[r], Plus());
      for_each_span(0, task_.columns.end, false, [&](auto span) LOWP_LAMBDA {
        const F sums = load<N>(m_.sums + r * value_step_ + span.column);
        problem_.finish(task_, r, span, sums, {m_.tops[r], weights});
      });
    });
  }

private:
  template <class G> LOWP_INLINE void for_each_row(G g) const {
#pragma nounroll
    for (u32 r = 0; r < task_.rows; ++r) {
      g(r);
    }
  }

  LOWP_INLINE void start(u32 r) const {
    m_.places[r] = problem_.place(task_, r);
    m_.visible[r] = problem_.visible(task_, m_.places[r]);
    m_.tops[r] = -kInfinity;
    m_.weight_sums[r] = 0;
    for_each_span(0, problem_.key_size, false, [&](auto span) LOWP_LAMBDA {
      store(m_.queries + r * key_step_ + span.column, problem_.q.row(m_.places[r]).load(span));
    });
#pragma nounroll
    for (u32 column = 0; column < value_step_; column += N) {
      store(m_.sums + r * value_step_ + column, F(0));
    }
  }

  template <class Cache>
  LOWP_INLINE void decode(const Cache& cache, u32 first, u32 count, u32 size, u32 step) const {
    cache.with_reader(cache.head_of(task_), [&](auto read) LOWP_LAMBDA {
#pragma nounroll
      for (u32 j = 0; j < count; ++j) {
        for_each_span(0, size, false, [&]<class S>(S span) LOWP_LAMBDA {
          span.row = first + j;
          const F found = read(span);
          const auto is_there = lane_numbers<Like<i32, F>>() < span.count;
          store(m_.tile + j * step + span.column, S::is_whole ? found : is_there ? found : F(0));
        });
      }
    });
  }

  /// Four keys at a time. Past the last one, that one is repeated.
  LOWP_INLINE void multiply(u32 r, u32 count) const {
    const float* const query = m_.queries + u64{r} * key_step_;
#pragma nounroll
    for (u32 j = 0; j < kTile; j += 4) {
      const float* keys[4];
      unrolled<4>([&](u32 k) LOWP_LAMBDA {
        keys[k] = m_.tile + u64{lowp::min(j + k, count - 1)} * key_step_;
      });
      F lanes[4] = {};
#pragma nounroll
      for (u64 column = 0; column < key_step_; column += N) {
        const F x = load<N>(query + column);
        unrolled<4>([&](u32 k) LOWP_LAMBDA {
          lanes[k] = lowp::fma(x, load<N>(keys[k] + column), lanes[k]);
        });
      }
      Four f[4];
      unrolled<4>([&](u32 k) LOWP_LAMBDA {
        const HalfOf<F> eight = lanes[k].lo + lanes[k].hi;
        f[k] = eight.lo + eight.hi;
      });
      const auto paired = [](Four a, Four b) LOWP_LAMBDA {
        return __builtin_shufflevector(a, b, 0, 2, 4, 6) +
               __builtin_shufflevector(a, b, 1, 3, 5, 7);
      };
      store(m_.weights[r] + j, paired(paired(f[0], f[1]), paired(f[2], f[3])));
    }
  }

  LOWP_INLINE void weigh(u32 r, u32 first, u32 count) const {
    const u32 end = lowp::min(first + count, m_.visible[r].end);
    F scores[2] = {F(-kInfinity), F(-kInfinity)};
    unrolled<2>([&](u32 h) LOWP_LAMBDA {
      if (const u32 key = first + h * N; key < end) {
        with_span<cpu>(key, lowp::min(end - key, N), [&](auto span) LOWP_LAMBDA {
          scores[h] = problem_.scores(load<N>(m_.weights[r] + h * N),
                                      problem_.mask_of(m_.places[r], span), key, m_.visible[r]);
        });
      }
    });
    const float top = lowp::max(m_.tops[r], fold(lowp::max(scores[0], scores[1]), Max()));
    m_.shrinks[r] = weight(std::exchange(m_.tops[r], top), top);
    const F weights[] = {weight(scores[0], top), weight(scores[1], top)};
    unrolled<2>([&](u32 h) LOWP_LAMBDA { store(m_.weights[r] + h * N, weights[h]); });
    m_.weight_sums[r] = lowp::fma(m_.weight_sums[r], m_.shrinks[r], weights[0] + weights[1]);
  }

  template <u32 Spans> LOWP_INLINE void add_spans(u32 r, u32 count, u64 column) const {
    F lanes[Spans] = {};
    const float* value = m_.tile + column;
#pragma nounroll
    for (u32 j = 0; j < count; ++j, value += value_step_) {
      // A hidden value may be NaN.
      if (const float w = m_.weights[r][j]; as<u32>(w) != 0) [[likely]] {
        unrolled<Spans>(
            [&](u32 k) LOWP_LAMBDA { lanes[k] = lowp::fma(load<N>(value + k * N), w, lanes[k]); });
      }
    }
    unrolled<Spans>([&](u32 k) LOWP_LAMBDA {
      float* const sums = m_.sums + u64{r} * value_step_ + column + k * N;
      store(sums, lowp::fma(load<N>(sums), m_.shrinks[r], lanes[k]));
    });
  }

  LOWP_INLINE void add_values(u32 r, u32 count) const {
    u32 column = 0;
#pragma nounroll
    for (; column + 4 * N <= value_step_; column += 4 * N) {
      add_spans<4>(r, count, column);
    }
#pragma nounroll
    for (; column < value_step_; column += N) {
      add_spans<1>(r, count, column);
    }
  }

  const Problem& problem_;
  Task task_;
  Memory& m_;
  u32 key_step_;
  u32 value_step_;
};

template <class Cache>
LOWP_INLINE void attend(cpu /*shape*/, const Problem& problem, const Cache& keys,
                        const Cache& values) {
  CpuTask::Memory memory;
  CpuTask(problem, memory).run(keys, values);
}

} // namespace lowp::attention
