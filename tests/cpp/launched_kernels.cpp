// Kernels as a user would write them, for lp.Kernel.
#include <lowp/types.hpp>
#include <sycl/sycl.hpp>

namespace oneapi = sycl::ext::oneapi;

#define KERNEL                                                                                     \
  extern "C" SYCL_EXT_ONEAPI_FUNCTION_PROPERTY((oneapi::experimental::nd_range_kernel<1>)) void

static size_t item() { return oneapi::this_work_item::get_nd_item<1>().get_global_id(0); }

KERNEL axpy(float* y, const float* x, float a, unsigned size) {
  if (item() < size) {
    y[item()] += a * x[item()];
  }
}

KERNEL widen(float* y, const lowp::bfloat16* x) { y[item()] = x[item()]; }

KERNEL gather(float* y, const lowp::float8_e4m3fn* x, const long* index) {
  y[item()] = x[index[item()]];
}

KERNEL scalars(float* y, bool flag, signed char byte, short small, long large, lowp::bfloat16 b) {
  y[0] = flag;
  y[1] = byte;
  y[2] = small;
  y[3] = large;
  y[4] = b;
}

struct Pair {
  int first;
  int second;
};

KERNEL takes_struct(int* y, Pair pair) { y[0] = pair.first + pair.second; }
