// A minimal OpenCL driver: one GPU, unified shared memory, and just the calls that dpctl makes.
// This header has its objects, and what its files share.
#pragma once

#define CL_TARGET_OPENCL_VERSION 300
#include <CL/cl_ext.h>
#include <CL/cl_icd.h>

#include <atomic>
#include <cstring>
#include <map>
#include <string>

#include "../backend.hpp"

namespace rig {

/// The loader finds this table through the first word of any object.
extern cl_icd_dispatch dispatch;

/// Contexts, queues, programs and kernels are few, and live as long as the process.
struct Object {
  cl_icd_dispatch* table = &dispatch;
};

} // namespace rig

struct _cl_platform_id : rig::Object {};
struct _cl_device_id : rig::Object {
  rig::backend::Device facts;
};
struct _cl_context : rig::Object {};
struct _cl_command_queue : rig::Object {
  cl_context context;
  cl_command_queue_properties properties;
};
/// A module has one kernel.
struct _cl_program : rig::Object {
  cl_context context;
  std::string spirv;
  std::string entry;
  std::size_t argument_count;
  /// The size that it requires, or 0.
  std::size_t sub_group_size;
  rig::backend::Kernel* built;
};
struct _cl_kernel : rig::Object {
  cl_program program;
  std::vector<std::uint64_t> arguments;
};
struct _cl_event : rig::Object {
  cl_command_queue queue;
  rig::backend::Event* end;
  std::atomic<int> references{1};
};

namespace rig {

extern const cl_platform_id platform;
extern const cl_device_id device;

/// The device's, from the smallest up.
std::vector<std::size_t> sub_group_sizes();

/// The functions that are looked up by name.
using Extensions = std::map<std::string, void*>;

// Each puts the functions of one file into `dispatch` and among the extensions.
void add_device_calls();
void add_program_calls(Extensions& extensions);
void add_command_calls(Extensions& extensions);
void add_memory_calls(Extensions& extensions);

template <class Function> void* untyped(Function* function) {
  return reinterpret_cast<void*>(function);
}

/// For a call that has nothing to do.
template <class... Arguments> cl_int succeed(Arguments...) { return CL_SUCCESS; }

inline cl_int status(bool has_worked) { return has_worked ? CL_SUCCESS : CL_OUT_OF_RESOURCES; }

/// What a clCreate function returns: `object`, with `failure` as the error if that is null.
template <class T> T* created(T* object, cl_int* error, cl_int failure = CL_OUT_OF_RESOURCES) {
  if (error) {
    *error = object ? CL_SUCCESS : failure;
  }
  return object;
}

/// The last three arguments of every clGet...Info. Call it with the value.
struct Answer {
  std::size_t room;
  void* to;
  std::size_t* size;

  template <class T> cl_int operator()(T value) const { return write(&value, sizeof value); }
  cl_int operator()(const char* text) const { return write(text, std::strlen(text) + 1); }

  cl_int write(const void* from, std::size_t bytes) const {
    if (to && room < bytes) {
      return CL_INVALID_VALUE;
    }
    if (to) {
      std::memcpy(to, from, bytes);
    }
    if (size) {
      *size = bytes;
    }
    return CL_SUCCESS;
  }
};

} // namespace rig
