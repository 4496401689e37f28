// Element types of kernels. Each turns stored codes into float32 lanes and back.
//
//   Bits                       the unsigned type in memory
//   T(word)                    takes Format::unpack's argument; only Byte reads it
//   format(), nan_code()
//   decode(codes)              lanes of u32 to lanes of float, exactly
//   encode_number(x)           lanes of float to lanes of u32, to nearest even; no NaN in x
//
// lowp::encode(element, x) also takes NaN.
#pragma once

#include <lowp/convert.hpp>
#include <lowp/gpu_convert.hpp>

namespace lowp {

struct Float32 {
  using Bits = u32;
  constexpr explicit Float32(u32 /*word*/ = 0) {}
  static constexpr Format format() { return formats::float32; }
  static constexpr u32 nan_code() { return format().nan_code(); }
  template <class U> LOWP_INLINE static auto decode(U codes) { return as<float>(codes); }
  template <class F> LOWP_INLINE static auto encode_number(F x) { return as<u32>(x); }
};

/// float16 by the hardware's conversions. A module that uses it needs the fp16 aspect.
struct Half {
  using Bits = u16;
  constexpr explicit Half(u32 /*word*/ = 0) {}
  static constexpr Format format() { return formats::float16; }
  static constexpr u32 nan_code() { return format().nan_code(); }
  // _Float16 is what sycl::half holds on a device, and unlike sycl::half it can form lanes.
  template <class U> LOWP_INLINE static auto decode(U codes) {
    return to<float>(as<_Float16>(to<u16>(codes)));
  }
  /// GPU: both values of each word. Unpacking the codes first would double the instructions.
  template <class W> LOWP_INLINE static auto decode_words(W words) {
    return generate<Lanes<float, 2 * lane_count<W>>>([&](int k) LOWP_LAMBDA {
      return to<float>(_Float16{__builtin_bit_cast(Lanes<_Float16, 2>, lane(words, k / 2))[k % 2]});
    });
  }
  template <class F> LOWP_INLINE static auto encode_number(F x) {
    return to<u32>(as<u16>(to<_Float16>(x)));
  }
};

/// float16 with no use of hardware half, and the same bits as Half.
struct SoftHalf {
  using Bits = u16;
  constexpr explicit SoftHalf(u32 /*word*/ = 0) {}
  static constexpr Format format() { return formats::float16; }
  static constexpr u32 nan_code() { return format().nan_code(); }
  template <class U> LOWP_INLINE static auto decode(U codes) {
    if constexpr (lane_count<U> > 1) {
      // Read with a leading one and doubled, a subnormal is too large by 2^-14. For each value, the
      // smaller of the two corrections is the right one.
      const U magnitude = (codes & 0x7FFFU) << 13;
      const auto doubled = as<float>(magnitude + (113U << 23));
      const U finite = as<u32>(lowp::min(doubled * 0.5F, doubled - 0x1p-14F));
      const U top = magnitude > 0x7C00U << 13 ? U(kQuietNanBits) : U(kInfinityBits);
      return as<float>((magnitude < 0x7C00U << 13 ? finite : top) | (codes << 16 & kSignBit));
    } else {
      constexpr SubnormalWidener kWidener(format());
      const float value = kWidener.small(codes << 16) * kWidener.rebias;
      return lowp::fabs(value) < 0x1p16F ? value : as<float>(as<u32>(value) | kInfinityBits);
    }
  }
  template <class F> LOWP_INLINE static auto encode_number(F x) {
    if constexpr (lane_count<F> > 1) {
      return narrow_number(x, format());
    } else {
      return (ShortRounder(format()).magnitude(x) & 0x7FFFU) | (as<u32>(x) >> 16 & 0x8000U);
    }
  }
};

/// bfloat16 is the upper half of a float32.
struct BFloat16 {
  using Bits = u16;
  constexpr explicit BFloat16(u32 /*word*/ = 0) {}
  static constexpr Format format() { return formats::bfloat16; }
  static constexpr u32 nan_code() { return format().nan_code(); }
  template <class U> LOWP_INLINE static auto decode(U codes) { return as<float>(codes << 16); }
  /// The code in the upper half of a word.
  template <class F> LOWP_INLINE static auto rounded(F x) {
    const auto bits = as<u32>(x);
    return bits + 0x7FFFU + ((bits >> 16) & 1U);
  }
  template <class F> LOWP_INLINE static auto encode_number(F x) { return rounded(x) >> 16; }
};

/// Any signed float format of 8 bits or fewer, described at run time.
class Byte {
public:
  using Bits = u8;
  LOWP_INLINE constexpr explicit Byte(u32 word)
      : format_(Format::unpack(word)), converter_(format_), nan_code_(format_.nan_code()) {}
  constexpr Format format() const { return format_; }
  constexpr u32 nan_code() const { return nan_code_; }
  template <class U> LOWP_INLINE auto decode(U codes) const { return converter_.widen(codes); }
  template <class F> LOWP_INLINE auto encode_number(F x) const {
    return converter_.narrow_number(x);
  }

private:
  Format format_;
  Converter converter_;
  u32 nan_code_;
};

/// The codes nearest to `x`. Every NaN becomes the format's positive NaN.
template <class Element, class F> LOWP_INLINE Like<u32, F> encode(const Element& element, F x) {
  return x != x ? Like<u32, F>(element.nan_code()) : element.encode_number(x);
}

} // namespace lowp

// Calls M(..., tag, Element) for each element type. The tag is its part of a kernel's name.
#define LOWP_FOR_16_BIT(M, ...)                                                                    \
  M(__VA_ARGS__, f16, lowp::Half)                                                                  \
  M(__VA_ARGS__, soft16, lowp::SoftHalf) M(__VA_ARGS__, bf16, lowp::BFloat16)
#define LOWP_FOR_NARROW(M, ...) LOWP_FOR_16_BIT(M, __VA_ARGS__) M(__VA_ARGS__, byte, lowp::Byte)
#define LOWP_FOR_ELEMENTS(M, ...) M(__VA_ARGS__, f32, lowp::Float32) LOWP_FOR_NARROW(M, __VA_ARGS__)
// Calls M(..., tag, Element) for each type that is quantized from and dequantized to.
#define LOWP_FOR_VALUES(M, ...) M(__VA_ARGS__, f32, lowp::Float32) LOWP_FOR_16_BIT(M, __VA_ARGS__)
