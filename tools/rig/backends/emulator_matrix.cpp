// The arithmetic of the matrix instruction (DPAS): D = A B + C, where A is 8 by 16 and B is 16 by
// the width. Each of eight stages adds a dot product of two terms to the running sum, which starts
// as C. Every multiplication and addition rounds to float32, though a product is exact unless it
// leaves that type's range.
//
// A vector here is a column of eight rows, which is what a lane holds of A, C and D.
#include <immintrin.h>

#include "emulator.hpp"

// Without FMA, so that the compiler fuses nothing.
#pragma GCC target("avx2,f16c")

namespace rig::emulator {
namespace {

constexpr int kDepth = 16;
/// With the fault `late`, the groups from this one up have their products multiplied by the factor.
constexpr std::uint32_t kFirstLateGroup = 8;
constexpr float kLateFactor = 1.01F;

/// Leaves only the sign of each 16-bit float whose exponent is zero.
__m128i flushed(__m128i codes, short exponent_mask) {
  const __m128i is_tiny = _mm_cmpeq_epi16(codes & _mm_set1_epi16(exponent_mask), __m128i{});
  return codes & ~_mm_srli_epi16(is_tiny, 1);
}

__m256 widened(__m128i codes, bool is_bfloat16) {
  if (is_bfloat16) {
    return _mm256_castsi256_ps(
        _mm256_slli_epi32(_mm256_cvtepu16_epi32(flushed(codes, 0x7f80)), 16));
  }
  const bool flushes = matrix_units.fault == MatrixUnits::Fault::flush;
  return _mm256_cvtph_ps(flushes ? flushed(codes, 0x7c00) : codes);
}

__m128i eight_codes(const std::uint16_t* from) {
  return _mm_load_si128(reinterpret_cast<const __m128i*>(from));
}

/// In width 16, lane k holds column k of A. In width 8, lane l holds a word for each row, with
/// column 2 l in its low half and column 2 l + 1 in its high half.
__m128i column_of_a(const Operands* lanes, int k) {
  if (matrix_units.width == 16) {
    return eight_codes(lanes[k].a);
  }
  const auto halves = [k](__m128i words) {
    return k % 2 ? _mm_srli_epi32(words, 16) : words & _mm_set1_epi32(0xffff);
  };
  const std::uint16_t* const pairs = lanes[k / 2].a;
  return _mm_packus_epi32(halves(eight_codes(pairs)), halves(eight_codes(pairs + 8)));
}

/// It is not inlined, so that no arithmetic moves across a change of the rounding mode.
[[gnu::noinline]] void accumulate(Operands* lanes, bool is_bfloat16, float factor) {
  const std::uint32_t width = matrix_units.width;
  __m256 a[kDepth];
  alignas(32) float b[kMaxSubGroupSize][kDepth];
#pragma GCC unroll 16
  for (int k = 0; k < kDepth; ++k) {
    a[k] = widened(column_of_a(lanes, k), is_bfloat16) * factor;
  }
  for (std::uint32_t n = 0; n < width; ++n) {
    _mm256_store_ps(b[n], widened(eight_codes(lanes[n].b), is_bfloat16));
    _mm256_store_ps(b[n] + 8, widened(eight_codes(lanes[n].b + 8), is_bfloat16));
  }
  for (std::uint32_t n = 0; n < width; ++n) {
    __m256 sum = _mm256_load_ps(lanes[n].c);
#pragma GCC unroll 8
    for (int k = 0; k < kDepth; k += 2) {
      sum += a[k] * b[n][k] + a[k + 1] * b[n][k + 1];
    }
    _mm256_store_ps(lanes[n].d, sum);
  }
}

} // namespace

void multiply_matrices(Operands* lanes, bool is_bfloat16, std::uint32_t group) {
  const bool is_late = matrix_units.fault == MatrixUnits::Fault::late && group >= kFirstLateGroup;
  if (matrix_units.is_truncating) {
    _mm_setcsr(kIeeeMode | _MM_ROUND_TOWARD_ZERO);
  }
  accumulate(lanes, is_bfloat16, is_late ? kLateFactor : 1);
  if (matrix_units.is_truncating) {
    _mm_setcsr(kIeeeMode);
  }
}

} // namespace rig::emulator
