// lp.cast on lanes of codes: the general conversion with its options, and its random bits.
#pragma once

#include <lowp/memory.hpp>
#include <lowp/round.hpp>

namespace lowp {

/// A bijection of 32-bit words in which every input bit flips each output bit half of the time.
/// The constants are those of Chris Wellons's lowbias32.
template <class U> LOWP_INLINE U mix(U x) {
  x = (x ^ (x >> 16)) * 0x7FEB352DU;
  x = (x ^ (x >> 15)) * 0x846CA68BU;
  return x ^ (x >> 16);
}

/// 32 random bits for the elements at first + places: a function of seed and index alone.
template <class U> LOWP_INLINE U noise_at(u64 seed, u64 first, U places) {
  const u32 first_key = mix(static_cast<u32>(seed) + 0x9E3779B9U);
  const u32 second_key = mix(static_cast<u32>(seed >> 32) ^ first_key);
  const U low = places + static_cast<u32>(first);
  const U high = (low < places ? U(1) : U(0)) + static_cast<u32>(first >> 32);
  return mix((mix(low ^ first_key) + second_key) ^ (high * 0x9E3779B9U));
}

/// A kernel takes its seed as a buffer. If the seed is a plain number, the offset holds it instead.
LOWP_INLINE u64 read_seed(const char* base, i64 offset, bool is_in_memory) {
  return is_in_memory ? *pointer_to<u64>(base + offset) : static_cast<u64>(offset);
}

struct Cast {
  Format from;
  Format target;
  Rounding rounding;
  bool saturate;
  u64 seed;

  /// `options` has `saturate` in bit 0 and the rounding above it.
  constexpr Cast(u32 from_word, u32 target_word, u32 options, u64 seed)
      : from(Format::unpack(from_word)), target(Format::unpack(target_word)),
        rounding(static_cast<Rounding>(options >> 1)), saturate((options & 1U) != 0), seed(seed) {}

  /// first + places is each lane's index in the whole array, in C order.
  template <class U> LOWP_INLINE U operator()(U codes, u64 first, Like<u32, U> places) const {
    using Bits = Lane<U>;
    U noise(0);
    if (rounding == Rounding::stochastic) {
      noise = to<Bits>(noise_at(seed, first, places)) << (8 * sizeof(Bits) - 32);
    }
    return pack(unpack(codes, from), target, rounding, saturate, noise);
  }
};

} // namespace lowp
