// A team quantizes whole blocks with one sub-block in each lane, which keeps ggml's order of
// summation. On a CPU it is the 16 lanes of one item; on a GPU, neighbouring items of a work-group.
//
//   get_quad(source, stride, words)   16 bytes for each lane, `stride` bytes from lane to lane
//   fold(v, start, f)                 f over the values of the block's sub-blocks, in their order
//   store(encoded)                    packs the blocks
#pragma once

#include <lowp/ggml/block.hpp>

namespace lowp::ggml {

/// A block whose sub-blocks have left their codes and scales in memory. `Members` items pack it.
template <class Codec, int Members> struct Staged {
  static constexpr int kSize = Codec::kSize;
  u8* block;
  const u32* words;
  const u32* sub_scales;
  u32 member;

  /// Sixteen codes from the i-th on.
  LOWP_INLINE Quad codes(u32 i) const { return load<4>(words + i / 4); }

  /// Has f(0) to f(Count - 1) called once each.
  template <u32 Count, class F> LOWP_INLINE void share_out(F f) const {
    unrolled<(Count + Members - 1) / Members>([&](u32 round) LOWP_LAMBDA {
      if (round * Members + member < Count) {
        f(round * Members + member);
      }
    });
  }

  /// Has f() called once, by the last member, which has the least to do.
  template <class F> LOWP_INLINE void once(F f) const {
    if (member == Members - 1) {
      f();
    }
  }

  LOWP_INLINE void pack(u32 header) const {
    Codec::pack(*this);
    once([&]() LOWP_LAMBDA {
      write(block + Codec::kHeaderAt, static_cast<typename Codec::Header>(header));
    });
  }
};

template <class Shape, class Codec> struct Team;

template <class Codec> struct Team<cpu, Codec> {
  using U = Lanes<u32, 16>;
  using F = Lanes<float, 16>;
  static constexpr int kBlocks = 16 / Codec::kSubs;
  u8* blocks;

  /// Transposes each of the four 4 x 4 matrices. These shuffles stay within 128 bits, so each is
  /// one instruction with AVX-512 and two with AVX2.
  LOWP_INLINE static void transpose(U (&v)[4]) {
#define LOWP_PICK(a, b, i, j, k, l)                                                                \
  __builtin_shufflevector(a, b, i, j, k, l, i + 4, j + 4, k + 4, l + 4, i + 8, j + 8, k + 8,       \
                          l + 8, i + 12, j + 12, k + 12, l + 12)
    const U low01 = LOWP_PICK(v[0], v[1], 0, 16, 1, 17);
    const U high01 = LOWP_PICK(v[0], v[1], 2, 18, 3, 19);
    const U low23 = LOWP_PICK(v[2], v[3], 0, 16, 1, 17);
    const U high23 = LOWP_PICK(v[2], v[3], 2, 18, 3, 19);
    v[0] = LOWP_PICK(low01, low23, 0, 1, 16, 17);
    v[1] = LOWP_PICK(low01, low23, 2, 3, 18, 19);
    v[2] = LOWP_PICK(high01, high23, 0, 1, 16, 17);
    v[3] = LOWP_PICK(high01, high23, 2, 3, 18, 19);
#undef LOWP_PICK
  }

  LOWP_INLINE static void get_quad(const u8* source, int stride, U (&words)[4]) {
    unrolled<4>([&](int k) LOWP_LAMBDA {
      const auto row = [&](int j) LOWP_LAMBDA { return read<Quad>(source + (k + j) * stride); };
      words[k] = concatenate(concatenate(row(0), row(4)), concatenate(row(8), row(12)));
    });
    transpose(words);
  }

  LOWP_INLINE static void scatter_quad(u8* target, int stride, const U* words) {
    U rows[4] = {words[0], words[1], words[2], words[3]};
    transpose(rows);
    unrolled<4>([&](int k) LOWP_LAMBDA {
      write<Quad>(target + k * stride, rows[k].lo.lo);
      write<Quad>(target + (k + 4) * stride, rows[k].lo.hi);
      write<Quad>(target + (k + 8) * stride, rows[k].hi.lo);
      write<Quad>(target + (k + 12) * stride, rows[k].hi.hi);
    });
  }

  LOWP_INLINE void put_quad(int at, const U* words) const {
    scatter_quad(blocks + at, Codec::kBytes, words);
  }

  template <class T> LOWP_INLINE void put(int at, U v) const {
    unrolled<16>([&](int k)
                     LOWP_LAMBDA { write(blocks + k * Codec::kBytes + at, static_cast<T>(v[k])); });
  }

  template <class V, class Combine> LOWP_INLINE V fold(V v, V start, Combine combine) const {
    unrolled<Codec::kSubs>([&](int j) LOWP_LAMBDA {
      if constexpr (kBlocks == 16) {
        start = combine(start, v);
      } else if constexpr (kBlocks == 2) {
        using Half = Lanes<Lane<V>, 8>;
        start = combine(start, concatenate(Half(v[j]), Half(v[8 + j])));
      } else {
        start = combine(start, V(v[j]));
      }
    });
    return start;
  }

  LOWP_INLINE void store(const Encoded<U, Codec::kSubSize>& encoded) const {
    if constexpr (Codec::kSubs == 1) {
      put<typename Codec::Header>(Codec::kHeaderAt, encoded.header);
      Codec::pack(*this, encoded);
    } else {
      u32 words[4 * Codec::kSubSize];
      u32 sub_scales[16];
      unrolled<Codec::kSubSize / 16>([&](int k) LOWP_LAMBDA {
        scatter_quad(reinterpret_cast<u8*>(words + 4 * k), Codec::kSubSize, encoded.words + 4 * k);
      });
      lowp::store(sub_scales, encoded.sub_scale);
      unrolled<kBlocks>([&](int b) LOWP_LAMBDA {
        const int first = b * Codec::kSubs;
        Staged<Codec, 1>{blocks + b * Codec::kBytes, words + b * Codec::kSize / 4,
                         sub_scales + first, 0}
            .pack(encoded.header[first]);
      });
    }
  }
};

/// The largest work-group of a quantize kernel; the smallest is the sub-blocks of one block.
inline constexpr int kMaxGroup = 256;

template <class Codec> struct Team<gpu, Codec> {
  using U = u32;
  using F = float;

  struct Local {
    u32 words[kMaxGroup * Codec::kSubSize / 4];
    u32 values[kMaxGroup];
  };

  u8* block;
  Local* local; ///< null if a block is one sub-block
  bool active;  ///< an item past the end still meets every barrier

  LOWP_INLINE static void get_quad(const u8* source, int /*stride*/, U (&words)[4]) {
    const Quad quad = load<4>(reinterpret_cast<const u32*>(source));
    unrolled<4>([&](int k) LOWP_LAMBDA { words[k] = quad[k]; });
  }
  LOWP_INLINE void put_quad(int at, const U* words) const { write(block + at, load<4>(words)); }
  template <class T> LOWP_INLINE void put(int at, U v) const {
    write(block + at, static_cast<T>(v));
  }

  LOWP_INLINE static u32 place() { return static_cast<u32>(this_item().get_local_id(0)); }
  LOWP_INLINE static u32 leader() { return place() / Codec::kSubs * Codec::kSubs; }
  LOWP_INLINE static void meet() { sycl::group_barrier(this_item().get_group()); }

  template <class V, class Combine> LOWP_INLINE V fold(V v, V start, Combine combine) const {
    if constexpr (Codec::kSubs == 1) {
      return combine(start, v);
    } else {
      local->values[place()] = as<u32>(v);
      meet();
      unrolled<Codec::kSubs>(
          [&](int j) LOWP_LAMBDA { start = combine(start, as<V>(local->values[leader() + j])); });
      meet();
      return start;
    }
  }

  LOWP_INLINE void store(const Encoded<U, Codec::kSubSize>& encoded) const {
    if constexpr (Codec::kSubs == 1) {
      if (active) {
        put<typename Codec::Header>(Codec::kHeaderAt, encoded.header);
        Codec::pack(*this, encoded);
      }
    } else {
      constexpr int kWords = Codec::kSubSize / 4;
      unrolled<kWords>([&](int k)
                           LOWP_LAMBDA { local->words[place() * kWords + k] = encoded.words[k]; });
      local->values[place()] = encoded.sub_scale;
      meet();
      if (active) {
        Staged<Codec, Codec::kSubs>{block, local->words + leader() * kWords,
                                    local->values + leader(), place() - leader()}
            .pack(encoded.header);
      }
    }
  }
};

} // namespace lowp::ggml
