// Three ways to read N words from an address of bytes. Code that unpacks stored bits takes one of
// them as an argument, and so is written once for every device.
#pragma once

#include <lowp/kernel.hpp>

namespace lowp {

inline constexpr u32 kEachByte = 0x01010101U;

/// `word` turned left by `bits` modulo 32.
LOWP_INLINE u32 rotated(u32 word, u32 bits) { return __spirv_ocl_rotate(word, bits); }

/// For a CPU, which reads any address at full speed.
struct PlainWords {
  template <int N> LOWP_INLINE static Lanes<u32, N> at(const u8* p) {
    return read<Lanes<u32, N>>(p);
  }
};

/// For a GPU, from an address that is known to be a multiple of 4.
struct AlignedWords {
  template <int N> LOWP_INLINE static Lanes<u32, N> at(const u8* p) {
    return load<N>(reinterpret_cast<const u32*>(p));
  }
};

/// For a GPU, which would read an unaligned address byte by byte. This reads the aligned words that
/// hold the bytes, and no others, and shifts them into place.
class ShiftedWords {
public:
  /// For addresses at a small distance from `origin`.
  LOWP_INLINE explicit ShiftedWords(const u8* origin)
      : origin_(origin), low_bits_(static_cast<u32>(reinterpret_cast<std::uintptr_t>(origin))) {}

  /// The same, a multiple of 4 bytes on. In a loop, the compiler then works out each shift once.
  LOWP_INLINE ShiftedWords moved(u32 bytes) const {
    ShiftedWords later = *this;
    later.origin_ += bytes;
    return later;
  }

  template <int N> LOWP_INLINE Lanes<u32, N> at(const u8* p) const {
    const u32 distance = static_cast<u32>(p - origin_);
    const u32 skew = (low_bits_ + distance) & 3U;
    const auto* const aligned = reinterpret_cast<const u32*>(origin_ + as<i32>(distance - skew));
    const Lanes<u32, N> words = load<N>(aligned);
    const u32 last = aligned[N - 1 + (skew + 3) / 4];
    return generate<Lanes<u32, N>>([&](int k) LOWP_LAMBDA {
      const u32 next = k + 1 < N ? lane(words, (k + 1) % N) : last;
      return lane(words, k) >> 8 * skew | (rotated(next, 32 - 8 * skew) & ~(~0U >> 8 * skew));
    });
  }

private:
  const u8* origin_;
  u32 low_bits_;
};

/// A number of 1, 2 or 4 bytes, from any address.
template <int Bytes> LOWP_INLINE u32 number_at(const u8* p) {
  return read<std::conditional_t<Bytes == 1, u8, std::conditional_t<Bytes == 2, u16, u32>>>(p);
}

/// The bytes of words, as lanes of T, which is u8 or i8.
template <class T, class V> LOWP_INLINE Lanes<T, sizeof(V)> bytes_of(V words) {
  return __builtin_bit_cast(Lanes<T, sizeof(V)>, words);
}

/// A word with the four low bits of `bits` at the bottom of its four bytes.
template <class U> LOWP_INLINE U bit_in_each_byte(U bits) {
  return ((bits & 15U) * 0x00204081U) & kEachByte;
}

} // namespace lowp
