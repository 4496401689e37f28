// Codes of 4, 6, 8 or 16 bits as one stream of bits, the first code in the lowest bits.
#pragma once

#include <lowp/spans.hpp>

namespace lowp::quant {

/// A span must start on a byte. If it ends inside one, a store clears the rest of that byte.
/// `width` is the bits in a code.
struct Packed {
  u8* bytes;
  int width;

  /// The codes from `index` up to the first one that starts on a byte.
  LOWP_INLINE u32 codes_to_boundary(u32 index) const {
    return -index & (width == 4 ? 1U : width == 6 ? 3U : 0U);
  }

  /// One code, which may start inside a byte.
  LOWP_INLINE u32 code(u32 index) const {
    const u32 bit = index % 4 * width;
    const u8* p = bytes + index / 4 * (width / 2) + bit / 8;
    const u32 pair = bit % 8 + width > 8 ? p[0] | p[1] << 8 : p[0];
    return (pair >> bit % 8) & ((1U << width) - 1);
  }

  template <int N, Access A> LOWP_INLINE Lanes<u32, N> load(Span<N, A> span) const {
    if (width == 8) {
      return get(bytes, span);
    }
    if (width == 4) {
      const auto pairs = get(bytes, nibble_bytes(span));
      return to<u32>(__builtin_bit_cast(Lanes<u16, N>, (pairs | (pairs << 12)) & 0x000F000FU));
    }
    if (width == 16) {
      return get(reinterpret_cast<const u16*>(bytes), span);
    }
    using Bytes = Lanes<u8, N>;
    Bytes dense;
    if constexpr (Span<N, A>::is_whole) {
      const u8* p = bytes + span.column / 4 * 3;
      const Lanes<u32, 4> words = {read<u32>(p), read<u32>(p + 4), read<u32>(p + 8), 0};
      dense = __builtin_bit_cast(Bytes, words);
    } else {
      dense = to<u8>(get(bytes, sextet_bytes(span)));
    }
    const auto w = __builtin_bit_cast(
        Lanes<u32, N / 4>, generate<Bytes>([&](int k) { return dense[k / 4 * 3 + k % 4]; }));
    const auto spread =
        (w & 0x3FU) | ((w << 2) & 0x3F00U) | ((w << 4) & 0x3F0000U) | ((w << 6) & 0x3F000000U);
    return to<u32>(__builtin_bit_cast(Bytes, spread));
  }

  template <int N, Access A> LOWP_INLINE void store(Span<N, A> span, Lanes<u32, N> codes) const {
    if (width == 16) {
      put(reinterpret_cast<u16*>(bytes), span, codes);
    } else if (width == 8 && !Span<N, A>::is_in_words) {
      put(bytes, span, codes);
    } else {
      store(span, in_words(to<u8>(codes)));
    }
  }

  /// For codes of 8 bits or fewer, which come in a byte each.
  template <int N, Access A> LOWP_INLINE void store(Span<N, A> span, InWords<N / 4> codes) const {
    using Bytes = Lanes<u8, N>;
    auto w = codes.words;
    if constexpr (Span<N, A>::is_in_words) {
      if (width == 8) {
        put(bytes, span, codes);
        return;
      }
    }
    if constexpr (!Span<N, A>::is_whole) {
      w &= generate<decltype(w)>([&](int k) LOWP_LAMBDA {
        const int left = lowp::max(span.count - 4 * k, 0);
        return left >= 4 ? ~0U : ~(~0U << 8 * left);
      });
    }
    if (width == 4) {
      w &= 0x0F0F0F0FU;
      w |= w >> 4;
      if constexpr (Span<N, A>::is_in_words) {
        w &= 0x00FF00FFU;
        w |= w >> 8;
        put(bytes, nibble_bytes(span), InWords<1>{(w[0] & 0xFFFFU) | w[1] << 16});
      } else {
        put(bytes, nibble_bytes(span), __builtin_bit_cast(Lanes<u16, N / 2>, w));
      }
      return;
    }
    const auto triples = __builtin_bit_cast(
        Bytes, (w & 0x3FU) | ((w >> 2) & 0xFC0U) | ((w >> 4) & 0x3F000U) | ((w >> 6) & 0xFC0000U));
    const auto dense = generate<Bytes>([&](int k) { return triples[(k / 3 * 4 + k % 3) % N]; });
    if constexpr (Span<N, A>::is_whole) {
      u8* p = bytes + span.column / 4 * 3;
      lowp::store(p, Lanes<u8, 8>(dense.lo));
      lowp::store(p + 8, Lanes<u8, 4>(dense.hi.lo));
    } else {
      put(bytes, sextet_bytes(span), dense);
    }
  }

private:
  template <int N, Access A> LOWP_INLINE static auto nibble_bytes(Span<N, A> span) {
    constexpr Access kAccess = A == Access::streamed ? Access::whole : A;
    return Span<N / 2, kAccess>{0, span.column / 2, (span.count + 1) / 2};
  }

  template <int N, Access A> LOWP_INLINE static Span<N, A> sextet_bytes(Span<N, A> span) {
    return {0, span.column / 4 * 3, lowp::min((span.count * 3 + 3) / 4, N / 4 * 3)};
  }
};

} // namespace lowp::quant
