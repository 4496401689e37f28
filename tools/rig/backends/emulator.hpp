// A strict GPU on the host's processor. to_host.py turns each module into a shared library, which
// checks its own accesses. The emulator runs its items one at a time.
#pragma once

#include <cstdint>

#include "../backend.hpp"
#include "matrix_units.hpp"

// Hidden names are reached without the global offset table.
#pragma GCC visibility push(hidden)

namespace rig::emulator {

struct LocalArray {
  char* start;
  std::uint64_t bytes;
};

/// One lane's part of D = A B + C. It has a column of B, C and D. In width 16, half of `a` is used.
struct alignas(32) Operands {
  std::uint16_t a[16];
  std::uint16_t b[16];
  float c[8];
  float d[8];
};

/// What host_sub_groups.ll calls. Each such call in a module has its own `site`.
struct SubGroupCalls {
  /// Checks the read, which the module then does itself.
  void (*block_read)(std::uint32_t site, std::uint64_t address, std::uint64_t bytes);
  std::uint32_t (*shuffle)(std::uint32_t site, std::uint32_t word, std::uint32_t from,
                           std::uint32_t is_broadcast);
  /// Works on `operands`, which have the form for matrix units of this width.
  void (*multiply)(std::uint32_t site, std::uint32_t width, std::uint32_t is_bfloat16);
  Operands* operands;
};
extern const SubGroupCalls kSubGroupCalls;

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
  SubGroupCalls sub_group_calls;
  // The library sets these.
  const char* name;
  void (*run_item)(const std::uint64_t* arguments);
  std::uint32_t barrier_count;
  /// The size that it requires, or 0 if it has no sub-group built-in.
  std::uint32_t sub_group_size;
  std::uint32_t local_array_count;
  const LocalArray* local_arrays;
};

inline constexpr std::uint32_t kMaxSubGroupSize = 32;
/// Round to nearest, keep subnormals, raise no exceptions. Some libraries set other modes.
inline constexpr unsigned kIeeeMode = 0x1f80;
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

/// The sub-group that is running. For a module without sub-group built-ins, it is the whole group.
struct Running {
  Module* module;
  std::uint32_t lane_count;
  /// How many lanes come before the running one, in either order.
  std::uint32_t lane_turn;
  /// Since their last wait: the block reads of the running lane, and those of the first.
  std::uint64_t block_read_count;
  std::uint64_t first_block_read_count;
};
extern Running running;

/// Gives way to the next lane, and returns when all have come to the same sub-group call.
void wait_for_sub_group(std::uint32_t site);

/// Ends the launch with a fault of the running item.
[[noreturn]] void fail(const char* fault);
inline constexpr const char* kDivergentBlockRead = "a block read that only some lanes reach";

extern MatrixUnits matrix_units;

/// Sets D in each lane of a sub-group of this work-group.
void multiply_matrices(Operands* lanes, bool is_bfloat16, std::uint32_t group);

} // namespace rig::emulator

#pragma GCC visibility pop
