// Programs, made from SPIR-V, and their kernels.
#include <algorithm>
#include <array>
#include <cstdio>

#include "driver.hpp"

namespace rig {
namespace {

using std::size_t;

/// Reads the entry point's name, its number of arguments and its sub-group size from the SPIR-V.
cl_program create_program(cl_context context, const void* spirv, size_t bytes, cl_int* error) {
  enum { kHeaderWords = 5, kOpEntryPoint = 15, kOpFunction = 54, kOpFunctionParameter = 55 };
  enum { kOpExecutionMode = 16, kModeSubgroupSize = 35 };
  auto* program =
      new _cl_program{{}, context, {static_cast<const char*>(spirv), bytes}, "", 0, 0, {}};
  const auto* words = static_cast<const std::uint32_t*>(spirv);
  std::uint32_t entry = 0;
  std::uint32_t function = 0;
  for (size_t k = kHeaderWords; k < bytes / 4; k += words[k] >> 16) {
    const std::uint32_t opcode = words[k] & 0xffff;
    if (opcode == kOpEntryPoint) {
      entry = words[k + 2];
      program->entry = reinterpret_cast<const char*>(words + k + 3);
    } else if (opcode == kOpExecutionMode && words[k + 2] == kModeSubgroupSize) {
      program->sub_group_size = words[k + 3];
    } else if (opcode == kOpFunction) {
      function = words[k + 2];
    } else if (opcode == kOpFunctionParameter && function == entry) {
      ++program->argument_count;
    }
  }
  return created(program, error);
}

cl_int build_program(cl_program program, cl_uint, const cl_device_id*, const char*,
                     void (*)(cl_program, void*), void*) {
  const std::vector<size_t> sizes = sub_group_sizes();
  const size_t size = program->sub_group_size;
  if (size != 0 && std::find(sizes.begin(), sizes.end(), size) == sizes.end()) {
    std::fprintf(stderr, "rig: %s: the device has no sub-groups of %zu\n", program->entry.c_str(),
                 size);
    return CL_BUILD_PROGRAM_FAILURE;
  }
  if (!program->built) {
    program->built = backend::load(program->entry, program->spirv);
  }
  return program->built ? CL_SUCCESS : CL_BUILD_PROGRAM_FAILURE;
}

cl_int program_info(cl_program program, cl_uint name, size_t room, void* to, size_t* size) {
  const Answer is{room, to, size};
  switch (name) {
  case CL_PROGRAM_CONTEXT: return is(program->context);
  case CL_PROGRAM_NUM_DEVICES: return is(cl_uint{1});
  case CL_PROGRAM_DEVICES: return is(device);
  case CL_PROGRAM_NUM_KERNELS: return is(size_t{1});
  case CL_PROGRAM_KERNEL_NAMES: return is(program->entry.c_str());
  default: return CL_INVALID_VALUE;
  }
}

cl_int build_info(cl_program, cl_device_id, cl_uint name, size_t room, void* to, size_t* size) {
  const Answer is{room, to, size};
  switch (name) {
  case CL_PROGRAM_BINARY_TYPE: return is(cl_uint{CL_PROGRAM_BINARY_TYPE_EXECUTABLE});
  case CL_PROGRAM_BUILD_STATUS: return is(cl_int{CL_BUILD_SUCCESS});
  case CL_PROGRAM_BUILD_OPTIONS:
  case CL_PROGRAM_BUILD_LOG: return is("");
  default: return CL_INVALID_VALUE;
  }
}

cl_kernel create_kernel(cl_program program, const char* entry, cl_int* error) {
  cl_kernel kernel = nullptr;
  if (program->built && program->entry == entry) {
    kernel = new _cl_kernel{{}, program, std::vector<std::uint64_t>(program->argument_count)};
  }
  return created(kernel, error, CL_INVALID_KERNEL_NAME);
}

cl_int kernel_info(cl_kernel kernel, cl_uint name, size_t room, void* to, size_t* size) {
  const Answer is{room, to, size};
  switch (name) {
  case CL_KERNEL_FUNCTION_NAME: return is(kernel->program->entry.c_str());
  case CL_KERNEL_NUM_ARGS: return is(static_cast<cl_uint>(kernel->arguments.size()));
  case CL_KERNEL_CONTEXT: return is(kernel->program->context);
  case CL_KERNEL_PROGRAM: return is(kernel->program);
  default: return CL_INVALID_VALUE;
  }
}

cl_int group_info(cl_kernel kernel, cl_device_id, cl_uint name, size_t room, void* to,
                  size_t* size) {
  const Answer is{room, to, size};
  switch (name) {
  case CL_KERNEL_COMPILE_WORK_GROUP_SIZE: return is(std::array<size_t, 3>{});
  case CL_KERNEL_PREFERRED_WORK_GROUP_SIZE_MULTIPLE: return is(size_t{32});
  case CL_KERNEL_WORK_GROUP_SIZE: return is(backend::max_group_size(kernel->program->built));
  default: return CL_INVALID_VALUE;
  }
}

cl_int set_argument(cl_kernel kernel, cl_uint index, size_t bytes, const void* value) {
  if (index >= kernel->arguments.size() || bytes > sizeof(std::uint64_t) || !value) {
    return CL_INVALID_ARG_VALUE;
  }
  std::memcpy(&kernel->arguments[index], value, bytes);
  return CL_SUCCESS;
}

cl_int set_pointer(cl_kernel kernel, cl_uint index, const void* pointer) {
  return set_argument(kernel, index, sizeof pointer, &pointer);
}

} // namespace

void add_program_calls(Extensions& extensions) {
  dispatch.clCreateProgramWithIL = create_program;
  dispatch.clBuildProgram = build_program;
  dispatch.clGetProgramInfo = program_info;
  dispatch.clGetProgramBuildInfo = build_info;
  dispatch.clRetainProgram = dispatch.clReleaseProgram = succeed;
  dispatch.clCreateKernel = create_kernel;
  dispatch.clGetKernelInfo = kernel_info;
  dispatch.clGetKernelWorkGroupInfo = group_info;
  dispatch.clSetKernelArg = set_argument;
  dispatch.clSetKernelExecInfo = succeed;
  dispatch.clRetainKernel = dispatch.clReleaseKernel = succeed;
  extensions["clCreateProgramWithILKHR"] = untyped(create_program);
  extensions["clSetKernelArgMemPointerINTEL"] = untyped(set_pointer);
}

} // namespace rig
