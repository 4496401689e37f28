// The two kinds of Row (see formulas.hpp) in the CPU shape, where an item takes whole rows.
#pragma once

#include <lowp/row_ops/grid.hpp>
#include <lowp/unroll.hpp>

namespace lowp::row_ops {

using CpuFloats = Lanes<float, kCpuLanes>;

/// A row of at least kCpuLanes elements, with lanes along it. Its last span ends where the row
/// does, so it may overlap the span before, and no span is partial.
template <class Element> class LongRow {
  using Bits = typename Element::Bits;
  static constexpr u32 N = kCpuLanes;
  static constexpr bool kIsSplit = std::is_same_v<Element, BFloat16>;
  /// The columns between two prefetches, and between two compensated steps of a sum.
  static constexpr u32 kStretch = 256;

public:
  using Shape = cpu;
  static constexpr bool kCoarse = false;
  using Stat = float;
  /// sum_and_write keeps this many of its terms, and computes the others twice.
  static constexpr u32 kKept = 32 * kStretch;

  /// `next` is the input of the row that follows, or null. It need not be valid memory.
  LOWP_INLINE LongRow(Target<Element> out, u32 columns, bool streams, const char* next)
      : out_(out), columns_(columns), last_(columns - N), next_(next),
        streams_(streams && is_aligned(out.data, kNumpyAlignment)) {}

  LOWP_INLINE float length() const { return static_cast<float>(columns_); }
  LOWP_INLINE static bool any(bool condition) { return condition; }

  template <class F, class... In> LOWP_INLINE float largest(F f, In... inputs) const {
    CpuFloats best = lowp::max(CpuFloats(-kInfinity), f(at(inputs, last_)...));
    CpuFloats other = best;
    for (u64 column = 0; column < last_; column += N) {
      // Two maxima take turns, so that a step need not wait for the one before.
      best = std::exchange(other, lowp::max(best, f(at(inputs, column)...)));
    }
    return fold(lowp::max(best, other), Max());
  }

  template <int K, class F, class... In> LOWP_INLINE Sums<float, K> sums(F f, In... inputs) const {
    const auto add = [&](auto& sums, u64 column) LOWP_LAMBDA { f(sums, at(inputs, column)...); };
    Sums<CpuFloats, K> last;
    add(last, last_);
    return total</*IsHeavy=*/false>(last, add);
  }

  template <class F, class... In> LOWP_INLINE void write(F f, In... inputs) const {
    // In place, the span before the last overwrites some of its input.
    const CpuFloats last = f(at(inputs, last_)...);
    const auto write_from = [&](auto... sources) LOWP_LAMBDA {
      const auto result = [&](u64 column) LOWP_LAMBDA { return f(at(sources, column)...); };
      const auto put_stretch = [&](u64 column, u64 end) LOWP_LAMBDA { put(column, end, result); };
      for_each_stretch(0, last_, /*looks_ahead=*/true, put_stretch);
    };
    // The usual case gets a loop with no tests of types.
    if ((has_own_type(inputs) && ...)) {
      write_from(Source<Element>{inputs.data, {}, Element()}...);
    } else {
      write_from(inputs...);
    }
    put_last(last);
  }

  template <class F, class G, class... In>
  LOWP_INLINE void sum_and_write(F f, G g, In... inputs) const {
    alignas(64) float kept[kKept + N];
    const auto term = [&](u64 column) LOWP_LAMBDA { return f(at(inputs, column)...); };
    const auto add = [&](auto& sums, u64 column) LOWP_LAMBDA {
      const CpuFloats terms = term(column);
      store(kept + lowp::min(column, kKept), terms);
      sums.of[0] += terms;
    };
    const CpuFloats last = term(last_);
    const float factor = g(total</*IsHeavy=*/true>(Sums<CpuFloats, 1>{{last}}, add).of[0]);
    put(0, lowp::min(last_, kKept),
        [&](u64 column) LOWP_LAMBDA { return load<N>(kept + column) * factor; });
    put(kKept, last_, [&](u64 column) LOWP_LAMBDA { return term(column) * factor; });
    put_last(last * factor);
  }

private:
  template <class In> LOWP_INLINE static CpuFloats at(In input, u64 column) {
    using Whole = Span<N, Access::whole>;
    using S = std::conditional_t<kIsSplit, SplitSpan, Whole>;
    return input.template load<cpu>(S{Whole{0, static_cast<u32>(column), N}});
  }

  /// The codes of a span's results, in the order of memory.
  LOWP_INLINE static Lanes<Bits, N> encoded(CpuFloats values) {
    const Lanes<u32, N> codes = encode(Element(), values);
    if constexpr (kIsSplit) {
      return __builtin_bit_cast(Lanes<Bits, N>, codes.lo | codes.hi << 16);
    } else {
      return to<Bits>(codes);
    }
  }

  template <class In> LOWP_INLINE static bool has_own_type(In input) {
    const auto is_own = []<class E>(E) { return std::is_same_v<E, Element>; };
    return input.is_given() && with_element(input.element, is_own);
  }

  /// The pass that computes most also fetches the next row, so that memory is never idle.
  template <class F>
  LOWP_INLINE void for_each_stretch(u64 first, u64 end, bool looks_ahead, F f) const {
    for (u64 column = first; column < end; column += kStretch) {
      if (looks_ahead && next_ != nullptr) {
        prefetch(next_, column * sizeof(Bits), kStretch * sizeof(Bits));
      }
      f(column, lowp::min(column + kStretch, end));
    }
  }

  /// The sums of `last`, which is the last span's terms, and of add(sums, column) for the others.
  /// A heavy `add` has time to look ahead. A light one would wait for its own last result, so two
  /// sets of sums take turns.
  template <bool IsHeavy, int K, class Add>
  LOWP_INLINE Sums<float, K> total(Sums<CpuFloats, K> last, Add add) const {
    const auto overlap = static_cast<i32>(-columns_ % N);
    const auto places = lane_numbers<Lanes<i32, N>>();
    const auto is_new = (kIsSplit ? split(places) : places) >= overlap;
    Sum<CpuFloats> running[K];
    unrolled<K>([&](int k) LOWP_LAMBDA { running[k].total = is_new ? last.of[k] : 0.0F; });
    for_each_stretch(0, last_, IsHeavy, [&](u64 column, u64 end) LOWP_LAMBDA {
      Sums<CpuFloats, K> part;
      Sums<CpuFloats, K> other;
      for (; !IsHeavy && column + N < end; column += u64{2} * N) {
        add(part, column);
        add(other, column + N);
      }
      for (; column < end; column += N) {
        add(part, column);
      }
      unrolled<K>([&](int k) LOWP_LAMBDA { running[k].add(part.of[k] + other.of[k]); });
    });
    Sums<float, K> result;
    unrolled<K>([&](int k) LOWP_LAMBDA { result.of[k] = fold(running[k].total, Plus()); });
    return result;
  }

  /// Writes result(column) for the spans that start from `column` up to `end`.
  template <class F> LOWP_INLINE void put(u64 column, u64 end, F result) const {
    Bits* out = pointer_to<Bits>(out_.data);
    const auto codes = [&]() LOWP_LAMBDA { return encoded(result(column)); };
    if (streams_) {
      for (; column < end; column += N) {
        stream<kNumpyAlignment>(out + column, codes());
      }
    } else {
      for (; column < end; column += N) {
        store(out + column, codes());
      }
    }
  }

  LOWP_INLINE void put_last(CpuFloats values) const {
    Bits* out = pointer_to<Bits>(out_.data) + last_;
    const auto codes = encoded(values);
    // A plain store to a line that was partly streamed would have to read it back. This is a loop
    // of at most one step, because the optimizer would merge the stores of an if and its else.
    const u32 streamed = streams_ && last_ % N == 0 ? N : 0;
    for (u32 k = 0; k < streamed; k += N) {
      stream<kNumpyAlignment>(out + k, codes);
    }
    if (streamed == 0) {
      store(out, codes);
    }
  }

  Target<Element> out_;
  u32 columns_;
  u32 last_;
  const char* next_;
  bool streams_;
};

/// Calls op(row, x, others...) for each of this item's rows, which are at least kCpuLanes long.
template <class Op, class Element, class... Others>
LOWP_INLINE void for_long_rows(Grid grid, Op op, Target<Element> out, Source<Element> x,
                               Others... others) {
  constexpr u32 kBytes = sizeof(typename Element::Bits);
  const bool streams = is_streamed(grid, kBytes) && out.data != x.data;
  // Smaller arrays are likely to be in the cache, and a longer row would not stay there.
  const bool looks_ahead =
      grid.rows * grid.columns >= 1U << 19 && grid.columns >= 256 && grid.columns <= 1U << 15;
  const Share share = item_share(grid.rows, 1);
  for (u32 number = share.first; number < share.end; ++number) {
    const RowIndex at = grid.index(number);
    const char* next = looks_ahead ? x.from(grid.index(number + 1)).data : nullptr;
    LongRow<Element> row(out.from(at), grid.columns, streams, next);
    op(row, x.from(at), others.from(at)...);
  }
}

/// kCpuLanes rows that are shorter than that, transposed: a lane is a row. Its inputs and its
/// output are arrays with an entry for each column.
class ShortRows {
public:
  using Shape = cpu;
  static constexpr bool kCoarse = false;
  using Stat = CpuFloats;

