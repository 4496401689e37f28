// Kernels for tests/rig: each has one fault, which its second argument switches on. They run as two
// groups of kItems, on a word for each item.
#include <lowp/team.hpp>

using namespace lowp;

namespace {

constexpr u32 kItems = 64;

LOWP_INLINE u32* local_words() { return *local_memory<u32[kItems]>(); }

} // namespace

#define PLANTED(name) LOWP_KERNEL_gpu(name)(LOWP_OUT(words), u32 fault)

PLANTED(misaligned_load) {
  const u32 first = *pointer_to<u32>(words_base + words_offset + 2 * fault);
  if (item_id() > 1) {
    LOWP_AT(u32, words)[item_id()] = first;
  }
}

PLANTED(read_past_the_end) {
  u32* words = LOWP_AT(u32, words);
  words[item_id()] = LOWP_AT(u8, words)[4 * item_id() + 3 + fault];
}

PLANTED(word_past_the_end) {
  u32* words = LOWP_AT(u32, words);
  words[item_id()] = words[item_id() + fault] + 1;
}

PLANTED(write_before_the_start) { (LOWP_AT(u32, words) - fault)[item_id()] = item_id(); }

PLANTED(local_write_past_the_end) {
  u32* slots = local_words();
  slots[local_id() + fault] = item_id();
  barrier();
  LOWP_AT(u32, words)[item_id()] = slots[local_id()];
}

PLANTED(division_by_zero) { LOWP_AT(u32, words)[item_id()] /= 1 - fault; }

PLANTED(early_return) {
  if (local_id() < fault) {
    return;
  }
  barrier();
  LOWP_AT(u32, words)[item_id()] += 1;
}

PLANTED(different_barriers) {
  u32& word = LOWP_AT(u32, words)[item_id()];
  if (local_id() < fault) {
    barrier();
    word += 2;
  } else {
    word += 1;
    barrier();
  }
}

/// Each item reads what the one before it wrote, which the first order happens to allow.
PLANTED(missing_barrier) {
  u32* slots = local_words();
  slots[local_id()] = item_id();
  if (fault == 0) {
    barrier();
  }
  LOWP_AT(u32, words)[item_id()] = slots[lowp::max(local_id(), 1U) - 1];
}

PLANTED(race_between_groups) {
  LOWP_AT(u32, words)[item_id() % (kItems * (2 - fault))] = item_id();
}

PLANTED(unwritten_local_memory) {
  u32* slots = local_words();
  // The group that runs second must not find the first one's value there.
  if (local_id() >= fault || item_id() < kItems) {
    slots[local_id()] = 7;
  }
  barrier();
  LOWP_AT(u32, words)[item_id()] = slots[0];
}

/// The rig cannot translate these two.
PLANTED(unknown_built_in) { LOWP_AT(float, words)[item_id()] = sycl::tgamma(to<float>(fault)); }

PLANTED(sub_group_barrier) {
  u32* slots = local_words();
  slots[local_id()] = fault;
  sycl::group_barrier(this_item().get_sub_group());
  LOWP_AT(u32, words)[item_id()] = slots[local_id() ^ 1];
}

/// This has no fault. Its bytes are unsigned on one side of the first product.
LOWP_KERNEL_gpu(packed_products)(LOWP_OUT(words), u32 other) {
  u32& word = LOWP_AT(u32, words)[item_id()];
  const auto u = __builtin_bit_cast(Lanes<u8, 4>, word);
  const auto a = __builtin_bit_cast(Lanes<i8, 4>, word * word);
  const auto b = __builtin_bit_cast(Lanes<i8, 4>, other);
  const i32 sum = u[0] * b[0] + u[1] * b[1] + u[2] * b[2] + u[3] * b[3];
  word = sum * 256 + a[0] * b[0] + a[1] * b[1] + a[2] * b[2] + a[3] * b[3];
}
