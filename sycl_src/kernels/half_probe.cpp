// Plain sycl::half, one element an item, for the runner to see what the hardware makes of it.
#include <lowp/kernel.hpp>

using namespace lowp;

namespace {

enum class Probe : u8 { from_float, to_float, add, sub, mul, div };

LOWP_INLINE sycl::half arithmetic(Probe probe, sycl::half a, sycl::half b) {
  switch (probe) {
  case Probe::add:
    return a + b;
  case Probe::sub:
    return a - b;
  case Probe::mul:
    return a * b;
  default:
    return a / b;
  }
}

} // namespace

LOWP_KERNEL_gpu(half_probe)(LOWP_OUT(out), LOWP_IN(a), LOWP_IN(b), u64 count, u32 which) {
  const u64 k = this_item().get_global_id(0);
  if (k >= count) {
    return;
  }
  const auto probe = static_cast<Probe>(which);
  if (probe == Probe::from_float) {
    LOWP_AT(sycl::half, out)[k] = sycl::half(LOWP_AT(float, a)[k]);
  } else if (probe == Probe::to_float) {
    LOWP_AT(float, out)[k] = LOWP_AT(sycl::half, a)[k];
  } else {
    const auto result = arithmetic(probe, LOWP_AT(sycl::half, a)[k], LOWP_AT(sycl::half, b)[k]);
    LOWP_AT(sycl::half, out)[k] = result;
  }
}
