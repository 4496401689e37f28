// Kernels as a user would write them, on the public types.
#include "type_rules.hpp"

#include <sycl/sycl.hpp>

namespace {

/// Eight results for each pair of inputs.
template <class T> void compute(const T* a, const T* b, float* out) {
  const auto k = sycl::ext::oneapi::this_work_item::get_nd_item<1>().get_global_id(0);
  T chain = a[k];
  chain *= 2;
  chain -= b[k];
  float* row = out + 8 * k;
  row[0] = a[k] + b[k];
  row[1] = -a[k] * b[k];
  row[2] = a[k] / b[k];
  row[3] = a[k] * 0.1F;
  row[4] = chain;
  row[5] = static_cast<std::int8_t>(a[k]);
  row[6] = (a[k] < b[k] ? 1 : 0) + (isnan(a[k]) ? 2 : 0) + (isinf(a[k]) ? 4 : 0);
  row[7] = std::numeric_limits<T>::max();
}

} // namespace

#define KERNEL(name)                                                                               \
  extern "C" SYCL_EXT_ONEAPI_FUNCTION_PROPERTY(                                                    \
      (sycl::ext::oneapi::experimental::nd_range_kernel<1>)) void                                  \
  user_##name(const char* a, long a_offset, const char* b, long b_offset, char* out,               \
              long out_offset) {                                                                   \
    compute(reinterpret_cast<const lowp::name*>(a + a_offset),                                     \
            reinterpret_cast<const lowp::name*>(b + b_offset),                                     \
            reinterpret_cast<float*>(out + out_offset));                                           \
  }

KERNEL(float16)
KERNEL(bfloat16)
KERNEL(float8_e5m2)
KERNEL(float8_e4m3fn)
KERNEL(float8_e4m3fnuz)
