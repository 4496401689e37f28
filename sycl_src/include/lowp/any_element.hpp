// Element types that are chosen at run time, so that one module serves several of them.
#pragma once

#include <lowp/element.hpp>

namespace lowp {

/// Whichever of `Elements` has the format `word`, which is Format::unpack's argument.
template <class... Elements> struct OneOf {
  u32 word;
  constexpr explicit OneOf(u32 word) : word(word) {}
};

/// The types that are quantized from and dequantized to. It needs no hardware half.
using AnyValue = OneOf<Float32, SoftHalf, BFloat16>;

/// Returns f(element), so that a caller need not know whether its element type is a OneOf.
template <class Element, class F> LOWP_INLINE auto with_element(Element element, F f) {
  return f(element);
}

/// Returns f(the element type that `choice` names). The last type is taken without a test.
template <class First, class... Rest, class F>
LOWP_INLINE auto with_element(OneOf<First, Rest...> choice, F f) {
  if constexpr (sizeof...(Rest) > 0) {
    const Format format = Format::unpack(choice.word);
    // No two of the wider types have as many mantissa bits.
    if (std::is_same_v<First, Byte>
            ? format.width() > 8
            : format.mantissa_bits != First(choice.word).format().mantissa_bits) {
      return with_element(OneOf<Rest...>(choice.word), f);
    }
  }
  return f(First(choice.word));
}

template <class Element> LOWP_INLINE u32 element_bytes(Element element) {
  return with_element(element,
                      []<class E>(E) LOWP_LAMBDA { return u32{sizeof(typename E::Bits)}; });
}

/// Calls f with a value of the unsigned type of 1, 2 or 4 bytes, for code that only moves bits.
template <class F> LOWP_INLINE void with_bits(u32 bytes, F f) {
  if (bytes == 1) {
    f(u8{});
  } else if (bytes == 2) {
    f(u16{});
  } else {
    f(u32{});
  }
}

} // namespace lowp
