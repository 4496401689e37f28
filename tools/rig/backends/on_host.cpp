// For backends whose memory is the host's, and whose work has ended when a call returns.
#include <cstring>

#include "../backend.hpp"

namespace rig::backend {

std::size_t max_group_size(Kernel*) { return kMaxGroupSize; }

bool copy(void* to, const void* from, std::size_t bytes) {
  std::memcpy(to, from, bytes);
  return true;
}

bool fill(void* to, const void* pattern, std::size_t pattern_bytes, std::size_t bytes) {
  for (std::size_t k = 0; k < bytes; k += pattern_bytes) {
    std::memcpy(static_cast<char*>(to) + k, pattern, pattern_bytes);
  }
  return true;
}

bool record(Event**) { return true; }
Progress progress(Event*) { return Progress::complete; }
bool wait(Event*) { return true; }
void forget(Event*) {}
bool wait_for_all() { return true; }

} // namespace rig::backend
