// The traversal that element-wise kernels share, in both launch shapes.
//
// Operands are matrices with dense rows and any distance between rows. A kernel gives
// `transform` a function of lanes, which is applied to each Span of a few adjacent elements.
// lowp_sycl/ops/rows.py is the other half of this contract.
#pragma once

#include <lowp/kernel.hpp>

// A matrix is a buffer and its row stride, in elements.
#define LOWP_ROWS_IN(name) LOWP_IN(name), lowp::i64 name##_stride
#define LOWP_ROWS_OUT(name) LOWP_OUT(name), lowp::i64 name##_stride
#define LOWP_ROWS(T, name) lowp::rows_of(LOWP_AT(T, name), name##_stride)

namespace lowp {

/// A CPU kernel prefetches its input this many elements at a time.
inline constexpr u32 kChunk = 128;

/// How a span reaches memory.
enum class Access : u8 {
  whole,    ///< CPU: all lanes
  streamed, ///< CPU: all lanes, and the output is aligned and bypasses the cache
  partial,  ///< CPU: the first `count` lanes
  words,    ///< GPU: all lanes, at an address that is aligned to 4 bytes
  single,   ///< one element
  checked,  ///< GPU: in words where `count` and the address allow
};

template <int N, Access A> struct Span {
  static constexpr int lanes = N;
  static constexpr bool is_whole = A == Access::whole || A == Access::streamed;
  static constexpr bool is_in_words = A == Access::words || A == Access::checked;
  u32 row;
  u32 column;
  int count;
};

/// What a code of type T is held in while it is worked on.
template <class T> using Word = std::conditional_t<sizeof(T) == 8, u64, u32>;

/// GPU: the words that hold N codes of type T.
template <class T, int N> using Words = Lanes<u32, N * sizeof(T) / 4>;

/// GPU: a span's codes, ready to be stored. Intel's compiler would take narrower lanes apart
/// wherever two branches meet, and put them together again.
template <int Count> struct InWords {
  Lanes<u32, Count> words;
};
template <class V> LOWP_INLINE InWords<sizeof(V) / 4> in_words(V codes) {
  return {__builtin_bit_cast(Lanes<u32, sizeof(V) / 4>, codes)};
}

/// GPU: the codes in `words`. A shift, unlike a vector's lane, merges with the first step of
/// decoding.
template <class T, int N> LOWP_INLINE Lanes<Word<T>, N> unpacked(Words<T, N> words) {
  if constexpr (sizeof(T) <= 2) {
    constexpr int kBits = 8 * sizeof(T);
    return generate<Lanes<u32, N>>([&](int k) LOWP_LAMBDA {
      return (lane(words, k * kBits / 32) >> k * kBits % 32) & ~(~0U << kBits);
    });
  } else {
    return to<Word<T>>(__builtin_bit_cast(Lanes<T, N>, words));
  }
}

template <class T> struct Rows {
  using Bits = std::remove_const_t<T>;
  T* data;
  i64 stride;

  LOWP_INLINE T* row(u32 index) const { return data + static_cast<i64>(index) * stride; }
  template <class S> LOWP_INLINE T* at(S span) const { return row(span.row) + span.column; }

  template <class S> LOWP_INLINE bool is_word_aligned(S span) const {
    // In 32 bits, where the compiler sees that a loop over whole spans never changes the answer.
    const auto start = static_cast<u32>(reinterpret_cast<std::uintptr_t>(row(span.row)));
    return sizeof(T) >= 4 || (start + span.column * u32{sizeof(T)}) % 4 == 0;
  }

  template <class S> LOWP_INLINE void look_ahead(S span) const {
    prefetch(at(span), 4096, kChunk * sizeof(T));
  }

  /// The span's codes, zero-extended. Lanes past its end are zero.
  template <int N, Access A> LOWP_INLINE Lanes<Word<T>, N> load(Span<N, A> span) const {
    const T* p = at(span);
    if constexpr (Span<N, A>::is_whole) {
      return to<Word<T>>(lowp::load<N>(p));
    } else if constexpr (A == Access::single) {
      return *p;
    } else if constexpr (A == Access::partial) {
      Bits codes[N] = {};
#pragma nounroll
      for (int k = 0; k < span.count; ++k) {
        codes[k] = p[k];
      }
      return to<Word<T>>(lowp::load<N>(codes));
    } else {
      return unpacked<Bits, N>(words(span));
    }
  }

  /// The span's values. A GPU decodes one lane at a time; see `transform_in_steps`.
  template <class Element, class S>
  LOWP_INLINE Lanes<float, S::lanes> values(Element element, S span) const {
    if constexpr (!S::is_in_words) {
      return element.decode(load(span));
    } else if constexpr (requires { element.decode_words(words(span)); }) {
      return element.decode_words(words(span));
    } else {
      const auto codes = load(span);
      return generate<Lanes<float, S::lanes>>([&](int k)
                                                  LOWP_LAMBDA { return element.decode(codes[k]); });
    }
  }

  template <int N, Access A, class V> LOWP_INLINE void store(Span<N, A> span, V words) const {
    T* p = at(span);
    const Lanes<T, N> codes = to<T>(words);
    if constexpr (A == Access::streamed) {
      stream(p, codes);
    } else if constexpr (A == Access::whole) {
      lowp::store(p, codes);
    } else if constexpr (A == Access::single) {
      *p = codes;
    } else if constexpr (A == Access::partial) {
      T staged[N];
      lowp::store(staged, codes);
#pragma nounroll
      for (int k = 0; k < span.count; ++k) {
        p[k] = staged[k];
      }
    } else {
      store(span, in_words(codes));
    }
  }

  template <int N, Access A, int Count>
  LOWP_INLINE void store(Span<N, A> span, InWords<Count> codes) const {
    static_assert(Span<N, A>::is_in_words && Count * 4 == N * sizeof(T));
    T* p = at(span);
    if (A == Access::words || (span.count == N && is_word_aligned(span))) {
      lowp::store(reinterpret_cast<u32*>(p), codes.words);
      return;
    }
    const auto each = unpacked<T, N>(codes.words);
    unrolled<N>([&](int k) LOWP_LAMBDA {
      if (k < span.count) {
        p[k] = static_cast<T>(each[k]);
      }
    });
  }

private:
  template <int N, Access A> LOWP_INLINE Words<T, N> words(Span<N, A> span) const {
    const T* p = at(span);
    if (A == Access::words || (span.count == N && is_word_aligned(span))) {
      return lowp::load<N * sizeof(T) / 4>(reinterpret_cast<const u32*>(p));
    }
    const auto one = [&](int k) { return k < span.count ? p[k] : Bits{}; };
    return __builtin_bit_cast(Words<T, N>, generate<Lanes<Bits, N>>(one));
  }
};

template <class T> LOWP_INLINE Rows<T> rows_of(T* data, i64 stride) { return {data, stride}; }

/// The size of one launch, at most 2^30 elements. Larger arrays take several launches.
struct Extent {
  u32 rows;
  u32 columns;
  /// As a kernel argument: rows in the upper half.
  constexpr explicit Extent(u64 word)
      : rows(static_cast<u32>(word >> 32)), columns(static_cast<u32>(word)) {}
};

/// Calls f(row, first column, end column) for the pieces of rows in this item's equal share.
template <class F> LOWP_INLINE void for_each_segment(Extent extent, F f) {
  const Share share = item_share(extent.rows * extent.columns, 64);
  const u32 end = share.end;
  u32 position = share.first;
  u32 row = position / extent.columns;
  for (u32 column = position - row * extent.columns; position < end; column = 0, ++row) {
    const u32 length = lowp::min(extent.columns - column, end - position);
    f(row, column, column + length);
    position += length;
  }
}

/// Whether a launch's output bypasses the CPU's caches.
LOWP_INLINE bool is_streamed(Extent extent, u32 element_bytes) {
  return u64{extent.rows} * extent.columns * element_bytes >= kStreamBytes &&
         extent.columns >= 1024;
}

/// CPU: calls f(span) for this item's spans, and look_ahead(span) before each chunk of them.
template <class Out, class LookAhead, class F>
LOWP_INLINE void for_each_cpu_span(Extent extent, Rows<Out> out, LookAhead look_ahead, F f) {
  constexpr u32 N = kCpuLanes;
  const bool streaming = is_streamed(extent, sizeof(Out));
  // Anything smaller is likely to be in the cache.
  const bool is_large = extent.rows * extent.columns >= 1U << 19;
  for_each_segment(extent, [&](u32 row, u32 column, u32 end) LOWP_LAMBDA {
    const auto address = reinterpret_cast<std::uintptr_t>(out.row(row) + column);
    u32 to_boundary = streaming ? static_cast<u32>(-(address / sizeof(Out))) % N : 0;
    while (column < end) {
      const u32 left = end - column;
      if (to_boundary != 0 || left < N) [[unlikely]] {
        const u32 count = to_boundary != 0 ? lowp::min(to_boundary, left) : left;
        f(Span<N, Access::partial>{row, column, static_cast<int>(count)});
        column += count;
        to_boundary = 0;
        continue;
      }
      const u32 stop = column + lowp::min(left / N * N, kChunk);
      if (is_large) {
        look_ahead(Span<N, Access::whole>{row, column, N});
      }
      if (streaming) {
        for (; column < stop; column += N) {
          f(Span<N, Access::streamed>{row, column, N});
        }
      } else {
        for (; column < stop; column += N) {
          f(Span<N, Access::whole>{row, column, N});
        }
      }
    }
  });
}

/// A GPU item's row, and its number among the items of that row.
struct RowItem {
  u32 row;
  u32 number;
  LOWP_INLINE RowItem(Extent extent, u32 items_in_row)
      : row(extent.rows == 1 ? 0 : item_id() / items_in_row),
        number(item_id() - row * items_in_row) {}
};

/// GPU: calls f(span) for this item's one span, if it has one. `Widest` is the widest type that the
/// kernel loads or stores: an item takes 16 bytes of it, but at least 4 and at most 8 elements.
template <class Widest, class F> LOWP_INLINE void with_gpu_span(Extent extent, F f) {
  constexpr u32 N = sizeof(Widest) >= 4 ? kGpuWideLanes : kGpuLanes;
  const auto [row, number] = RowItem(extent, ceil_div(extent.columns, N));
  const u32 column = number * N;
  if (row < extent.rows && column < extent.columns) {
    const auto count = static_cast<int>(lowp::min(extent.columns - column, N));
    f(Span<N, Access::checked>{row, column, count});
  }
}

template <class A, class B> using Wider = std::conditional_t<(sizeof(A) > sizeof(B)), A, B>;

/// GPU: the function `general`, and a shorter way to its result. value(inputs...) is a float, and
/// encode(lanes of those) are their codes. A span with a value of NaN takes the general way.
template <class General, class Value, class Encode> struct Shortcut : General {
  Value value;
  Encode encode;
};
template <class G, class V, class E> Shortcut(G, V, E) -> Shortcut<G, V, E>;

/// GPU: a row's items take its spans in kGpuSteps rounds, so neighbours move neighbouring words.
///
/// An item computes one lane at a time: its SIMD is across items, so nothing is lost, and Intel's
/// GPU compiler crashes on some vectors of bool.
template <u32 N, class Out, class F, class... Inputs>
LOWP_INLINE void transform_in_steps(Extent extent, Rows<Out> out, F f, Inputs... inputs) {
  const u32 items = ceil_div(extent.columns, N * kGpuSteps);
  const RowItem item(extent, items);
  if (item.row >= extent.rows || item.number >= items) {
    return;
  }
  const Span<N, Access::words> start{item.row, 0, N};
  const bool is_aligned = (out.is_word_aligned(start) && ... && inputs.is_word_aligned(start));
  const u32 whole = is_aligned ? extent.columns & -N : 0;
#pragma nounroll
  for (u32 column = item.number * N; column < extent.columns; column += items * N) {
    if (column < whole) {
      const Span<N, Access::words> span{item.row, column, N};
      const auto in_lanes = [&]<class T>(T /*result*/, auto g) LOWP_LAMBDA {
        return [&](auto... lanes) LOWP_LAMBDA {
          return generate<Lanes<T, N>>([&](int k) LOWP_LAMBDA { return g(lanes[k]...); });
        }(inputs.load(span)...);
      };
      if constexpr (requires { f.value; }) {
        const auto values = in_lanes(float{}, f.value);
        if (!may_hold_nan(values)) {
          out.store(span, f.encode(values));
          continue;
        }
      } else {
        out.store(span, in_lanes(Out{}, f));
        continue;
      }
    }
    Span<1, Access::single> one{item.row, column, 1};
#pragma nounroll
    do {
      out.store(one, f(inputs.load(one)...));
    } while (++one.column < lowp::min(column + N, extent.columns));
  }
}

/// out = f(inputs...), for an `f` that is generic over lanes. An input is a Rows, or anything
/// else with its `load`, `look_ahead` and `is_word_aligned`. A GPU's span is 16 bytes of the wider
/// of `Widest` and `Out`, but at least 4 elements.
template <class Shape, class Widest, class Out, class F, class... Inputs>
LOWP_INLINE void transform(Extent extent, Rows<Out> out, F f, Inputs... inputs) {
  if constexpr (is_cpu<Shape>) {
    for_each_cpu_span(
        extent, out, [&](auto span) LOWP_LAMBDA { (inputs.look_ahead(span), ...); },
        [&](auto span) LOWP_LAMBDA { out.store(span, f(inputs.load(span)...)); });
  } else {
    constexpr u32 kBytes = sizeof(Wider<Widest, Out>);
    constexpr u32 N = kBytes == 1 ? kGpuByteLanes : kBytes == 2 ? kGpuLanes : kGpuWideLanes;
    transform_in_steps<N>(extent, out, f, inputs...);
  }
}

/// An input that gives each element's place in the launch, in C order.
struct Places {
  Extent extent;
  template <class S> LOWP_INLINE void look_ahead(S /*span*/) const {}
  template <class S> LOWP_INLINE bool is_word_aligned(S /*span*/) const { return true; }
  template <class S> LOWP_INLINE Lanes<u32, S::lanes> load(S span) const {
    const u32 first = span.row * extent.columns + span.column;
    return lane_numbers<Lanes<u32, S::lanes>>() + first;
  }
};

} // namespace lowp
