// Attention on the matrix units, from packed keys and values (xmx_packing.hpp).
//
// Each lane owns one query, so the products are the transposes of the usual ones: the keys times
// the queries, and then the values times the weights. A query's scores, weights and sums thus stay
// in its own lane, and the online softmax needs no other. Each sub-group goes through just the
// tiles of keys that its own queries see.
//
// A weight is the sum of two terms of 16 bits. The sums of each tile start from zero, so a device
// that truncates them cannot drift. A row is marked if it is not finite, if its values cancel, if
// its scores are large, or if its weights were too small for float16. Later launches of the float32
// kernel make it again.
#pragma once

#include <lowp/attention/xmx_packing.hpp>

namespace lowp::attention {

/// A task takes `Columns` of the values.
template <class Element, u32 Columns, u32 Width> class XmxTask {
  static constexpr bool kIsHalf = std::is_same_v<Element, Half>;
  static constexpr u32 kKeyTiles = kXmxKeys / xmx::kRows, kPanels = kXmxKeys / xmx::kDepth;
  static constexpr u32 kColumnTiles = Columns / xmx::kRows;
  /// The weights are multiplied by 2^kRaise, which keeps more of them in the range of float16.
  static constexpr int kRaise = 15;
  using Scores = xmx::Sums[kKeyTiles];

  /// For each 16 keys of a tile: the larger term of the weights, and the smaller.
  struct Weights {
    xmx::Column high[kPanels];
    xmx::Column low[kPanels];
  };

  struct alignas(16) Local {
    float sums[kKeyTiles][kXmxQueryTiles * Width][xmx::kRows];
    u32 rows[kXmxQueryTiles * Width];
  };

public:
  /// `queries` has room for `query_terms` terms of all rows of the launch.
  LOWP_INLINE XmxTask(const Problem& problem, Packed packed, char* queries, u32 query_terms)
      : problem_(problem), task_(problem.own_task(kXmxKeys)), packed_(packed), queries_(queries),
        query_terms_(kIsHalf ? 1 : query_terms), local_(*local_memory<Local>()),
        first_row_(xmx::sub_group_id() * Width) {
    packed_.key_terms = kIsHalf ? 1 : packed.key_terms;
    packed_.value_terms = kIsHalf ? 1 : packed.value_terms;
  }

  LOWP_INLINE void run() {
    if (first_row_ >= task_.rows) {
      return;
    }
    local_.rows[local_id()] = lowp::min(first_row_ + xmx::lane_id(), task_.rows - 1);
    pack_query();
    // As vectors, Intel's compiler would keep two copies of these around each branch.
    float sums[Columns];
    unrolled<Columns>([&](u32 k) LOWP_LAMBDA { sums[k] = 0; });
    const Share earliest = problem_.visible(task_, problem_.place(task_, first_row_));
    const Share latest = problem_.visible(task_, problem_.place(task_, first_row_ + Width - 1));
    const Share any_sees{earliest.first, latest.end};
    // Where no mask or softcap applies, the scores of these keys need no test.
    const bool is_plain = problem_.mask.type.word == 0 && problem_.softcap == 0.0F;
    const Share all_see{latest.first, is_plain ? earliest.end : 0};
    const u32 origin = first_packed_key(problem_, task_);
    const u32 end = any_sees.first < any_sees.end ? ceil_div(any_sees.end - origin, kXmxKeys) : 0;
    const auto next_unmasked = [&](u32 number) LOWP_LAMBDA {
#pragma nounroll
      while (problem_.mask.type.word != 0 && number < end &&
             is_masked(origin + number * kXmxKeys)) {
        ++number;
      }
      return number;
    };
#pragma nounroll
    for (u32 number = next_unmasked((any_sees.first - origin) / kXmxKeys); number < end;
         number = next_unmasked(number + 1)) {
      const u32 first = origin + number * kXmxKeys;
      const u32 tile = packed_.tile(task_.batch * problem_.kv_heads + task_.kv_head, number);
      Scores scores;
      multiply_keys(tile, scores);
      if (first >= all_see.first && first + kXmxKeys <= all_see.end) {
        unrolled<kKeyTiles>([&](u32 t) LOWP_LAMBDA { scores[t] *= problem_.scale; });
        // As in Scaling::rounded, for scores that all overflow.
        top_ = lowp::fmax(top_, -kLargestFloat);
      } else {
        adjust(first, scores);
      }
      Weights weights;
      add_values(tile, weigh(tile, scores, weights), weights, sums);
    }
    finish(sums);
  }

private:
  /// The offset in bytes of a term of this lane's query. Each 16 of its columns lie `query_step()`
  /// after those before.
  LOWP_INLINE u32 query(u32 term) const {
    return term * packed_.key_size / xmx::kDepth * query_step() +
           (task_.number * problem_.block_rows + own_row()) * 2 * xmx::kDepth;
  }
  LOWP_INLINE u32 query_step() const {
    return problem_.blocks * problem_.block_rows * 2 * xmx::kDepth;
  }

  /// A lane reads only what it has written itself. Other tasks of the block write the same.
  LOWP_INLINE void pack_query() const {
    const auto given = problem_.q.row(problem_.place(task_, own_row()));
#pragma nounroll
    for (u32 column = 0; column < packed_.key_size; column += 8) {
      auto rest = given.load(span_of(column, problem_.key_size));
#pragma nounroll
      for (u32 term = 0; term < query_terms_; ++term) {
        const u32 offset =
            query(term) + column / xmx::kDepth * query_step() + column % xmx::kDepth * 2;
        store(pointer_to<u32>(queries_ + offset), take_terms<Element>(rest, term));
      }
    }
  }

  /// Those of the 8 from `first` on that lie before `end`.
  LOWP_INLINE static Span<8, Access::checked> span_of(u32 first, u32 end) {
    return {0, first, static_cast<int>(lowp::min(end - lowp::min(first, end), 8U))};
  }

  /// Whether the mask hides this tile from all the sub-group's queries.
  LOWP_INLINE bool is_masked(u32 first) const {
    const Place at = problem_.place(task_, own_row());
    bool sees = false;
#pragma nounroll
    for (u32 key = first; key < lowp::min(first + kXmxKeys, task_.keys.end); key += 8) {
      const auto span = span_of(key, task_.keys.end);
      const auto added = problem_.mask_of(at, span);
      unrolled<8>([&](int k) LOWP_LAMBDA { sees |= k < span.count && added[k] != -kInfinity; });
    }
    return !xmx::in_any_lane<Width>(sees);
  }

  /// The smallest terms come first, so that few additions round at the full size of a score.
  LOWP_INLINE void multiply_keys(u32 tile, Scores& scores) const {
    unrolled<kKeyTiles>([&](u32 t) LOWP_LAMBDA { scores[t] = 0; });
#pragma nounroll
    for (u32 key_term = packed_.key_terms; key_term-- > 0;) {
#pragma nounroll
      for (u32 term = query_terms_; term-- > 0;) {
        u32 into_queries = query(term);
        const u32 end = tile + packed_.keys(key_term + 1, 0);
#pragma nounroll
        for (u32 offset = tile + packed_.keys(key_term, 0); offset != end;
             offset += kPanels * Packed::kPanelBytes) {
          const u32* const keys = packed_.at<u32>(offset);
          unrolled<kPanels>([&](u32 panel) LOWP_LAMBDA {
            const auto own = as<i32>(load<xmx::kWords>(pointer_to<u32>(queries_ + into_queries)));
            into_queries += query_step();
            unrolled<kKeyTiles>([&](u32 t) LOWP_LAMBDA {
              scores[t] = xmx::multiply_add<Element>(
                  xmx::load_matrix<Width>(keys, panel * kKeyTiles + t), own, scores[t]);
            });
          });
        }
      }
    }
  }

  /// Turns products into scores the general way.
  LOWP_INLINE void adjust(u32 first, Scores& scores) const {
    const Place at = problem_.place(task_, own_row());
    const Share visible = problem_.visible(task_, at);
    unrolled<kKeyTiles>([&](u32 t) LOWP_LAMBDA { store(staged(t), scores[t]); });
#pragma nounroll
    for (u32 t = 0; t < kKeyTiles; ++t) {
      const u32 key = first + t * xmx::kRows;
      const xmx::Sums added = problem_.mask_of(at, span_of(key, task_.keys.end));
      const auto products = load<xmx::kRows>(staged(t));
      store(staged(t), generate<xmx::Sums>([&](u32 k) LOWP_LAMBDA {
              return problem_.scaling.rounded(
                  problem_.scores(float{products[k]}, float{added[k]}, key + k, visible));
            }));
    }
    unrolled<kKeyTiles>([&](u32 t) LOWP_LAMBDA { scores[t] = load<xmx::kRows>(staged(t)); });
  }

  /// This lane's row of the block. One past the last repeats that. It is read anew each time, or
  /// Intel's compiler would work out all that follows from it ahead of the loop, and spill that.
  LOWP_INLINE u32 own_row() const {
    return *static_cast<const volatile u32*>(local_.rows + local_id());
  }

  /// This item's own room for the t-th of kKeyTiles Sums. A loop cannot index registers.
  LOWP_INLINE float* staged(u32 t) const { return local_.sums[t][local_id()]; }

  /// A step of the online softmax. Returns the factor by which the earlier sums shrink.
  LOWP_INLINE float weigh(u32 tile, const Scores& scores, Weights& weights) {
    const auto score = [&](u32 k) LOWP_LAMBDA { return scores[k / xmx::kRows][k % xmx::kRows]; };
    float top = top_;
    unrolled<kXmxKeys>([&](u32 k) LOWP_LAMBDA { top = lowp::fmax(top, score(k)); });
    const float shrink = weight(std::exchange(top_, top), top);
    // The driver's exp2 is one instruction where `weight` is twelve, and is within 3 ulp.
    const auto raised = [origin = top > -kInfinity ? top : 0.0F](float x) LOWP_LAMBDA {
      return sycl::exp2(lowp::fma(x - origin, 0x1.715476p0F, float{kRaise}));
    };
    float sum = 0;
    unrolled<kXmxKeys / 2>([&](u32 j) LOWP_LAMBDA {
      const float a = raised(score(2 * j));
      const float b = raised(score(2 * j + 1));
      sum += a + b;
      // The larger term is cut to the bits that its type holds, so the smaller is exact so far.
      constexpr u32 kHeld = ~0U << (23 - Element::format().mantissa_bits);
      const auto high = [](float x) LOWP_LAMBDA { return as<float>(as<u32>(x) & kHeld); };
      weights.high[j / xmx::kWords][j % xmx::kWords] = pair_of(high(a), high(b));
      weights.low[j / xmx::kWords][j % xmx::kWords] = pair_of(a - high(a), b - high(b));
    });
    weight_sum_ = lowp::fma(weight_sum_, shrink, sum);
    // A row of this matrix has the largest magnitudes of each panel's keys.
    const auto largest = xmx::load_matrix<Width>(packed_.at<u32>(tile + packed_.largest(0)), 0);
    float size = 0;
    unrolled<kPanels>([&](u32 panel) LOWP_LAMBDA {
      size += xmx::multiply_add<Element>(largest, weights.high[panel], xmx::Sums(0))[panel];
    });
    energy_ = lowp::fma(energy_ * shrink, shrink, size * size);
    if constexpr (kIsHalf) {
      lost_ = lowp::fma(lost_, shrink, *packed_.at<float>(tile + packed_.largest(kXmxKeys)));
    }
    return shrink;
  }

  LOWP_INLINE static i32 pair_of(float a, float b) {
    if constexpr (kIsHalf) {
      return __builtin_bit_cast(i32, Lanes<_Float16, 2>{to<_Float16>(a), to<_Float16>(b)});
    } else {
      return as<i32>(as<u32>(a) >> 16 | (as<u32>(b) & 0xFFFF0000U));
    }
  }

  LOWP_INLINE void add_values(u32 tile, float shrink, const Weights& weights,
                              float (&sums)[Columns]) const {
#pragma nounroll
    for (u32 term = 0; term < packed_.value_terms; ++term, shrink = 1) {
      const auto values = [&](u32 panel, u32 t) LOWP_LAMBDA {
        const u32 offset =
            packed_.values(term, panel * xmx::kDepth) + 2 * xmx::kDepth * task_.columns.first;
        return xmx::load_matrix<Width>(packed_.at<u32>(tile + offset), t);
      };
      unrolled<kColumnTiles>([&](u32 t) LOWP_LAMBDA {
        xmx::Sums own(0);
        unrolled<kPanels>([&](u32 panel) LOWP_LAMBDA {
          const auto columns = values(panel, t);
          own = xmx::multiply_add<Element>(columns, weights.low[panel], own);
          own = xmx::multiply_add<Element>(columns, weights.high[panel], own);
        });
        unrolled<xmx::kRows>([&](u32 k) LOWP_LAMBDA {
          float& sum = sums[t * xmx::kRows + k];
          sum = lowp::fma(sum, shrink, float{own[k]});
        });
      });
    }
  }

  LOWP_INLINE void finish(float (&sums)[Columns]) const {
    if (first_row_ + xmx::lane_id() >= task_.rows) {
      return;
    }
    const u32 row = own_row();
    // A section's large scores may not count in the end, as under padding, so `combine` judges
    // them. It cannot see those that overflowed, which have no weights.
    if (is_far(top_, kXmxScoreLimit) && (problem_.sections == 1 || weight_sum_ == 0)) [[unlikely]] {
      problem_.mark(task_, row) = 1;
    }
    const Totals totals{{0.0F, top_}, weight_sum_ * pow2(-kRaise), energy_ * pow2(-2 * kRaise)};
    const float to_mean = mean(pow2(-kRaise), totals.weights);
    float largest = 0;
    // Zero, unless a sum is not finite.
    float spoiled = weight_sum_ - weight_sum_;
    unrolled<Columns / kXmxKeys>([&](u32 part) LOWP_LAMBDA {
      unrolled<kKeyTiles>([&](u32 t) LOWP_LAMBDA {
        store(staged(t), generate<xmx::Sums>([&](u32 k) LOWP_LAMBDA {
                const float sum = sums[part * kXmxKeys + t * xmx::kRows + k];
                largest = lowp::fmax(largest, lowp::abs(sum));
                spoiled = lowp::fma(sum, 0.0F, spoiled);
                return sum * to_mean;
              }));
      });
      u32 column = task_.columns.first + part * kXmxKeys;
#pragma nounroll
      for (u32 t = 0; t < kKeyTiles && column < task_.columns.end; ++t, column += xmx::kRows) {
        problem_.finish(task_, row, span_of(column, task_.columns.end), load<xmx::kRows>(staged(t)),
                        totals);
      }
    });
    // float16 leaves each weight with an error of up to 2^-24, however small the weight is.
    // Together these must stay under 2^-13 of the row's largest result.
    const bool is_inexact = lost_ * (0x1p-24F * 0x1p13F) > largest || cancels(largest, energy_);
    if (spoiled != 0.0F || (weight_sum_ > 0 && is_inexact)) [[unlikely]] {
      problem_.mark(task_, row) = 1;
    }
  }

  const Problem& problem_;
  Task task_;
  Packed packed_;
  char* queries_;
  u32 query_terms_;
  Local& local_;
  /// The sub-group's first row of the block.
  u32 first_row_;
  float top_ = -kInfinity;
  float weight_sum_ = 0;
  /// As in Totals.
  float energy_ = 0;
  /// The sum of each key's largest value, shrunk as the other sums are.
  float lost_ = 0;
};

} // namespace lowp::attention