  LOWP_INLINE ShortRows(CpuFloats* out, u32 columns) : out_(out), columns_(columns) {}

  LOWP_INLINE float length() const { return static_cast<float>(columns_); }
  template <class Mask> LOWP_INLINE static bool any(Mask mask) { return lowp::any(mask); }

  template <class F, class... In> LOWP_INLINE Stat largest(F f, In... inputs) const {
    Stat best = -kInfinity;
    for_each_column([&](u32 k) LOWP_LAMBDA { best = lowp::max(best, f(inputs.values[k]...)); });
    return best;
  }

  template <int K, class F, class... In> LOWP_INLINE Sums<Stat, K> sums(F f, In... inputs) const {
    Sums<Stat, K> result;
    for_each_column([&](u32 k) LOWP_LAMBDA { f(result, inputs.values[k]...); });
    return result;
  }

  template <class F, class... In> LOWP_INLINE void write(F f, In... inputs) const {
    for_each_column([&](u32 k) LOWP_LAMBDA { out_[k] = f(inputs.values[k]...); });
  }

  template <class F, class G, class... In>
  LOWP_INLINE void sum_and_write(F f, G g, In... inputs) const {
    Stat sum = 0.0F;
    for_each_column([&](u32 k) LOWP_LAMBDA { sum += out_[k] = f(inputs.values[k]...); });
    const Stat factor = g(sum);
    for_each_column([&](u32 k) LOWP_LAMBDA { out_[k] *= factor; });
  }

