// Running the items of a launch. Each runs alone up to its next barrier and then gives way to the
// next, so an item sees all or nothing of another's writes. A race therefore changes a result when
// the order is reversed. At a sub-group call only the lanes of that sub-group take turns, so each
// sub-group too runs alone up to its next barrier.
#include <signal.h>
#include <xmmintrin.h>

#include <algorithm>
#include <cinttypes>
#include <cstdio>

#include "emulator.hpp"

/// Stores the stack pointer in `from`, and goes on where `to` was stored. Unlike swapcontext, it
/// makes no system call.
extern "C" [[gnu::visibility("hidden")]] void rig_switch_stacks(void** from, void* const* to);
asm(R"(
  .pushsection .text
  .globl rig_switch_stacks
rig_switch_stacks:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov (%rsi), %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
  .popsection
)");

namespace rig::emulator {
namespace {

constexpr int kSavedRegisters = 6;
/// Not a power of two, so that the tops of the stacks fall into different sets of the cache.
constexpr std::size_t kStackBytes = (1 << 17) + 5 * 64;
/// The site at which an item waits when it has ended.
constexpr std::uint32_t kEnd = 0;
/// Sets the sites of sub-group calls apart from those of barriers.
constexpr std::uint32_t kSubGroupCall = 1U << 31;
constexpr const char* kDivergentBarrier = "a barrier that only some items reach";

alignas(64) char stacks[backend::kMaxGroupSize][kStackBytes];
void* stack_pointers[backend::kMaxGroupSize];

/// The launch that is running. Turns count from 0 in either order.
struct {
  const std::uint64_t* arguments;
  void* caller;
  bool is_reversed;
  bool has_failed;
  std::uint32_t group_turn;
  std::uint32_t item_turn;
  /// The barrier at which the group's first sub-group waits, and so where all must.
  std::uint32_t group_site;
  /// Where the sub-group's first lane waits, and so where all its lanes must.
  std::uint32_t lane_site;
} now;

thread_local bool is_in_kernel = false;

[[noreturn]] void leave() {
  void* unused = nullptr;
  rig_switch_stacks(&unused, &now.caller);
  __builtin_unreachable();
}

[[noreturn]] void bad_access(std::uint64_t address, std::uint64_t bytes, std::uint64_t alignment) {
  char fault[128];
  if (address % alignment != 0) {
    std::snprintf(fault, sizeof fault,
                  "a misaligned access: %" PRIu64 " bytes at %#" PRIx64
                  ", declared aligned to %" PRIu64,
                  bytes, address, alignment);
  } else {
    const std::uint64_t end = ends[(address + bytes - 1) / kPageBytes % kEndCount];
    std::snprintf(fault, sizeof fault,
                  "an access outside its array: %" PRIu64 " bytes, reaching %" PRIu64
                  " past the end",
                  bytes, address + bytes - end);
  }
  fail(fault);
}

/// Makes the signal a fault of the kernel if one is running, and else leaves it to its old handler.
template <int Signal> void catch_in_kernels() {
  static struct sigaction old;
  struct sigaction ours{};
  // The handler of a fault never returns, so the signal must not stay blocked.
  ours.sa_flags = SA_NODEFER;
  ours.sa_handler = [](int) {
    if (is_in_kernel) {
      fail(Signal == SIGFPE ? "an integer division by zero" : "an access outside its array");
    }
    sigaction(Signal, &old, nullptr);
    raise(Signal);
  };
  sigaction(Signal, &ours, &old);
}

std::uint32_t index_at(std::uint32_t turn, std::uint32_t count) {
  return now.is_reversed ? count - 1 - turn : turn;
}

void start_group() {
  Module& module = *running.module;
  module.group = index_at(now.group_turn, module.group_count);
  for (std::uint32_t k = 0; k < module.local_array_count; ++k) {
    poison(module.local_arrays[k].start, module.local_arrays[k].bytes);
  }
}

void end_group() {
  if (++now.group_turn == running.module->group_count) {
    leave();
  }
  start_group();
}

/// The item with this turn is the first of its sub-group to run.
void start_sub_group(std::uint32_t turn) {
  const Module& module = *running.module;
  const std::uint32_t size = module.sub_group_size ? module.sub_group_size : module.group_size;
  const std::uint32_t lowest_item = index_at(turn, module.group_size) / size * size;
  running.lane_turn = 0;
  running.lane_count = std::min(size, module.group_size - lowest_item);
}

/// Checks that the running lane has come the same way as the first of its sub-group.
[[gnu::always_inline]] inline void arrive_at(std::uint32_t site) {
  if (running.lane_turn == 0) {
    now.lane_site = site;
    running.first_block_read_count = running.block_read_count;
  } else if (site != now.lane_site) {
    fail((site | now.lane_site) & kSubGroupCall ? "a sub-group call that only some lanes reach"
                                                : kDivergentBarrier);
  } else if (running.block_read_count != running.first_block_read_count) {
    fail(kDivergentBlockRead);
  }
  running.block_read_count = 0;
}

/// Gives way to the item with this turn.
void switch_to(std::uint32_t turn) {
  const std::uint32_t own = now.item_turn;
  now.item_turn = turn;
  running.module->item = index_at(turn, running.module->group_size);
  rig_switch_stacks(&stack_pointers[own], &stack_pointers[turn]);
}

/// Gives way to the next item, and returns when all the others have come to the same site.
void wait_at(std::uint32_t site) {
  arrive_at(site);
  if (now.item_turn == 0) {
    now.group_site = site;
  } else if (site != now.group_site) {
    fail(kDivergentBarrier);
  }
  const std::uint32_t next =
      now.item_turn + 1 == running.module->group_size ? 0 : now.item_turn + 1;
  if (site == kEnd && next == 0) {
    end_group();
  }
  if (++running.lane_turn == running.lane_count) {
    start_sub_group(next);
  }
  switch_to(next);
}

/// With barriers or sub-groups, each item has a stack, on which it runs in every group.
[[noreturn]] void run_one_item_of_each_group() {
  for (;;) {
    running.module->run_item(now.arguments);
    wait_at(kEnd);
  }
}

[[noreturn]] void run_all_items() {
  Module& module = *running.module;
  for (;; end_group()) {
    for (std::uint32_t turn = 0; turn < module.group_size; ++turn) {
      module.item = index_at(turn, module.group_size);
      module.run_item(now.arguments);
    }
  }
}

/// Lays the stack out as if `function` had been called, and had switched stacks at once.
void prepare_stack(std::uint32_t turn, void (*function)()) {
  auto** const top = reinterpret_cast<void**>(stacks[turn] + kStackBytes);
  top[-1] = nullptr;
  top[-2] = reinterpret_cast<void*>(function);
  stack_pointers[turn] = top - 2 - kSavedRegisters;
}

} // namespace

Running running;

void fail(const char* fault) {
  const Module& module = *running.module;
  std::fprintf(stderr, "emulator: %s, item %u of group %u: %s\n", module.name, module.item,
               module.group, fault);
  now.has_failed = true;
  leave();
}

void wait_for_sub_group(std::uint32_t site) {
  arrive_at(site | kSubGroupCall);
  std::uint32_t next = now.item_turn + 1;
  if (++running.lane_turn == running.lane_count) {
    running.lane_turn = 0;
    next -= running.lane_count;
  }
  switch_to(next);
}

bool run(Module& module, const std::uint64_t* arguments) {
  [[maybe_unused]] static const bool has_handlers = [] {
    catch_in_kernels<SIGSEGV>();
    catch_in_kernels<SIGFPE>();
    return true;
  }();
  now = {arguments, nullptr, is_reversed(), false, 0, 0, kEnd, kEnd};
  running = {&module, 0, 0, 0, 0};
  module.barrier = wait_at;
  module.bad_access = bad_access;
  module.ends = ends;
  module.sub_group_calls = kSubGroupCalls;
  module.item = index_at(0, module.group_size);
  for (std::uint32_t k = 0; k < module.local_array_count; ++k) {
    watch_end(module.local_arrays[k].start + module.local_arrays[k].bytes);
  }
  if (module.barrier_count == 0 && module.sub_group_size == 0) {
    prepare_stack(0, run_all_items);
  } else {
    for (std::uint32_t turn = 0; turn < module.group_size; ++turn) {
      prepare_stack(turn, run_one_item_of_each_group);
    }
  }
  start_group();
  start_sub_group(0);

  const unsigned callers_mode = _mm_getcsr();
  _mm_setcsr(kIeeeMode);
  is_in_kernel = true;
  rig_switch_stacks(&now.caller, &stack_pointers[0]);
  is_in_kernel = false;
  _mm_setcsr(callers_mode);
  return !now.has_failed;
}

} // namespace rig::emulator
