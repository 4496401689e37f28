// Intel's matrix units (XMX), reached through the OpenCL built-ins that every driver since 2022
// has.
//
// One instruction (DPAS) adds A times B to an 8 by Width matrix of float32 sums. A is 8 by 16 and B
// is 16 by Width, both of float16 or both of bfloat16. Width is the kernel's sub-group size: 8 on
// Arc A, and 16 on Max and from Battlemage on. Every lane of a sub-group must make each call.
//
// The specification does not say how the sums are rounded, so kernels allow for truncation. Some
// devices flush the subnormals of bfloat16.
#pragma once

#include <lowp/element.hpp>
#include <lowp/team.hpp>

#include <bit>

namespace lowp::xmx {

/// The rows of A, and the terms of each sum.
inline constexpr u32 kRows = 8, kDepth = 16;
/// Those that hold a row of A, or a column of B.
inline constexpr u32 kWords = kDepth / 2;

/// A lane's column of the sums.
using Sums = Lanes<float, kRows>;
/// A lane's column of B, with the earlier element of each word in its low half.
using Column = Lanes<i32, kWords>;
/// A lane's part of A.
template <u32 Width> using Matrix = Lanes<std::conditional_t<Width == 8, i32, i16>, kRows>;

} // namespace lowp::xmx

#define LOWP_FOR_WIDTHS(M, ...) M(__VA_ARGS__, 8) M(__VA_ARGS__, 16)

#define LOWP_DECLARE_DPAS(name, width)                                                             \
  extern SYCL_EXTERNAL lowp::xmx::Sums intel_sub_group_##name##_matrix_mad_k16(                    \
      lowp::xmx::Matrix<width>, lowp::xmx::Column, lowp::xmx::Sums);
LOWP_FOR_WIDTHS(LOWP_DECLARE_DPAS, f16_f16)
LOWP_FOR_WIDTHS(LOWP_DECLARE_DPAS, bf16_bf16)
#undef LOWP_DECLARE_DPAS

namespace lowp::xmx {

/// The first lane's `value`. Where all lanes have the same, this tells the compiler so, which then
/// keeps it, and all that follows from it, in one word in place of a whole register.
LOWP_INLINE u32 uniform(u32 value) { return __spirv_SubgroupShuffleINTEL(value, 0U); }

/// The sub-group's number in its work-group, and the item's in its sub-group.
LOWP_INLINE u32 sub_group_id() {
  return uniform(this_item().get_sub_group().get_group_linear_id());
}
LOWP_INLINE u32 lane_id() { return this_item().get_sub_group().get_local_linear_id(); }

/// Whether `holds` is true in any lane.
template <u32 Width> LOWP_INLINE bool in_any_lane(bool holds) {
  u32 found = holds ? 1 : 0;
  unrolled<std::countr_zero(Width)>([&](u32 k) LOWP_LAMBDA {
    found |= __spirv_SubgroupShuffleINTEL(found, lane_id() ^ 1U << k);
  });
  return uniform(found) != 0;
}

/// The k-th A of some that lie one after another in global memory, row by row. All lanes pass the
/// same address.
template <u32 Width> LOWP_INLINE Matrix<Width> load_matrix(const u32* first, u32 k) {
  using Unsigned = std::make_unsigned_t<Lane<Matrix<Width>>>;
  // Only a C-style cast changes an address space.
  const auto* const rows =
      (const __attribute__((opencl_global)) Unsigned*)(first + k * kRows * kWords);
  return as<Lane<Matrix<Width>>>(__spirv_SubgroupBlockReadINTEL<Lanes<Unsigned, kRows>>(rows));
}

/// `sums` plus a times b, whose elements are of the type Element: Half or BFloat16.
template <class Element, class A> LOWP_INLINE Sums multiply_add(A a, Column b, Sums sums) {
  if constexpr (std::is_same_v<Element, BFloat16>) {
    return intel_sub_group_bf16_bf16_matrix_mad_k16(a, b, sums);
  } else {
    return intel_sub_group_f16_f16_matrix_mad_k16(a, b, sums);
  }
}

} // namespace lowp::xmx
