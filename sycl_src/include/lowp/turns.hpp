// A large angle modulo a quarter turn, in integers (the method of Payne and Hanek).
#pragma once

#include <lowp/lanes.hpp>

namespace lowp {

/// angle / (pi / 2) = whole + fraction, modulo 4, with |fraction| <= 1/2.
struct QuarterTurns {
  u32 whole;
  i64 fraction_q62; ///< times 2^62, and right to the last bit or two
};

/// For a finite angle of at least 0.5.
LOWP_INLINE QuarterTurns quarter_turns(float angle) {
  // 2 / pi, after 32 zero bits in front of the point.
  constexpr u64 kTwoOverPi[] = {0x00000000A2F9836E, 0x4E441529FC2757D1, 0xF534DDC0DB629599,
                                0x3C439041FE5163AB, 0xDEBBC561B7246E3A};
  // angle = m * 2^e. Bits of 2 / pi that weigh 2^(2 - e) or more only add whole turns, so take
  // the 96 that follow them.
  const u64 m = (as<u32>(angle) & 0x7FFFFFU) | 0x800000U;
  const u32 first_bit = (as<u32>(angle) >> 23) - 120;
  const auto word = [&](u32 k) LOWP_LAMBDA {
    return first_bit < 64 ? kTwoOverPi[k] : first_bit < 128 ? kTwoOverPi[k + 1] : kTwoOverPi[k + 2];
  };
  const u32 shift = first_bit % 64;
  const u64 high = word(0) << shift | word(1) >> 1 >> (63 - shift);
  const u64 low = word(1) << shift | word(2) >> 1 >> (63 - shift);
  const u64 turns_q62 = m * high + (m * (low >> 32) >> 32);
  const u64 whole = (turns_q62 + (u64{1} << 61)) >> 62;
  return {static_cast<u32>(whole), static_cast<i64>(turns_q62 - (whole << 62))};
}

} // namespace lowp
