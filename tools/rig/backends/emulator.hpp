// A strict GPU on the host's processor. to_host.py turns each module into a shared library, which
// checks its own accesses. The emulator runs its items one at a time.
#pragma once

#include <cstdint>

#include "../backend.hpp"

namespace rig::emulator {

struct LocalArray {
  char* start;
  std::uint64_t bytes;
};

/// A library's variable `rig_module`. host.ll has the same layout.
struct Module {
  // The emulator sets these.
  std::uint32_t item;
  std::uint32_t group;
  std::uint32_t group_size;
  std::uint32_t group_count;
  /// Each call of a barrier in the module has its own `site`, from 1 up.
  void (*barrier)(std::uint32_t site);
  void (*bad_access)(std::uint64_t address, std::uint64_t bytes, std::uint64_t alignment);
  const std::uint64_t* ends;
  // The library sets these.
  const char* name;
  void (*run_item)(const std::uint64_t* arguments);
  std::uint32_t barrier_count;
  std::uint32_t local_array_count;
  const LocalArray* local_arrays;
};

inline constexpr std::uint64_t kPageBytes = 4096;
inline constexpr std::uint64_t kEndCount = 1 << 20;

/// The end of the array that ends in or just before a page, at the page's number modulo kEndCount.
/// The kPageBytes after an end belong to nothing, so an entry of another page raises no false
/// alarm.
extern std::uint64_t ends[kEndCount];
void watch_end(const char* end);

/// Whether LOWP_RIG_REVERSED is set: groups, and the items of each, then run from the last down.
bool is_reversed();

/// Fills memory that holds nothing yet with what spoils a result: NaN in every float format of 16
/// bits or more, or if reversed the byte 0x7b, which a maximum does not pass over as it does NaN.
void poison(char* start, std::uint64_t bytes);

/// Runs every item. At a fault it says what happened on standard error, and returns false.
bool run(Module& module, const std::uint64_t* arguments);

} // namespace rig::emulator
