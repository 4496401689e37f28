// What every kernel entry point is made of: its declaration, its buffers, and its items.
#pragma once

#include <lowp/constants.hpp>
#include <lowp/memory.hpp>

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

/// Declares a kernel that asks Intel's GPU compiler for a sub-group size, and for 128 or 256
/// registers in a hardware thread. The build copies the request into the manifest. With
/// `only_on_max` it holds only on the Data Center GPU Max, and the module still builds anywhere.
#define LOWP_KERNEL_ASKING(name, sub_group, registers, only_on_max)                                \
  [[maybe_unused]] constexpr int lowp_request_##name[] = {sub_group, registers, only_on_max};      \
  LOWP_KERNEL(name)

/// Declares `name`_gpu, for a kernel that would spill on Max, whose compiler otherwise puts 32
/// items in a thread.
#define LOWP_KERNEL_large_gpu(name) LOWP_KERNEL_ASKING(name##_gpu, 16, 256, 1)
#define LOWP_KERNEL_large_cpu(name) LOWP_KERNEL_cpu(name)

/// Declares `name`_xmx8_gpu or `name`_xmx16_gpu, for matrix units of that width.
#define LOWP_KERNEL_xmx(name, width, registers)                                                    \
  LOWP_KERNEL_ASKING(name##_xmx##width##_gpu, width, registers, 0)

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

/// The elements that an item takes at once.
template <class Shape> inline constexpr int kLanes = is_cpu<Shape> ? kCpuLanes : kGpuLanes;
static_assert(kCpuLanes == 16 && kGpuLanes == 8, "shuffles and packed codes assume these widths");

LOWP_INLINE sycl::nd_item<1> this_item() {
  return sycl::ext::oneapi::this_work_item::get_nd_item<1>();
}

LOWP_INLINE u32 item_id() { return static_cast<u32>(this_item().get_global_id(0)); }

LOWP_INLINE u32 ceil_div(u32 a, u32 b) { return (a + b - 1) / b; }

/// The indices from `first` up to `end`. There are none if `first` is not below `end`.
struct Share {
  u32 first;
  u32 end;
};

/// CPU: this item's part, when the items divide `total` things equally. Each part starts at a
/// multiple of `unit`, a power of two.
LOWP_INLINE Share item_share(u32 total, u32 unit) {
  const auto items = static_cast<u32>(this_item().get_global_range(0));
  const u32 size = (ceil_div(total, items) + unit - 1) & -unit;
  const u32 first = item_id() * size;
  return {first, lowp::min(first + size, total)};
}

/// Calls f(k) for this item's share of `count` things, which on a GPU is one at most.
template <class Shape, class F> LOWP_INLINE void for_each_own(u32 count, F f) {
  const Share share = is_cpu<Shape> ? item_share(count, 1) : Share{item_id(), item_id() + 1};
#pragma nounroll
  for (u32 k = share.first; k < lowp::min(share.end, count); ++k) {
    f(k);
  }
}

} // namespace lowp
