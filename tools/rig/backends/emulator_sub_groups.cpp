// The calls that the lanes of a sub-group make together, and the conditions on them.
//
// At a shuffle or a product each lane leaves its operands and waits. The first to go on computes
// the results of all, which lie apart from the operands, since it may leave its next operands
// before the others have fetched theirs. One set of buffers serves every sub-group, because one
// gives way to the next only at a barrier or at its end.
#include <vector>

#include "emulator.hpp"

namespace rig::emulator {
namespace {

/// For 16-bit elements too.
constexpr std::uint64_t kBlockAlignment = 4;

struct BlockRead {
  std::uint32_t site;
  std::uint64_t address;
};
/// Those of the lane that ran first, since its last wait. It is never destroyed, as a kernel may
/// still run while the process exits.
std::vector<BlockRead>& block_reads = *new std::vector<BlockRead>;

struct {
  std::uint32_t word;
  std::uint32_t from;
  std::uint32_t result;
} shuffled[kMaxSubGroupSize];

Operands operands[kMaxSubGroupSize];

bool is_partial() { return running.lane_count != running.module->sub_group_size; }

void check_block(std::uint64_t address, std::uint64_t bytes) {
  if (is_partial()) {
    fail("a block read in a partial sub-group");
  }
  if (address % kBlockAlignment != 0) {
    fail("a block read that is not aligned to 4 bytes");
  }
  // As for any load, the last word may reach past the end. host.ll has the same test.
  const std::uint64_t last_word = address + bytes - kBlockAlignment;
  if (last_word - ends[last_word / kPageBytes % kEndCount] < kPageBytes) {
    running.module->bad_access(address, bytes, kBlockAlignment);
  }
  // This faults before an allocation, even if the kernel does not use the first component.
  *reinterpret_cast<const volatile char*>(address);
}

/// No lane needs another's data, so none waits. Each compares its reads with the first lane's.
void block_read(std::uint32_t site, std::uint64_t address, std::uint64_t bytes) {
  const std::size_t index = running.block_read_count++;
  if (running.lane_turn == 0) {
    check_block(address, bytes);
    block_reads.resize(index);
    block_reads.push_back({site, address});
  } else if (index >= running.first_block_read_count || block_reads[index].site != site) {
    fail(kDivergentBlockRead);
  } else if (block_reads[index].address != address) {
    fail("a block read whose pointer differs between lanes");
  }
}

std::uint32_t shuffle(std::uint32_t site, std::uint32_t word, std::uint32_t from,
                      std::uint32_t is_broadcast) {
  if (from >= running.lane_count) {
    fail("a shuffle or broadcast from a lane that does not exist");
  }
  auto& own = shuffled[running.module->item & (running.module->sub_group_size - 1)];
  own.word = word;
  own.from = from;
  wait_for_sub_group(site);
  if (running.lane_turn == 0) {
    for (std::uint32_t lane = 0; lane < running.lane_count; ++lane) {
      if (is_broadcast && shuffled[lane].from != from) {
        fail("a broadcast whose source differs between lanes");
      }
      shuffled[lane].result = shuffled[shuffled[lane].from].word;
    }
  }
  return own.result;
}

void multiply(std::uint32_t site, std::uint32_t width, std::uint32_t is_bfloat16) {
  wait_for_sub_group(site);
  if (running.lane_turn != 0) {
    return;
  }
  if (width != matrix_units.width) {
    fail("a matrix built-in whose operands are for units of another width");
  }
  if (running.module->sub_group_size != width) {
    fail("a matrix built-in under a sub-group size that is not the units' width");
  }
  if (is_partial()) {
    fail("a matrix built-in in a partial sub-group");
  }
  multiply_matrices(operands, is_bfloat16, running.module->group);
}

} // namespace

const SubGroupCalls kSubGroupCalls = {block_read, shuffle, multiply, operands};

} // namespace rig::emulator
