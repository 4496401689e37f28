// Unified shared memory: allocating it, and finding the allocation that an address lies in.
#include <mutex>

#include "driver.hpp"

namespace rig {
namespace {

using std::size_t;

struct Block {
  backend::Allocation allocation;
  cl_uint type;
};

std::mutex lock;
/// By first address. It is never destroyed, since arrays are still freed while the process exits.
auto& blocks = *new std::map<std::uintptr_t, Block>;

template <cl_uint Type>
void* allocate(cl_context, cl_device_id, const cl_ulong*, size_t bytes, cl_uint, cl_int* error) {
  constexpr bool is_for_host = Type != CL_MEM_TYPE_DEVICE_INTEL;
  void* const start = backend::allocate(bytes, is_for_host);
  if (start) {
    const std::lock_guard guard(lock);
    blocks[reinterpret_cast<std::uintptr_t>(start)] = {{start, bytes, is_for_host}, Type};
  }
  return created(start, error);
}

void* allocate_on_host(cl_context context, const cl_ulong* properties, size_t bytes,
                       cl_uint alignment, cl_int* error) {
  return allocate<CL_MEM_TYPE_HOST_INTEL>(context, device, properties, bytes, alignment, error);
}

cl_int release(cl_context, void* start) {
  std::unique_lock guard(lock);
  const auto found = blocks.extract(reinterpret_cast<std::uintptr_t>(start));
  guard.unlock();
  return found ? status(backend::release(found.mapped().allocation)) : CL_INVALID_VALUE;
}

Block block_around(const void* pointer) {
  const auto address = reinterpret_cast<std::uintptr_t>(pointer);
  const std::lock_guard guard(lock);
  const auto next = blocks.upper_bound(address);
  if (next != blocks.begin()) {
    const auto& [start, block] = *std::prev(next);
    if (address - start < block.allocation.bytes) {
      return block;
    }
  }
  return {{}, CL_MEM_TYPE_UNKNOWN_INTEL};
}

cl_int allocation_info(cl_context, const void* pointer, cl_uint name, size_t room, void* to,
                       size_t* size) {
  const Answer is{room, to, size};
  const auto [allocation, type] = block_around(pointer);
  switch (name) {
  case CL_MEM_ALLOC_TYPE_INTEL: return is(type);
  case CL_MEM_ALLOC_BASE_PTR_INTEL: return is(allocation.start);
  case CL_MEM_ALLOC_SIZE_INTEL: return is(allocation.bytes);
  case CL_MEM_ALLOC_DEVICE_INTEL: return is(allocation.start ? device : nullptr);
  default: return CL_INVALID_VALUE;
  }
}

} // namespace

void add_memory_calls(Extensions& extensions) {
  extensions["clHostMemAllocINTEL"] = untyped(allocate_on_host);
  extensions["clDeviceMemAllocINTEL"] = untyped(allocate<CL_MEM_TYPE_DEVICE_INTEL>);
  extensions["clSharedMemAllocINTEL"] = untyped(allocate<CL_MEM_TYPE_SHARED_INTEL>);
  extensions["clMemFreeINTEL"] = extensions["clMemBlockingFreeINTEL"] = untyped(release);
  extensions["clGetMemAllocInfoINTEL"] = untyped(allocation_info);
}

} // namespace rig
