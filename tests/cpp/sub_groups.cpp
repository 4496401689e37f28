// Kernels for the tests of the emulator's sub-groups and matrix units, most in both widths.
#include <lowp/team.hpp>

using namespace lowp;

template <class T, int N> using Vector = T __attribute__((ext_vector_type(N)));
using Sums = Vector<float, 8>;
using Words = Vector<int, 8>;
using Shorts = Vector<short, 8>;

extern SYCL_EXTERNAL Sums intel_sub_group_f16_f16_matrix_mad_k16(Words, Words, Sums);
extern SYCL_EXTERNAL Sums intel_sub_group_f16_f16_matrix_mad_k16(Shorts, Words, Sums);
extern SYCL_EXTERNAL Sums intel_sub_group_bf16_bf16_matrix_mad_k16(Words, Words, Sums);
extern SYCL_EXTERNAL Sums intel_sub_group_bf16_bf16_matrix_mad_k16(Shorts, Words, Sums);
extern SYCL_EXTERNAL Words intel_sub_group_i8_i8_matrix_mad_k32(Words, Words, Words);

namespace {

/// A lane's part of the matrix A, and the type in which it is read.
template <int Width> using OperandA = std::conditional_t<Width == 8, Words, Shorts>;
template <int Width> using ElementA = std::conditional_t<Width == 8, u32, u16>;

LOWP_INLINE u32 lane() { return __spirv_BuiltInSubgroupLocalInvocationId; }
LOWP_INLINE u32 sub_group() { return __spirv_BuiltInSubgroupId; }

template <class T, int N> LOWP_INLINE auto block_read(const void* from) {
  using Result = std::conditional_t<N == 1, T, Vector<T, N>>;
  return __spirv_SubgroupBlockReadINTEL<Result>((const __attribute__((opencl_global)) T*)from);
}

template <class T> LOWP_INLINE T shuffle(T value, u32 from) {
  return __spirv_SubgroupShuffleINTEL(value, from);
}

template <class T> LOWP_INLINE T broadcast(T value, u32 from) {
  return __spirv_GroupBroadcast(__spv::Scope::Subgroup, value, from);
}

/// Adds `steps` products to each item's column of `c`. For each sub-group and step, `a` has a
/// row-major matrix. For each item and step, `b` has a column.
template <int Width, bool IsBfloat16>
LOWP_INLINE void multiply(const Words* a, const Words* b, Sums* c, u32 steps) {
  Sums sums = c[item_id()];
  for (u32 step = 0; step < steps; ++step) {
    const Words* matrix = a + 8 * (item_id() / Width * steps + step);
    const auto rows = __builtin_bit_cast(OperandA<Width>, block_read<ElementA<Width>, 8>(matrix));
    const Words column = b[item_id() * steps + step];
    sums = IsBfloat16 ? intel_sub_group_bf16_bf16_matrix_mad_k16(rows, column, sums)
                      : intel_sub_group_f16_f16_matrix_mad_k16(rows, column, sums);
  }
  c[item_id()] = sums;
}

/// Appends what a block read gives to `out`, a word for each component.
template <class T, int N> LOWP_INLINE void append_block(const u32* from, u32*& out) {
  const auto block = block_read<T, N>(from);
  if constexpr (N == 1) {
    *out++ = block;
  } else {
    unrolled<N>([&](int k) LOWP_LAMBDA { *out++ = block[k]; });
  }
}

template <class T, int... N> LOWP_INLINE void append_blocks(const u32* from, u32*& out) {
  (append_block<T, N>(from, out), ...);
}

template <int Form> LOWP_INLINE u32 some_product(u32 word) {
  return as<u32>(intel_sub_group_f16_f16_matrix_mad_k16(OperandA<Form>(1), Words(word), 0)[0]);
}

} // namespace

#define PRODUCT(name, width, is_bfloat16)                                                          \
  LOWP_KERNEL_xmx(name, width, 128)(LOWP_IN(a), LOWP_IN(b), LOWP_OUT(c), u32 steps) {              \
    multiply<width, is_bfloat16>(LOWP_AT(Words, a), LOWP_AT(Words, b), LOWP_AT(Sums, c), steps);   \
  }
PRODUCT(float16_product, 8, false)
PRODUCT(float16_product, 16, false)
PRODUCT(bfloat16_product, 8, true)
PRODUCT(bfloat16_product, 16, true)

#define FOR_WIDTH(name, width)                                                                     \
  LOWP_KERNEL_xmx(name, width, 128)(LOWP_OUT(words), u32 argument) {                               \
    name<width>(LOWP_AT(u32, words), argument);                                                    \
  }
/// Declares a kernel for both widths. Its body follows, with `Width`, `words` and `argument`.
#define KERNEL(name)                                                                               \
  template <int Width> LOWP_INLINE void name(u32* words, u32 argument);                            \
  FOR_WIDTH(name, 8)                                                                               \
  FOR_WIDTH(name, 16)                                                                              \
  template <int Width> LOWP_INLINE void name(u32* words, [[maybe_unused]] u32 argument)

