// How kernels reach memory: loads and stores of lanes, streaming, prefetching and atomics.
#pragma once

#include <lowp/lane_math.hpp>

#include <sycl/sycl.hpp>

namespace lowp {

template <class T> LOWP_INLINE T* pointer_to(char* p) { return reinterpret_cast<T*>(p); }
template <class T> LOWP_INLINE const T* pointer_to(const char* p) {
  return reinterpret_cast<const T*>(p);
}

LOWP_INLINE bool is_aligned(const void* p, u32 bytes) {
  return (static_cast<u32>(reinterpret_cast<std::uintptr_t>(p)) & (bytes - 1)) == 0;
}

namespace detail {
template <class V, int Alignment> struct [[gnu::packed, gnu::aligned(Alignment)]] Aligned {
  V value;
};
} // namespace detail

/// N lanes from an address that need only be aligned for T.
template <int N, class T> LOWP_INLINE Lanes<T, N> load(const T* p) {
  return reinterpret_cast<const detail::Aligned<Lanes<T, N>, alignof(T)>*>(p)->value;
}

template <class V> LOWP_INLINE void store(Lane<V>* p, V v) {
  reinterpret_cast<detail::Aligned<V, alignof(Lane<V>)>*>(p)->value = v;
}

/// A V at an address with no alignment at all, such as a field of one of ggml's blocks.
template <class V> LOWP_INLINE V read(const u8* p) {
  return reinterpret_cast<const detail::Aligned<V, 1>*>(p)->value;
}
template <class V> LOWP_INLINE void write(u8* p, V v) {
  reinterpret_cast<detail::Aligned<V, 1>*>(p)->value = v;
}

/// `load` from an address aligned to 4 bytes. A GPU moves 32-bit words in wide messages, and
/// anything narrower one element at a time.
template <int N, class T> LOWP_INLINE Lanes<T, N> load_words(const T* p) {
  return __builtin_bit_cast(Lanes<T, N>, load<N * sizeof(T) / 4>(reinterpret_cast<const u32*>(p)));
}

/// From this many bytes of output on, a CPU kernel writes with `stream`.
inline constexpr u64 kStreamBytes = u64{1} << 24;

/// All the alignment that NumPy's memory has.
inline constexpr u32 kNumpyAlignment = 16;

/// A store that bypasses the CPU's caches, which saves reading the line first. It is made in pieces
/// of at most `Piece` bytes, and `p` is aligned to one piece. Give it a loop of its own: the
/// optimizer merges it with a plain store in an `else`.
template <u32 Piece = ~0U, class V> LOWP_INLINE void stream(Lane<V>* p, V v) {
  // NOLINTNEXTLINE(bugprone-sizeof-expression): by default no size is too large for one piece.
  if constexpr (sizeof(V) > Piece) {
    stream<Piece>(p, HalfOf<V>(v.lo));
    stream<Piece>(p + lane_count<V> / 2, HalfOf<V>(v.hi));
  } else if constexpr (sizeof(Lane<V>) == 1 && sizeof(V) == 16) {
    // As a vector this becomes AVX-512's narrowing store, which goes through the caches.
    const auto halves = __builtin_bit_cast(Lanes<u64, 2>, v);
    stream(reinterpret_cast<u64*>(p), u64{halves[0]});
    stream(reinterpret_cast<u64*>(p) + 1, u64{halves[1]});
  } else {
    __builtin_nontemporal_store(v, reinterpret_cast<V*>(p));
  }
}

/// CPU: prefetches `bytes` bytes, starting `ahead` bytes past `p`. They need not be valid memory. A
/// long request stalls until most of it has arrived. This is LLVM's intrinsic, since Intel's CPU
/// driver makes SYCL's own prefetch a real call, which saves every vector register.
LOWP_INLINE void prefetch(const void* p, u32 ahead, u32 bytes) {
  const char* const first = static_cast<const char*>(p) + ahead;
  for (u64 k = 0; k < bytes; k += 64) {
    __builtin_prefetch(first + k);
  }
}

/// An atomic view of a word of global memory.
using Atomic = sycl::atomic_ref<u32, sycl::memory_order::relaxed, sycl::memory_scope::device,
                                sycl::access::address_space::global_space>;

// These read the slot first: most calls change nothing, and a read is much cheaper than an update.

LOWP_INLINE void atomic_raise(u32& slot, u32 value) {
  if (value > Atomic(slot).load()) {
    Atomic(slot).fetch_max(value);
  }
}

LOWP_INLINE void atomic_lower(u32& slot, u32 value) {
  if (value < Atomic(slot).load()) {
    Atomic(slot).fetch_min(value);
  }
}

} // namespace lowp
