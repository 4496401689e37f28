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
  u32 row;
  u32 column;
  int count;
};

/// What a code of type T is held in while it is worked on.
template <class T> using Word = std::conditional_t<sizeof(T) == 8, u64, u32>;

template <class T> struct Rows {
  using Bits = std::remove_const_t<T>;
  T* data;
  i64 stride;

  LOWP_INLINE T* row(u32 index) const { return data + static_cast<i64>(index) * stride; }
  template <class S> LOWP_INLINE T* at(S span) const { return row(span.row) + span.column; }

  template <class S> LOWP_INLINE bool is_word_aligned(S span) const {
    return sizeof(T) >= 4 || is_aligned(at(span), 4);
  }

  template <class S> LOWP_INLINE void look_ahead(S span) const {
    prefetch(at(span), 4096, kChunk * sizeof(T));
  }

  /// The span's codes, zero-extended. Lanes past its end are zero.
  template <int N, Access A> LOWP_INLINE Lanes<Word<T>, N> load(Span<N, A> span) const {
    const T* p = at(span);
    if constexpr (Span<N, A>::is_whole) {
      return to<Word<T>>(lowp::load<N>(p));
    } else if constexpr (A == Access::words) {
      return to<Word<T>>(load_words<N>(p));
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
      if (span.count == N && is_aligned(p, 4)) {
        return to<Word<T>>(load_words<N>(p));
      }
      return generate<Lanes<Word<T>, N>>([&](int k) { return k < span.count ? p[k] : Bits{}; });
    }
  }

  template <int N, Access A, class V> LOWP_INLINE void store(Span<N, A> span, V words) const {
    T* p = at(span);
    const Lanes<T, N> codes = to<T>(words);
    if constexpr (A == Access::streamed) {
      stream(p, codes);
    } else if constexpr (A == Access::whole) {
      lowp::store(p, codes);
    } else if constexpr (A == Access::words) {
      store_words(p, codes);
    } else if constexpr (A == Access::single) {
      *p = codes;
    } else if constexpr (A == Access::partial) {
      T staged[N];
      lowp::store(staged, codes);
#pragma nounroll
      for (int k = 0; k < span.count; ++k) {
        p[k] = staged[k];
      }
    } else if (span.count == N && is_aligned(p, 4)) {
      store_words(p, codes);
    } else {
#pragma unroll
      for (int k = 0; k < N; ++k) {
        if (k < span.count) {
          p[k] = codes[k];
        }
      }
    }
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

/// GPU: calls f(span) for this item's span, if it has one. `Widest` is the widest type that the
/// kernel loads or stores: an item takes 16 bytes of it, but at least 4 and at most 8 elements.
template <class Widest, class F> LOWP_INLINE void with_gpu_span(Extent extent, F f) {
  constexpr u32 N = sizeof(Widest) >= 4 ? kGpuWideLanes : kGpuLanes;
  const auto id = item_id();
  const u32 spans_in_row = (extent.columns + N - 1) / N;
  const u32 row = extent.rows == 1 ? 0 : id / spans_in_row;
  const u32 column = (id - row * spans_in_row) * N;
  if (row < extent.rows && column < extent.columns) {
    const auto count = static_cast<int>(lowp::min(extent.columns - column, N));
    f(Span<N, Access::checked>{row, column, count});
  }
}

template <class A, class B> using Wider = std::conditional_t<(sizeof(A) > sizeof(B)), A, B>;

/// out = f(inputs...), for an `f` that is generic over lanes. An input is a Rows, or anything
/// else with its `load`, `look_ahead` and `is_word_aligned`.
///
/// A GPU item moves words, but computes one lane at a time: its SIMD is across items, so nothing is
/// lost, and Intel's GPU compiler crashes on some vectors of bool.
template <class Shape, class Widest, class Out, class F, class... Inputs>
LOWP_INLINE void transform(Extent extent, Rows<Out> out, F f, Inputs... inputs) {
  if constexpr (is_cpu<Shape>) {
    for_each_cpu_span(
        extent, out, [&](auto span) LOWP_LAMBDA { (inputs.look_ahead(span), ...); },
        [&](auto span) LOWP_LAMBDA { out.store(span, f(inputs.load(span)...)); });
  } else {
    with_gpu_span<Wider<Widest, Out>>(extent, [&](auto span) LOWP_LAMBDA {
      constexpr int N = decltype(span)::lanes;
      if (span.count == N && (out.is_word_aligned(span) && ... && inputs.is_word_aligned(span))) {
        const Span<N, Access::words> words{span.row, span.column, N};
        const auto each_lane = [&](auto... lanes) LOWP_LAMBDA {
          return generate<Lanes<Out, N>>([&](int k) LOWP_LAMBDA { return f(lanes[k]...); });
        };
        out.store(words, each_lane(inputs.load(words)...));
      } else {
#pragma nounroll
        for (int k = 0; k < span.count; ++k) {
          const Span<1, Access::single> one{span.row, span.column + k, 1};
          out.store(one, f(inputs.load(one)...));
        }
      }
    });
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
