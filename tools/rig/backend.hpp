// What the OpenCL driver in opencl/ asks of the thing that runs kernels. A build of the driver
// links one implementation from backends/.
//
// Work runs in the order of these calls. A function that fails says why on standard error, and
// returns false or null.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace rig::backend {

struct Device {
  std::string name;
  std::string vendor;
  std::uint32_t compute_units;
  std::uint64_t memory_bytes;
  std::uint64_t cache_bytes;
  /// The sub-group size that its matrix units take, or 0 if it has none.
  std::uint32_t matrix_width = 0;
};

inline constexpr std::size_t kMaxGroupSize = 1024;

/// Called once, before all else.
std::optional<Device> start();

struct Kernel;
Kernel* load(const std::string& entry, const std::string& spirv);
std::size_t max_group_size(Kernel* kernel);
/// Each argument is in the low bytes of its word.
bool launch(Kernel* kernel, std::uint32_t groups, std::uint32_t group_size,
            std::vector<std::uint64_t>& arguments);

struct Allocation {
  void* start;
  std::size_t bytes;
  bool is_for_host;
};

/// Aligned to at least 256 bytes.
void* allocate(std::size_t bytes, bool is_for_host);
bool release(const Allocation& allocation);
bool copy(void* to, const void* from, std::size_t bytes);
bool fill(void* to, const void* pattern, std::size_t pattern_bytes, std::size_t bytes);

/// The end of all the work that came before it.
struct Event;
enum class Progress { running, complete, failed };
bool record(Event** event);
Progress progress(Event* event);
bool wait(Event* event);
void forget(Event* event);
bool wait_for_all();

} // namespace rig::backend
