// Plain sycl::half, one element for each item, for the runner to see what the hardware makes of it.
#include <lowp/kernel.hpp>

using namespace lowp;

namespace {

LOWP_INLINE sycl::half arithmetic(HalfProbe probe, sycl::half a, sycl::half b) {
  switch (probe) {
  case HalfProbe::add:
    return a + b;
  case HalfProbe::sub:
    return a - b;
  case HalfProbe::mul:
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
  const auto probe = static_cast<HalfProbe>(which);
  if (probe == HalfProbe::from_float) {
    LOWP_AT(sycl::half, out)[k] = sycl::half(LOWP_AT(float, a)[k]);
  } else if (probe == HalfProbe::to_float) {
    LOWP_AT(float, out)[k] = LOWP_AT(sycl::half, a)[k];
  } else {
    const auto result = arithmetic(probe, LOWP_AT(sycl::half, a)[k], LOWP_AT(sycl::half, b)[k]);
    LOWP_AT(sycl::half, out)[k] = result;
  }
}
