// The emulator as a backend: its device, its libraries and its memory.
#include "emulator.hpp"

#include <dlfcn.h>
#include <sys/mman.h>

#include <cstring>
#include <mutex>

#include "translation.hpp"

namespace rig::emulator {
namespace {

std::uint64_t& entry_for(std::uint64_t address) { return ends[address / kPageBytes % kEndCount]; }

/// An allocation's pages, and one on each side that cannot be touched.
std::size_t mapped_bytes(std::size_t bytes) {
  return ((bytes + kPageBytes - 1) / kPageBytes + 2) * kPageBytes;
}

void forget_end(const char* end) {
  const auto address = reinterpret_cast<std::uint64_t>(end);
  for (std::uint64_t* entry : {&entry_for(address), &entry_for(address + kPageBytes - 1)}) {
    if (*entry == address) {
      *entry = 0;
    }
  }
}

/// Why the module does not build on this device, or null.
const char* refusal(const Module& module, const std::string& spirv) {
  if (module.sub_group_size != 0 && matrix_units.width == 0) {
    return "only a device with matrix units has sub-group built-ins";
  }
  const bool has_product = spirv.find("_matrix_mad_") != std::string::npos;
  if (has_product && matrix_units.fault == MatrixUnits::Fault::build) {
    return "LOWP_RIG_MATRIX_FAULT refuses modules with a matrix built-in";
  }
  return nullptr;
}

/// Held while a kernel runs, and while `ends` changes.
std::mutex lock;

} // namespace

std::uint64_t ends[kEndCount];
MatrixUnits matrix_units;

void watch_end(const char* end) {
  const auto address = reinterpret_cast<std::uint64_t>(end);
  entry_for(address) = entry_for(address + kPageBytes - 1) = address;
}

bool is_reversed() {
  static const bool is_set = std::getenv("LOWP_RIG_REVERSED");
  return is_set;
}

void poison(char* start, std::uint64_t bytes) {
  std::memset(start, is_reversed() ? 0x7b : 0xff, bytes);
}

} // namespace rig::emulator

namespace rig::backend {

using namespace emulator;

struct Kernel : Module {};

std::optional<Device> start() {
  const auto units = requested_matrix_units();
  if (!units) {
    return std::nullopt;
  }
  matrix_units = *units;
  // The compute units and the cache of an Arc A770, so that planners choose as they would for it.
  return Device{"Emulated GPU", "lowp_sycl", 512, std::uint64_t{8} << 30, 16 << 20, units->width};
}

Kernel* load(const std::string& entry, const std::string& spirv) {
  void* const library = dlopen(translation_of(entry, spirv).c_str(), RTLD_NOW);
  if (!library) {
    std::fprintf(stderr, "emulator: %s\n", dlerror());
    return nullptr;
  }
  auto* const kernel = static_cast<Kernel*>(dlsym(library, "rig_module"));
  if (const char* const reason = refusal(*kernel, spirv)) {
    std::fprintf(stderr, "emulator: %s: %s\n", kernel->name, reason);
    return nullptr;
  }
  return kernel;
}

bool launch(Kernel* kernel, std::uint32_t groups, std::uint32_t group_size,
            std::vector<std::uint64_t>& arguments) {
  const std::lock_guard guard(lock);
  kernel->group_count = groups;
  kernel->group_size = group_size;
  return groups == 0 || run(*kernel, arguments.data());
}

void* allocate(std::size_t bytes, bool) {
  const std::size_t size = mapped_bytes(bytes);
  void* const mapping = mmap(nullptr, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED) {
    return nullptr;
  }
  char* const start = static_cast<char*>(mapping) + kPageBytes;
  if (mprotect(start, size - 2 * kPageBytes, PROT_READ | PROT_WRITE) != 0) {
    munmap(mapping, size);
    return nullptr;
  }
  poison(start, bytes);
  const std::lock_guard guard(lock);
  watch_end(start + bytes);
  return start;
}

bool release(const Allocation& allocation) {
  char* const start = static_cast<char*>(allocation.start);
  const std::lock_guard guard(lock);
  forget_end(start + allocation.bytes);
  return munmap(start - kPageBytes, mapped_bytes(allocation.bytes)) == 0;
}

} // namespace rig::backend
