// A GPU that executes nothing. A call takes the host's time alone, and its results are garbage.
#include <cstdlib>

#include "../backend.hpp"
#include "matrix_units.hpp"

namespace rig::backend {

struct Kernel {};

std::optional<Device> start() {
  const auto units = requested_matrix_units();
  if (!units) {
    return std::nullopt;
  }
  return Device{"Idle GPU", "lowp_sycl", 512, std::uint64_t{8} << 30, 16 << 20, units->width};
}

Kernel* load(const std::string&, const std::string&) { return new Kernel; }

bool launch(Kernel*, std::uint32_t, std::uint32_t, std::vector<std::uint64_t>&) { return true; }

void* allocate(std::size_t bytes, bool) {
  void* start = nullptr;
  return posix_memalign(&start, 256, bytes) == 0 ? start : nullptr;
}

bool release(const Allocation& allocation) {
  std::free(allocation.start);
  return true;
}

} // namespace rig::backend
