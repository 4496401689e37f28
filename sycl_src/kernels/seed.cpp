// lp.next_seed.
#include <lowp/kernel.hpp>

using namespace lowp;

/// Adds 1 to a little-endian integer of `bytes` bytes, which wraps around.
#define NEXT_SEED(name, shape)                                                                     \
  LOWP_KERNEL_##shape(name)(LOWP_OUT(seed), u32 bytes) {                                           \
    u8* const digits = LOWP_AT(u8, seed);                                                          \
    bool carries = item_id() == 0;                                                                 \
    for (u32 k = 0; carries && k < bytes; ++k) {                                                   \
      carries = ++digits[k] == 0;                                                                  \
    }                                                                                              \
  }

LOWP_FOR_SHAPES(NEXT_SEED, next_seed)
