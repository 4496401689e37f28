// An NVIDIA GPU, through CUDA's driver API. It loads the PTX of to_ptx.py, and uses one stream.
#include <cuda.h>

#include "../backend.hpp"
#include "translation.hpp"

namespace rig::backend {
namespace {

/// CUDA's primary context, so that PyTorch's profiler and tensors can be used beside the rig.
CUcontext context;
CUstream stream;

bool succeeded(CUresult result, const char* call) {
  // While the process exits, CUDA may shut down before the last arrays are freed.
  if (result == CUDA_SUCCESS || result == CUDA_ERROR_DEINITIALIZED) {
    return true;
  }
  const char* name = "an unknown error";
  cuGetErrorName(result, &name);
  std::fprintf(stderr, "cuda: %s: %s\n", call, name);
  return false;
}

/// Any thread may call the driver, and each has its own current context.
#define CUDA(call) (cuCtxSetCurrent(context), succeeded(call, #call))

CUdeviceptr address_of(const void* pointer) { return reinterpret_cast<CUdeviceptr>(pointer); }
CUfunction function_of(Kernel* kernel) { return reinterpret_cast<CUfunction>(kernel); }
CUevent event_of(Event* event) { return reinterpret_cast<CUevent>(event); }

} // namespace

std::optional<Device> start() {
  CUdevice gpu = 0;
  char name[256];
  int processors = 0;
  int cache_bytes = 0;
  std::size_t memory_bytes = 0;
  const bool has_started =
      succeeded(cuInit(0), "cuInit") && CUDA(cuDeviceGet(&gpu, 0)) &&
      CUDA(cuDevicePrimaryCtxRetain(&context, gpu)) &&
      CUDA(cuStreamCreate(&stream, CU_STREAM_DEFAULT)) &&
      CUDA(cuDeviceGetName(name, sizeof name, gpu)) && CUDA(cuDeviceTotalMem(&memory_bytes, gpu)) &&
      CUDA(cuDeviceGetAttribute(&processors, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, gpu)) &&
      CUDA(cuDeviceGetAttribute(&cache_bytes, CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE, gpu));
  if (!has_started) {
    return std::nullopt;
  }
  return Device{name, "NVIDIA Corporation", static_cast<std::uint32_t>(processors), memory_bytes,
                static_cast<std::uint64_t>(cache_bytes)};
}

Kernel* load(const std::string& entry, const std::string& spirv) {
  const std::string path = translation_of(entry, spirv);
  CUmodule module = nullptr;
  CUfunction function = nullptr;
  if (!CUDA(cuModuleLoad(&module, path.c_str())) ||
      !CUDA(cuModuleGetFunction(&function, module, entry.c_str()))) {
    std::fprintf(stderr, "cuda: %s was not loaded\n", path.c_str());
  }
  return reinterpret_cast<Kernel*>(function);
}

std::size_t max_group_size(Kernel* kernel) {
  int items = 0;
  CUDA(cuFuncGetAttribute(&items, CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK, function_of(kernel)));
  return items;
}

bool launch(Kernel* kernel, std::uint32_t groups, std::uint32_t group_size,
            std::vector<std::uint64_t>& arguments) {
  std::vector<void*> pointers;
  for (std::uint64_t& argument : arguments) {
    pointers.push_back(&argument);
  }
  return CUDA(cuLaunchKernel(function_of(kernel), groups, 1, 1, group_size, 1, 1, 0, stream,
                             pointers.data(), nullptr));
}

/// Each ends with the word of its last byte, which kernels may load, so that compute-sanitizer sees
/// any other overrun.
void* allocate(std::size_t bytes, bool is_for_host) {
  bytes = (bytes + 3) / 4 * 4;
  if (is_for_host) {
    void* start = nullptr;
    return CUDA(cuMemHostAlloc(&start, bytes, 0)) ? start : nullptr;
  }
  CUdeviceptr address = 0;
  return CUDA(cuMemAlloc(&address, bytes)) ? reinterpret_cast<void*>(address) : nullptr;
}

bool release(const Allocation& allocation) {
  return allocation.is_for_host ? CUDA(cuMemFreeHost(allocation.start))
                                : CUDA(cuMemFree(address_of(allocation.start)));
}

bool copy(void* to, const void* from, std::size_t bytes) {
  return CUDA(cuMemcpyAsync(address_of(to), address_of(from), bytes, stream));
}

bool fill(void* to, const void* pattern, std::size_t pattern_bytes, std::size_t bytes) {
  const auto* const values = static_cast<const unsigned char*>(pattern);
  if (pattern_bytes == 1) {
    return CUDA(cuMemsetD8Async(address_of(to), values[0], bytes, stream));
  }
  // Each byte of the pattern is a column of a matrix, with a row for each repetition.
  const std::size_t rows = bytes / pattern_bytes;
  for (std::size_t k = 0; k < pattern_bytes; ++k) {
    if (!CUDA(cuMemsetD2D8Async(address_of(to) + k, pattern_bytes, values[k], 1, rows, stream))) {
      return false;
    }
  }
  return true;
}

bool record(Event** event) {
  CUevent made = nullptr;
  const bool is_made = CUDA(cuEventCreate(&made, CU_EVENT_DISABLE_TIMING));
  *event = reinterpret_cast<Event*>(made);
  return is_made && CUDA(cuEventRecord(made, stream));
}

Progress progress(Event* event) {
  cuCtxSetCurrent(context);
  const CUresult result = cuEventQuery(event_of(event));
  if (result == CUDA_ERROR_NOT_READY) {
    return Progress::running;
  }
  return succeeded(result, "cuEventQuery") ? Progress::complete : Progress::failed;
}

bool wait(Event* event) { return CUDA(cuEventSynchronize(event_of(event))); }
void forget(Event* event) { CUDA(cuEventDestroy(event_of(event))); }
bool wait_for_all() { return CUDA(cuStreamSynchronize(stream)); }

} // namespace rig::backend
