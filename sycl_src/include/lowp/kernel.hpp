// What every kernel entry point is made of: its declaration, its buffers, and access to memory.
#pragma once

#include <lowp/lanes.hpp>

#include <sycl/sycl.hpp>

/// Declares a kernel, which becomes the module `name`. Arguments are buffers, 32 and 64-bit
/// integers, and floats. It is inlined into its entry point: PoCL gives each work-group its own
/// local memory only if the entry point itself uses it, and otherwise all groups share one.
#define LOWP_KERNEL(name)                                                                          \
  extern "C" SYCL_EXT_ONEAPI_FUNCTION_PROPERTY(                                                    \
      (sycl::ext::oneapi::experimental::nd_range_kernel<1>))                                       \
      __attribute__((always_inline)) void name

/// Declares `name`_gpu, for work-groups of any size.
#define LOWP_KERNEL_gpu(name) LOWP_KERNEL(name##_gpu)

/// Declares `name`_cpu, for work-groups of one item, whose loops are over explicit lanes. The build
/// gives every module with this suffix that fixed size.
#define LOWP_KERNEL_cpu(name) LOWP_KERNEL(name##_cpu)

/// Calls M(..., shape) for both launch shapes; `shape` names a tag type and a LOWP_KERNEL_ macro.
#define LOWP_FOR_SHAPES(M, ...) M(__VA_ARGS__, cpu) M(__VA_ARGS__, gpu)

// A buffer is two arguments: a USM allocation and an offset in bytes. The allocation is a real
// pointer argument, so a GPU's driver knows what the kernel touches.
#define LOWP_IN(name) const char *name##_base, lowp::i64 name##_offset
#define LOWP_OUT(name) char *name##_base, lowp::i64 name##_offset
/// The buffer `name` as a pointer to T.
#define LOWP_AT(T, name) lowp::pointer_to<T>(name##_base + name##_offset)

namespace lowp {

/// The launch shapes. CPU: few items, each looping over 16 lanes. GPU: neighbouring items touch
/// neighbouring memory.
struct cpu {};
struct gpu {};
template <class Shape> inline constexpr bool is_cpu = std::is_same_v<Shape, cpu>;

LOWP_INLINE sycl::nd_item<1> this_item() {
  return sycl::ext::oneapi::this_work_item::get_nd_item<1>();
}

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

/// `load` from an address aligned to 4 bytes. A GPU moves 32-bit words in wide messages, and
/// anything narrower one element at a time.
template <int N, class T> LOWP_INLINE Lanes<T, N> load_words(const T* p) {
  return __builtin_bit_cast(Lanes<T, N>, load<N * sizeof(T) / 4>(reinterpret_cast<const u32*>(p)));
}

template <class V> LOWP_INLINE void store_words(Lane<V>* p, V v) {
  store(reinterpret_cast<u32*>(p), __builtin_bit_cast(Lanes<u32, sizeof(V) / 4>, v));
}

/// From this many bytes of output on, a CPU kernel writes with `stream`.
inline constexpr u64 kStreamBytes = u64{1} << 24;

/// A store that passes the CPU's caches by, which saves reading the line first. `p` is aligned to
/// sizeof(V). Give it a loop of its own: the optimizer merges it with a plain store in an `else`.
template <class V> LOWP_INLINE void stream(Lane<V>* p, V v) {
  if constexpr (sizeof(Lane<V>) == 1 && sizeof(V) == 16) {
    // As a vector this becomes AVX-512's narrowing store, which does not pass the caches by.
    const auto halves = __builtin_bit_cast(Lanes<u64, 2>, v);
    stream(reinterpret_cast<u64*>(p), u64{halves[0]});
    stream(reinterpret_cast<u64*>(p) + 1, u64{halves[1]});
  } else {
    __builtin_nontemporal_store(v, reinterpret_cast<V*>(p));
  }
}

/// Asks for `bytes` from `ahead` bytes past `p` on, which need not be valid. Intel's CPU driver
/// makes this a real call, which saves every vector register, so ask seldom and for several lines.
LOWP_INLINE void prefetch(const void* p, u32 ahead, u32 bytes) {
  using sycl::access::address_space, sycl::access::decorated;
  const char* first = static_cast<const char*>(p) + ahead;
  sycl::address_space_cast<address_space::global_space, decorated::yes>(first).prefetch(bytes);
}

} // namespace lowp