KERNEL(positions) {
  u32* out = words + 5 * item_id();
  out[0] = sub_group();
  out[1] = lane();
  out[2] = __spirv_BuiltInSubgroupSize;
  out[3] = __spirv_BuiltInSubgroupMaxSize;
  out[4] = __spirv_BuiltInNumSubgroups;
}

/// Each sub-group reads from the word with its number. The results start at word `argument`.
KERNEL(block_reads) {
  u32* out = words + argument + 46 * item_id();
  append_blocks<u32, 1, 2, 4, 8>(words + sub_group(), out);
  append_blocks<u16, 1, 2, 4, 8, 16>(words + sub_group(), out);
}

/// Sub-group n rotates its words n times, and then they pass through local memory in reverse.
KERNEL(exchanges) {
  u32* slots = *local_memory<u32[256]>();
  u32 word = words[item_id()];
  for (u32 k = 0; k < sub_group(); ++k) {
    word = shuffle(word, (lane() + 1) % Width);
  }
  slots[local_id()] = word;
  barrier();
  word = slots[255 - local_id()];
  words[item_id()] = word + as<u32>(broadcast(as<float>(word), argument));
}

// Each of the rest has one fault, which an argument of 1 switches on. They run as two groups of 64,
// on a word for each item.

KERNEL(product_in_some_lanes) {
  if (lane() >= argument) {
    words[item_id()] = some_product<Width>(words[item_id()]);
  }
}

KERNEL(different_shuffles) {
  u32& word = words[item_id()];
  word = lane() < argument ? shuffle(word, 1) : as<u32>(shuffle(as<float>(word), 2));
}

KERNEL(shuffle_or_barrier) {
  if (lane() < argument) {
    words[item_id()] = shuffle(item_id(), 0);
  }
  barrier();
}

KERNEL(barrier_in_some_sub_groups) {
  words[item_id()] = shuffle(item_id(), 0);
  if (sub_group() >= argument) {
    barrier();
  }
}

KERNEL(block_read_in_some_lanes) {
  if (lane() >= argument) {
    words[item_id()] = block_read<u32, 1>(words);
  }
}

KERNEL(different_block_reads) {
  words[item_id()] = lane() < argument ? block_read<u16, 1>(words) : block_read<u32, 1>(words);
}

KERNEL(different_pointers) { words[item_id()] = block_read<u32, 1>(words + lane() * argument); }

KERNEL(misaligned_block_read) {
  words[item_id()] = block_read<u16, 1>(reinterpret_cast<u16*>(words) + argument);
}

KERNEL(block_read_past_the_end) {
  words[item_id()] = block_read<u32, 2>(words + 128 - 2 * Width + argument)[0];
}

KERNEL(block_read_before_the_start) { words[item_id()] = block_read<u32, 2>(words - argument)[1]; }

KERNEL(shuffle_from_no_lane) { words[item_id()] = shuffle(item_id(), lane() + argument); }

KERNEL(different_broadcasts) { words[item_id()] = broadcast(item_id(), lane() * argument); }

KERNEL(other_form) {
  if (argument) {
    words[item_id()] = some_product<24 - Width>(words[item_id()]);
  }
}

/// A shuffle orders nothing between sub-groups, so each races with the one before it.
KERNEL(race_between_sub_groups) {
  u32* slots = *local_memory<u32[64]>();
  slots[local_id()] = item_id();
  const u32 own = shuffle(local_id(), lane());
  if (argument == 0) {
    barrier();
  }
  words[item_id()] = slots[own < Width ? own : own - Width];
}

LOWP_KERNEL_xmx(other_size, 32, 128)(LOWP_OUT(words), u32 form) {
  LOWP_AT(u32, words)[item_id()] = form == 8 ? some_product<8>(form) : some_product<16>(form);
}

// The rig refuses these.

LOWP_KERNEL_gpu(no_required_size)(LOWP_OUT(words), u32) { LOWP_AT(u32, words)[item_id()] = lane(); }

LOWP_KERNEL_xmx(integer_product, 8, 128)(LOWP_OUT(words), u32 word) {
  LOWP_AT(Words, words)[item_id()] = intel_sub_group_i8_i8_matrix_mad_k32(word, word, word);
}

LOWP_KERNEL_xmx(wide_shuffle, 8, 128)(LOWP_OUT(words), u32 from) {
  LOWP_AT(u64, words)[item_id()] = shuffle(LOWP_AT(u64, words)[item_id()], from);
}

LOWP_KERNEL_xmx(work_group_broadcast, 8, 128)(LOWP_OUT(words), u32 from) {
  LOWP_AT(u32, words)[item_id()] = __spirv_GroupBroadcast(__spv::Scope::Workgroup, item_id(), from);
}