  template <class F> LOWP_INLINE void for_each_column(F f) const {
#pragma nounroll
    for (u32 column = 0; column < columns_; ++column) {
      f(column);
    }
  }

private:
  CpuFloats* out_;
  u32 columns_;
};

/// An input of ShortRows.
struct Transposed {
  const CpuFloats* values;
  bool given;
  LOWP_INLINE bool is_given() const { return given; }
};

/// The offsets of kCpuLanes rows from `first` on. The last row stands in for any past the end.
LOWP_INLINE void find_rows(i64 (&offsets)[kCpuLanes], Grid grid, u32 first, Strides strides) {
  if (first + kCpuLanes <= grid.inner_size) {
    unrolled<kCpuLanes>([&](int k) LOWP_LAMBDA { offsets[k] = (first + k) * strides.inner; });
    return;
  }
#pragma nounroll
  for (u32 k = 0; k < kCpuLanes; ++k) {
    offsets[k] = strides.offset(grid.index(lowp::min(first + k, grid.rows - 1)));
  }
}

/// Calls op(rows, inputs...) for this item's rows, which are shorter than kCpuLanes. One module
/// serves every type: the time goes into transposing, one element at a time.
template <class Op, int Count>
LOWP_INLINE void for_short_rows(Grid grid, Op op, Target<AnyValue> out,
                                const Optional<AnyValue> (&inputs)[Count]) {
  constexpr int N = kCpuLanes;
  CpuFloats values[Count][N];
  CpuFloats results[N];
  i64 offsets[N];
  ShortRows rows(results, grid.columns);
  const Share share = item_share(grid.rows, N);
  for (u32 first = share.first; first < share.end; first += N) {
#pragma nounroll
    for (int which = 0; which < Count; ++which) {
      const Optional<AnyValue>& input = inputs[which];
      const Strides strides = input.strides;
      if (first != share.first && (strides.inner | strides.middle | strides.outer) == 0) {
        continue;
      }
      if (!input.is_given()) {
        rows.for_each_column([&](u32 k) LOWP_LAMBDA { values[which][k] = input.neutral; });
        continue;
      }
      find_rows(offsets, grid, first, strides);
      with_element(input.element, [&]<class E>(E) LOWP_LAMBDA {
        rows.for_each_column([&](u32 k) LOWP_LAMBDA {
          const auto* column = pointer_to<typename E::Bits>(input.data) + k;
          Lanes<u32, N> codes;
          unrolled<N>([&](int row) LOWP_LAMBDA { codes[row] = column[offsets[row]]; });
          values[which][k] = E::decode(codes);
        });
      });
    }
    [&]<int... K>(std::integer_sequence<int, K...>) LOWP_LAMBDA {
      op(rows, Transposed{values[K], inputs[K].is_given()}...);
    }(std::make_integer_sequence<int, Count>());
    find_rows(offsets, grid, first, out.strides);
    with_element(out.element, [&]<class E>(E element) LOWP_LAMBDA {
      rows.for_each_column([&](u32 k) LOWP_LAMBDA {
        auto* column = pointer_to<typename E::Bits>(out.data) + k;
        const Lanes<u32, N> codes = encode(element, results[k]);
        unrolled<N>([&](int row) LOWP_LAMBDA { column[offsets[row]] = codes[row]; });
      });
    });
  }
}

} // namespace lowp::row_ops
