// The known-answer kernels of lowp_sycl/runtime/self_check.py, which holds their inputs and
// answers. Each item reads one column of a table, whose rows are as long as the launch, and fills
// in the rows below. They are built on every device's first use, so they must stay tiny.
#include <lowp/kernel.hpp>

using namespace lowp;

namespace {

LOWP_INLINE u32& cell(u32* table, u32 row) {
  return table[row * this_item().get_global_range(0) + item_id()];
}

} // namespace

LOWP_KERNEL_gpu(self_check)(LOWP_OUT(words)) {
  u32* table = LOWP_AT(u32, words);
  const u32 i = cell(table, 0);
  const u32 j = cell(table, 1);
  const float a = as<float>(i);
  const float b = as<float>(j);
  const float tiny = as<float>(cell(table, 2));
  cell(table, 3) = (i * j + (i >> (j & 31))) ^ static_cast<u32>(u64{i} * j >> 32);
  cell(table, 4) = as<u32>(a * b + a);
  cell(table, 5) = as<u32>(a / b);
  cell(table, 6) = as<u32>(sycl::sqrt(a));
  cell(table, 7) = as<u32>(tiny * b + tiny);
}

LOWP_KERNEL_gpu(self_check_half)(LOWP_OUT(words)) {
  u32* table = LOWP_AT(u32, words);
  const auto half = [&](u32 row) { return as<_Float16>(static_cast<u16>(cell(table, row))); };
  cell(table, 4) = as<u16>(static_cast<_Float16>(as<float>(cell(table, 0))));
  cell(table, 5) = as<u32>(static_cast<float>(half(1)));
  cell(table, 6) = as<u16>(static_cast<_Float16>(half(2) * half(3)));
}
