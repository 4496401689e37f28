// The known-answer kernels of lowp_sycl/runtime/self_check.py, which holds their inputs and
// answers. Each item reads one column of a table, whose rows are as long as the launch, and fills
// in the rows below. They are built on every device's first use, so they must stay tiny.
#include <lowp/linear/packed.hpp>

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

// The first 8 rows hold each item's words of weights side by side, and the next 24 its digits. A
// compiler has been seen to pair the wrong bytes where only one side came from a wide load.
LOWP_KERNEL_large_gpu(self_check_packed)(LOWP_OUT(words)) {
  u32* table = LOWP_AT(u32, words);
  const u32* const weights = table + 8 * item_id();
  const u32* const x = table + 8 * this_item().get_global_range(0) + 24 * item_id();
  const auto wide = [](const u32* p)
                        LOWP_LAMBDA { return concatenate(load<4>(p), load<4>(p + 4)); };
  const PieceWords digits[] = {wide(x), wide(x + 8), wide(x + 16)};
  const auto times_x = [&]<class Integer>(Integer, PieceWords integers) LOWP_LAMBDA {
    u32 sum = 0;
    unrolled<3>([&](int d) LOWP_LAMBDA {
      sum = (sum << 8) + as<u32>(linear::packed_products<Integer, 8>(integers, digits[d], 0, 0));
    });
    return sum;
  };
  const volatile u32* const one_by_one = weights;
  cell(table, 32) = times_x(i8{}, wide(weights));
  cell(table, 33) = times_x(u8{}, wide(weights) >> 4 & 15 * kEachByte);
  cell(table, 34) =
      times_x(i8{}, generate<PieceWords>([&](int k) LOWP_LAMBDA { return one_by_one[7 - k]; }));
}
