// What the OpenCL loader sees: one exported function, from which it finds all others.
#include <cstdio>
#include <cstdlib>
#include <utility>

#include "driver.hpp"

namespace rig {

cl_icd_dispatch dispatch;

namespace {

template <std::size_t Index> void missing() {
  std::fprintf(stderr, "rig: entry %zu of cl_icd_dispatch is not implemented\n", Index);
  std::abort();
}

template <std::size_t... Index> void mark_all_missing(std::index_sequence<Index...>) {
  void* const entries[] = {untyped(missing<Index>)...};
  std::memcpy(&dispatch, entries, sizeof dispatch);
}

cl_int list_platforms(cl_uint, cl_platform_id* list, cl_uint* count) {
  static const bool has_started = [] {
    const auto facts = backend::start();
    device->facts = facts.value_or(backend::Device{});
    return facts.has_value();
  }();
  if (count) {
    *count = has_started;
  }
  if (list && has_started) {
    *list = platform;
  }
  return has_started ? CL_SUCCESS : CL_PLATFORM_NOT_FOUND_KHR;
}

void* extension(cl_platform_id, const char* name) {
  // Never destroyed, since the SYCL runtime still calls the driver while the process exits.
  static const Extensions& extensions = *[] {
    auto* found = new Extensions;
    mark_all_missing(std::make_index_sequence<sizeof dispatch / sizeof(void*)>());
    add_device_calls();
    add_program_calls(*found);
    add_command_calls(*found);
    add_memory_calls(*found);
    dispatch.clGetExtensionFunctionAddressForPlatform = extension;
    (*found)["clIcdGetPlatformIDsKHR"] = untyped(list_platforms);
    (*found)["clGetPlatformInfo"] = untyped(dispatch.clGetPlatformInfo);
    return found;
  }();
  const auto found = extensions.find(name);
  return found == extensions.end() ? nullptr : found->second;
}

} // namespace
} // namespace rig

extern "C" [[gnu::visibility("default")]] void* clGetExtensionFunctionAddress(const char* name) {
  return rig::extension(nullptr, name);
}
