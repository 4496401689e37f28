// top_k and argmax. A module serves every float type of its width, and needs no hardware half.
#include <lowp/top_k/cpu.hpp>
#include <lowp/top_k/gpu.hpp>

using namespace lowp;
using namespace lowp::top_k;

/// A launch takes `count` lists or entries, from `first` on.
#define ARGUMENTS                                                                                  \
  LOWP_ROWS_IN(x), u32 columns, u32 infinity, LOWP_OUT(made), u32 made_per_row, u32 made_length,   \
      LOWP_OUT(indices), LOWP_OUT(values), u32 has_values, u32 first, u32 count
#define LISTS(name)                                                                                \
  Lists { LOWP_AT(Entry, name), name##_per_row, name##_length }
#define PROBLEM(Bits)                                                                              \
  Problem<Bits>{                                                                                   \
      LOWP_ROWS(Bits, x),    columns,        infinity, LISTS(made), LOWP_AT(u32, indices),         \
      LOWP_AT(Bits, values), has_values != 0}

#define TOP_K(tag, Bits, shape)                                                                    \
  LOWP_KERNEL_##shape(top_k_select_##tag)(ARGUMENTS, u32 part_bits) {                              \
    select(shape(), PROBLEM(Bits), first, count, part_bits);                                       \
  }                                                                                                \
  LOWP_KERNEL_##shape(top_k_merge_##tag)(ARGUMENTS, LOWP_OUT(given), u32 given_per_row,            \
                                         u32 given_length, u32 part, u32 ways) {                   \
    for_each_own<shape>(count, [&](u32 k) LOWP_LAMBDA {                                            \
      PROBLEM(Bits).merge(LISTS(given), part, ways, first + k);                                    \
    });                                                                                            \
  }

LOWP_FOR_SHAPES(TOP_K, u16, u16)
LOWP_FOR_SHAPES(TOP_K, u32, u32)
