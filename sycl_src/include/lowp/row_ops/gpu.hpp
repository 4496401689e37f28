// The Row (see formulas.hpp) of the GPU shape, where a team of items shares a row.
#pragma once

#include <lowp/encode_span.hpp>
#include <lowp/row_ops/grid.hpp>
#include <lowp/team.hpp>

namespace lowp::row_ops {

/// Neighbouring members take neighbouring spans of 16 bytes, so a team's loads and stores are
/// coalesced words. Later passes find the row in the cache. All the teams of a work-group run in
/// step, since a barrier is for the whole group.
template <class Element> class TeamRow {
  static constexpr u32 N = sizeof(typename Element::Bits) == 4 ? kGpuWideLanes : kGpuLanes;

public:
  using Shape = gpu;
  static constexpr bool kCoarse = sizeof(typename Element::Bits) == 2;
  using Stat = float;
  struct Shared {
    TeamSlots slots;
    /// The number of the last call of `any` whose condition held. The calls take these in turn, so
    /// the next one's barrier lies between a read and the next write.
    u32 votes[2];
  };

  LOWP_INLINE TeamRow(Target<Element> out, u32 columns, u32 team, bool writes, Shared* shared)
      : out_(out), columns_(columns), team_(team), writes_(writes), shared_(shared) {
    // A fold, with its barriers, comes before the first vote.
    if (local_id() == 0) {
      store(shared->votes, Lanes<u32, 2>(0));
    }
  }

  LOWP_INLINE float length() const { return static_cast<float>(columns_); }

  LOWP_INLINE bool any(bool condition) {
    u32& vote = shared_->votes[++votes_ % 2];
    if (condition) {
      vote = votes_;
    }
    barrier();
    return vote == votes_;
  }

  /// Folds a number of each member.
  template <class Combine> LOWP_INLINE float fold(float v, Combine combine) const {
    return fold_team(shared_->slots, team_, v, combine);
  }

  template <class F, class... In> LOWP_INLINE float largest(F f, In... inputs) const {
    float best = -kInfinity;
    for_each_span([&](auto span) LOWP_LAMBDA {
      const auto take = [&](auto... values) LOWP_LAMBDA { best = lowp::fmax(best, f(values...)); };
      for_each_lane<span.lanes>(take, inputs.template load<gpu>(span)...);
    });
    return fold(best, Max());
  }

  template <int K, class F, class... In> LOWP_INLINE Sums<float, K> sums(F f, In... inputs) const {
    Sum<float> running[K];
    for_each_span([&](auto span) LOWP_LAMBDA {
      Sums<float, K> part;
      const auto add = [&](auto... values) LOWP_LAMBDA { f(part, values...); };
      for_each_lane<span.lanes>(add, inputs.template load<gpu>(span)...);
      unrolled<K>([&](int k) LOWP_LAMBDA { running[k].add(part.of[k]); });
    });
    Sums<float, K> result;
    unrolled<K>([&](int k) LOWP_LAMBDA { result.of[k] = fold(running[k].total, Plus()); });
    return result;
  }

  template <class F, class... In> LOWP_INLINE void write(F f, In... inputs) const {
    if (writes_) {
      for_each_span([&](auto span) LOWP_LAMBDA {
        const auto values = lanewise<gpu>(f, inputs.template load<gpu>(span)...);
        out_.store(span, out_.template encoded<gpu>(values));
      });
    }
  }

  /// The sum of Powers.
  template <class F, class... In> LOWP_INLINE float sum(F f, In... inputs) const {
    const auto add = [&](auto& part, auto... values)
                         LOWP_LAMBDA { part.of[0] = f.added_to(part.of[0], values...); };
    return sums<1>(add, inputs...).of[0];
  }

  /// out = f(values...) * factor, for Powers that give NaN only if the factor is NaN too.
  template <class F, class... In>
  LOWP_INLINE void write_times(F f, float factor, In... inputs) const {
    if (writes_ && factor == factor) {
      const auto product = [&](auto... values) LOWP_LAMBDA { return f.number(values...) * factor; };
      for_each_span([&](auto span) LOWP_LAMBDA {
        out_.store(span, span_encoder(Element())(
                             lanewise<gpu>(product, inputs.template load<gpu>(span)...)));
      });
    } else if (writes_) {
      for_each_element(0, [&](auto span) LOWP_LAMBDA { out_.store(span, Element::nan_code()); });
    }
  }

  /// The terms are computed twice. That costs a GPU less than the registers to keep them would.
  template <class F, class G, class... In>
  LOWP_INLINE void sum_and_write(F f, G g, In... inputs) const {
    write_times(f, g(sum(f, inputs...)), inputs...);
  }

private:
  /// This member's whole spans, then its share of the single elements that are left.
  template <class F> LOWP_INLINE void for_each_span(F f) const {
    const u32 member = local_id() & (team_ - 1);
    const u32 whole = columns_ & -N;
#pragma nounroll
    for (u32 column = member * N; column < whole; column += team_ * N) {
      f(Span<N, Access::checked>{0, column, N});
    }
    for_each_element(whole, f);
  }

  template <class F> LOWP_INLINE void for_each_element(u32 first, F f) const {
#pragma nounroll
    for (u32 column = first + (local_id() & (team_ - 1)); column < columns_; column += team_) {
      f(Span<1, Access::single>{0, column, 1});
    }
  }

  template <int Count, class F, class... V> LOWP_INLINE static void for_each_lane(F f, V... v) {
    unrolled<Count>([&](int k) LOWP_LAMBDA { f(lane(v, k)...); });
  }

  Target<Element> out_;
  u32 columns_;
  u32 team_;
  bool writes_;
  Shared* shared_;
  u32 votes_ = 0;
};

/// Calls op(row, x, others...) for the row of this item's team, of 2^`team_bits` items. Teams past
/// the end go through the last row again for the sake of the barriers, and write nothing.
template <class Op, class Element, class... Others>
LOWP_INLINE void for_team_row(Grid grid, u32 team_bits, Op op, Target<Element> out,
                              Source<Element> x, Others... others) {
  const u32 number = item_id() >> team_bits;
  const RowIndex at = grid.index(lowp::min(number, grid.rows - 1));
  TeamRow<Element> row(out.from(at), grid.columns, 1U << team_bits, number < grid.rows,
                       local_memory<typename TeamRow<Element>::Shared>());
  op(row, x.from(at), others.from(at)...);
}

} // namespace lowp::row_ops
