// The element type as an argument, for kernels whose time goes elsewhere: one module serves all.
#pragma once

#include <lowp/element.hpp>

namespace lowp::ggml {

/// Made from Format::unpack's argument, like the element types.
struct AnyElement {
  Format format;
  constexpr explicit AnyElement(u32 word) : format(Format::unpack(word)) {}
};

/// Calls f with the element type that `element` is or names.
template <class Element, class F> LOWP_INLINE void with_element(Element element, F f) {
  if constexpr (!std::is_same_v<Element, AnyElement>) {
    f(element);
  } else if (element.format.width() == 32) {
    f(Float32());
  } else if (element.format.exponent_bits == formats::float16.exponent_bits) {
    f(SoftHalf());
  } else {
    f(BFloat16());
  }
}

template <class Element> LOWP_INLINE u32 element_bytes(Element element) {
  u32 bytes = 0;
  with_element(element, [&]<class E>(E) LOWP_LAMBDA { bytes = sizeof(typename E::Bits); });
  return bytes;
}

} // namespace lowp::ggml
