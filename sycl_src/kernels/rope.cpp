// rope. A row is a head, and the Grid's outer axes are heads, tokens and batches. An item works out
// the angles of a token once, and turns several heads by them.
#include <lowp/row_ops/angles.hpp>

using namespace lowp;
using namespace lowp::row_ops;

namespace {

template <class Element> struct Rope {
  Grid grid;
  Target<Element> out;
  Source<Element> x;
  Positions positions;
  Frequencies frequencies;
  /// Whether pair k is elements k and k + pairs, and not 2k and 2k + 1.
  bool neox;

  /// Turns a span of pairs of one head.
  template <class Shape, int N, Access A, class V>
  LOWP_INLINE void turn(RowIndex head, Span<N, A> pairs, Rotation<V> by) const {
    const Source<Element> from = x.from(head);
    const Target<Element> to = out.from(head);
    const auto first = [&](V a, V b) LOWP_LAMBDA { return lowp::fma(a, by.cos, -(b * by.sin)); };
    const auto second = [&](V a, V b) LOWP_LAMBDA { return lowp::fma(b, by.cos, a * by.sin); };
    if (neox) {
      const Span<N, A> partners{0, pairs.column + frequencies.pairs, pairs.count};
      const V a = from.template load<Shape>(pairs);
      const V b = from.template load<Shape>(partners);
      to.store(pairs, to.template encoded<Shape>(first(a, b)));
      to.store(partners, to.template encoded<Shape>(second(a, b)));
    } else {
      const Span<2 * N, A> both{0, 2 * pairs.column, 2 * pairs.count};
      auto values = from.template load<Shape>(both);
      const V a = values.even;
      const V b = values.odd;
      values.even = first(a, b);
      values.odd = second(a, b);
      to.store(both, to.template encoded<Shape>(values));
    }
  }

  /// The first of the columns that are only copied. In place there are none.
  LOWP_INLINE u32 first_copied() const {
    return out.data == x.data ? grid.columns : 2 * frequencies.pairs;
  }

  template <class S> LOWP_INLINE void copy(RowIndex head, S span) const {
    const auto* codes = pointer_to<typename Element::Bits>(x.from(head).data);
    out.from(head).store(span, rows_of(codes, 0).load(span));
  }

  /// An item takes an equal share of the heads, and goes through them in the order of memory.
  LOWP_INLINE void run(cpu /*shape*/) const {
    const Share share = item_share(grid.rows, 1);
    for (u32 number = share.first; number < share.end;) {
      const RowIndex first = grid.index(number);
      const u32 heads = lowp::min(grid.inner_size - first.inner, share.end - number);
      for (u32 pair = 0; pair < frequencies.pairs; pair += kHeld) {
        turn_heads(first, heads, {pair, lowp::min(pair + kHeld, frequencies.pairs)});
      }
      for (u32 head = 0; head < heads && first_copied() < grid.columns; ++head) {
        for_each_span(Share{first_copied(), grid.columns}, [&](auto span) LOWP_LAMBDA {
          copy({first.inner + head, first.middle, first.outer}, span);
        });
      }
      number += heads;
    }
  }

  /// An item takes one span of pairs in up to `heads` heads of one token, and its neighbours take
  /// the spans beside that one.
  LOWP_INLINE void run(gpu /*shape*/, u32 heads) const {
    constexpr u32 N = kGpuWideLanes;
    const u32 spans = ceil_div(frequencies.pairs, N);
    const u32 groups = ceil_div(grid.inner_size, heads);
    const u32 group = item_id() / spans;
    const u32 column = (item_id() - group * spans) * N;
    const u32 token = group / groups;
    if (token * grid.inner_size >= grid.rows) {
      return;
    }
    const auto span_at = [](u32 first, u32 end) LOWP_LAMBDA {
      return Span<N, Access::checked>{0, first, static_cast<int>(lowp::min(end - first, N))};
    };
    RowIndex head{(group - token * groups) * heads, token % grid.middle_size,
                  token / grid.middle_size};
    const auto pairs = span_at(column, frequencies.pairs);
    const auto by = frequencies.at<gpu>(positions[head], pairs);
    const u32 end = lowp::min(head.inner + heads, grid.inner_size);
#pragma nounroll
    for (; head.inner < end; ++head.inner) {
      turn<gpu>(head, pairs, by);
#pragma nounroll
      for (u32 rest = first_copied() + column; rest < grid.columns; rest += spans * N) {
        copy(head, span_at(rest, grid.columns));
      }
    }
  }

private:
  /// CPU: the most pairs whose rotations an item holds.
  static constexpr u32 kHeld = 256;

  /// CPU: spans of half the lanes, since pairs fill the rest, and then single ones.
  template <class F> LOWP_INLINE static void for_each_span(Share range, F f) {
    constexpr int N = kCpuLanes / 2;
    u32 column = range.first;
    for (; column + N <= range.end; column += N) {
      f(Span<N, Access::whole>{0, column, N});
    }
#pragma nounroll
    for (; column < range.end; ++column) {
      f(Span<1, Access::whole>{0, column, 1});
    }
  }

  LOWP_INLINE void turn_heads(RowIndex head, u32 heads, Share pairs) const {
    float cosines[kHeld];
    float sines[kHeld];
    const math::Pair<float> position = positions[head];
    for_each_span(pairs, [&](auto span) LOWP_LAMBDA {
      const auto by = frequencies.at<cpu>(position, span);
      store(cosines + (span.column - pairs.first), by.cos);
      store(sines + (span.column - pairs.first), by.sin);
    });
    for (const u32 end = head.inner + heads; head.inner < end; ++head.inner) {
      for_each_span(pairs, [&](auto span) LOWP_LAMBDA {
        constexpr int N = decltype(span)::lanes;
        const u32 held = span.column - pairs.first;
        turn<cpu>(head, span, Rotation{load<N>(cosines + held), load<N>(sines + held)});
      });
    }
  }
};

} // namespace

#define ARGUMENTS                                                                                  \
  u64 extent, u64 sizes, LOWP_GRID_OUT(out), LOWP_GRID_IN(x), LOWP_IN(positions),                  \
      u32 positions_word, i64 positions_stride, i64 sequence_stride, i64 first_position,           \
      u32 first_token, LOWP_IN(table), u32 pairs, LOWP_IN(freq_factors), u32 freq_factors_word,    \
      float magnitude, u32 neox
#define ROPE(E)                                                                                    \
  Rope<E>{Grid(extent, sizes),                                                                     \
          {LOWP_AT(char, out), LOWP_STRIDES(out), E()},                                            \
          {LOWP_AT(char, x), LOWP_STRIDES(x), E()},                                                \
          {LOWP_AT(char, positions), positions_stride, sequence_stride, positions_word,            \
           first_position + first_token * positions_stride},                                       \
          {LOWP_AT(float, table),                                                                  \
           pairs,                                                                                  \
           {{LOWP_AT(char, freq_factors), {}, AnyValue(freq_factors_word)}, 1.0F},                 \
           magnitude},                                                                             \
          neox != 0}

#define KERNELS(op, tag, E)                                                                        \
  LOWP_KERNEL_cpu(op##_##tag)(ARGUMENTS) { ROPE(E).run(cpu()); }                                   \
  LOWP_KERNEL_gpu(op##_##tag)(ARGUMENTS, u32 heads) { ROPE(E).run(gpu(), heads); }

LOWP_FOR_VALUES(KERNELS, rope)
