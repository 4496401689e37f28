// The platform, its device, and contexts and queues on it.
#include <array>
#include <cstdlib>

#include "driver.hpp"

namespace rig {

const cl_platform_id platform = new _cl_platform_id;
const cl_device_id device = new _cl_device_id;

namespace {

using std::size_t;

constexpr const char* kVersion = "OpenCL 3.0 test rig";

cl_int platform_info(cl_platform_id, cl_uint name, size_t room, void* to, size_t* size) {
  const Answer is{room, to, size};
  switch (name) {
  case CL_PLATFORM_PROFILE: return is("FULL_PROFILE");
  case CL_PLATFORM_VERSION: return is(kVersion);
  // The product calls oneMKL only where this starts with "Intel".
  case CL_PLATFORM_NAME: return is("lowp_sycl rig");
  case CL_PLATFORM_VENDOR: return is("lowp_sycl");
  case CL_PLATFORM_EXTENSIONS: return is("cl_khr_icd cl_khr_il_program");
  case CL_PLATFORM_ICD_SUFFIX_KHR: return is("RIG");
  default: return CL_INVALID_VALUE;
  }
}

std::string device_extensions() {
  std::string names = "cl_khr_il_program cl_intel_unified_shared_memory";
  if (device->facts.matrix_width) {
    names += " cl_intel_subgroups cl_intel_subgroups_short cl_intel_required_subgroup_size"
             " cl_intel_subgroup_matrix_multiply_accumulate";
  }
  return std::getenv("LOWP_RIG_NO_FP16") ? names : names + " cl_khr_fp16";
}

cl_int device_info(cl_device_id, cl_uint name, size_t room, void* to, size_t* size) {
  const Answer is{room, to, size};
  const backend::Device& facts = device->facts;
  switch (name) {
  case CL_DEVICE_TYPE: return is(cl_device_type{CL_DEVICE_TYPE_GPU});
  case CL_DEVICE_PLATFORM: return is(platform);
  case CL_DEVICE_PARENT_DEVICE: return is(cl_device_id{});
  case CL_DEVICE_NAME: return is(facts.name.c_str());
  case CL_DEVICE_VENDOR: return is(facts.vendor.c_str());
  case CL_DRIVER_VERSION: return is("1.0");
  case CL_DEVICE_VERSION: return is(kVersion);
  case CL_DEVICE_PROFILE: return is("FULL_PROFILE");
  case CL_DEVICE_IL_VERSION: return is("SPIR-V_1.2");
  case CL_DEVICE_EXTENSIONS: return is(device_extensions().c_str());
  case CL_DEVICE_BUILT_IN_KERNELS: return is("");
  case CL_DEVICE_AVAILABLE:
  case CL_DEVICE_COMPILER_AVAILABLE:
  case CL_DEVICE_LINKER_AVAILABLE:
  case CL_DEVICE_ENDIAN_LITTLE: return is(cl_bool{CL_TRUE});
  case CL_DEVICE_VENDOR_ID:
  case CL_DEVICE_IMAGE_SUPPORT:
  case CL_DEVICE_HOST_UNIFIED_MEMORY:
  case CL_DEVICE_PARTITION_MAX_SUB_DEVICES: return is(cl_uint{0});
  case CL_DEVICE_PARTITION_PROPERTIES:
  case CL_DEVICE_PARTITION_TYPE: return is(cl_device_partition_property{0});
  case CL_DEVICE_MAX_COMPUTE_UNITS: return is(facts.compute_units);
  case CL_DEVICE_MAX_WORK_ITEM_DIMENSIONS: return is(cl_uint{3});
  case CL_DEVICE_MAX_WORK_GROUP_SIZE: return is(backend::kMaxGroupSize);
  case CL_DEVICE_MAX_WORK_ITEM_SIZES:
    return is(std::array<size_t, 3>{backend::kMaxGroupSize, 1, 1});
  case CL_DEVICE_SUB_GROUP_SIZES_INTEL: {
    const std::vector<size_t> sizes = sub_group_sizes();
    return is.write(sizes.data(), sizes.size() * sizeof(size_t));
  }
  case CL_DEVICE_MAX_NUM_SUB_GROUPS:
    return is(static_cast<cl_uint>(backend::kMaxGroupSize / sub_group_sizes().front()));
  case CL_DEVICE_ADDRESS_BITS: return is(cl_uint{64});
  case CL_DEVICE_MEM_BASE_ADDR_ALIGN: return is(cl_uint{256 * 8});
  case CL_DEVICE_LOCAL_MEM_TYPE: return is(cl_uint{CL_LOCAL});
  case CL_DEVICE_LOCAL_MEM_SIZE: return is(cl_ulong{facts.matrix_width ? 64U : 48U} << 10);
  case CL_DEVICE_GLOBAL_MEM_CACHE_SIZE: return is(facts.cache_bytes);
  case CL_DEVICE_GLOBAL_MEM_SIZE:
  case CL_DEVICE_MAX_MEM_ALLOC_SIZE: return is(facts.memory_bytes);
  case CL_DEVICE_QUEUE_PROPERTIES: return is(cl_bitfield{CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE});
  case CL_DEVICE_HALF_FP_CONFIG:
  case CL_DEVICE_SINGLE_FP_CONFIG:
    return is(cl_bitfield{CL_FP_DENORM | CL_FP_INF_NAN | CL_FP_ROUND_TO_NEAREST | CL_FP_FMA |
                          CL_FP_CORRECTLY_ROUNDED_DIVIDE_SQRT});
  case CL_DEVICE_DOUBLE_FP_CONFIG:
  case CL_DEVICE_SVM_CAPABILITIES:
  case CL_DEVICE_CROSS_DEVICE_SHARED_MEM_CAPABILITIES_INTEL:
  case CL_DEVICE_SHARED_SYSTEM_MEM_CAPABILITIES_INTEL: return is(cl_bitfield{0});
  case CL_DEVICE_HOST_MEM_CAPABILITIES_INTEL:
  case CL_DEVICE_DEVICE_MEM_CAPABILITIES_INTEL:
  case CL_DEVICE_SINGLE_DEVICE_SHARED_MEM_CAPABILITIES_INTEL:
    return is(cl_bitfield{CL_UNIFIED_SHARED_MEMORY_ACCESS_INTEL});
  default: return CL_INVALID_VALUE;
  }
}

cl_int list_devices(cl_platform_id, cl_device_type type, cl_uint, cl_device_id* list,
                    cl_uint* count) {
  const bool is_wanted = type & (CL_DEVICE_TYPE_GPU | CL_DEVICE_TYPE_DEFAULT);
  if (count) {
    *count = is_wanted;
  }
  if (list && is_wanted) {
    *list = device;
  }
  return is_wanted ? CL_SUCCESS : CL_DEVICE_NOT_FOUND;
}

cl_context create_context(const cl_context_properties*, cl_uint, const cl_device_id*,
                          void (*)(const char*, const void*, size_t, void*), void*, cl_int* error) {
  return created(new _cl_context, error);
}

cl_int context_info(cl_context, cl_uint name, size_t room, void* to, size_t* size) {
  const Answer is{room, to, size};
  switch (name) {
  case CL_CONTEXT_NUM_DEVICES:
  case CL_CONTEXT_REFERENCE_COUNT: return is(cl_uint{1});
  case CL_CONTEXT_DEVICES: return is(device);
  default: return CL_INVALID_VALUE;
  }
}

cl_command_queue create_queue(cl_context context, cl_device_id, const cl_queue_properties* pairs,
                              cl_int* error) {
  auto* queue = new _cl_command_queue{{}, context, 0};
  for (; pairs && *pairs; pairs += 2) {
    if (pairs[0] == CL_QUEUE_PROPERTIES) {
      queue->properties = pairs[1];
    }
  }
  return created(queue, error);
}

cl_int queue_info(cl_command_queue queue, cl_uint name, size_t room, void* to, size_t* size) {
  const Answer is{room, to, size};
  switch (name) {
  case CL_QUEUE_CONTEXT: return is(queue->context);
  case CL_QUEUE_DEVICE: return is(device);
  case CL_QUEUE_PROPERTIES: return is(queue->properties);
  default: return CL_INVALID_VALUE;
  }
}

} // namespace

std::vector<size_t> sub_group_sizes() {
  switch (device->facts.matrix_width) {
  case 8: return {8, 16, 32};
  case 16: return {16, 32};
  default: return {32};
  }
}

void add_device_calls() {
  dispatch.clGetPlatformInfo = platform_info;
  dispatch.clGetDeviceIDs = list_devices;
  dispatch.clGetDeviceInfo = device_info;
  dispatch.clRetainDevice = dispatch.clReleaseDevice = succeed;
  dispatch.clCreateContext = create_context;
  dispatch.clGetContextInfo = context_info;
  dispatch.clRetainContext = dispatch.clReleaseContext = succeed;
  dispatch.clCreateCommandQueueWithProperties = create_queue;
  dispatch.clGetCommandQueueInfo = queue_info;
  dispatch.clRetainCommandQueue = dispatch.clReleaseCommandQueue = succeed;
}

} // namespace rig
