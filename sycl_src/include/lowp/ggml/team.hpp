// A team quantizes whole blocks with one sub-block in each lane, which keeps ggml's order of
// summation. On a CPU it is the 16 lanes of one item; on a GPU, neighbouring items of a work-group.
//
//   member(lane)               the number of a lane's sub-block within its block
//   get_quad(address, words)   16 bytes for each lane, from address(lane)
//   exchange(v, f)             calls f(of), where of(j) is the v of the block's j-th sub-block
//   fold(v, start, f)          f over the values of the block's sub-blocks, in their order
//   store(encoded)             packs the blocks
#pragma once

#include <lowp/any_element.hpp>
#include <lowp/ggml/block.hpp>
#include <lowp/team.hpp>

namespace lowp::ggml {

/// A block whose sub-blocks have left their codes and scales in memory. `Members` items pack it.
template <class Codec, int Members> struct Staged {
  static constexpr int kSize = Codec::kSize;
  u8* block;
  const u32* words;
  const u32* sub_scales;
  u32 header;
  u32 member;

  /// Sixteen codes from the i-th on.
  LOWP_INLINE Quad codes(u32 i) const { return load<4>(words + i / 4); }

  /// Divides the calls f(0) to f(Count - 1) among the members.
  template <u32 Count, class F> LOWP_INLINE void share_out(F f) const {
    unrolled<(Count + Members - 1) / Members>([&](u32 round) LOWP_LAMBDA {
      if (round * Members + member < Count) {
        f(round * Members + member);
      }
    });
  }

  /// The words of the j-th sub-block.
  LOWP_INLINE const u32* words_of(u32 j) const { return words + j * (Codec::kSubSize / 4); }

  /// Has f(j, words_of(j)) called once for each sub-block.
  template <class F> LOWP_INLINE void for_each_sub(F f) const {
#pragma nounroll
    for (u32 j = member; j < Codec::kSubs; j += Members) {
      f(j, words_of(j));
    }
  }

  /// Only the last member calls f(): share_out gives that one the least to do.
  template <class F> LOWP_INLINE void once(F f) const {
    if (member == Members - 1) {
      f();
    }
  }

  LOWP_INLINE void pack() const {
    Codec::pack(*this);
    if constexpr (Codec::kHeaderAt != kNoField) {
      once([&]() LOWP_LAMBDA {
        write(block + Codec::kHeaderAt, static_cast<typename Codec::Header>(header));
      });
    }
  }
};

template <class Shape, class Codec> struct Team;

template <class Codec> struct Team<cpu, Codec> {
  using U = Lanes<u32, 16>;
  using F = Lanes<float, 16>;
  static constexpr int kSubs = Codec::kSubs, kBlocks = 16 / kSubs;
  u8* blocks;

  LOWP_INLINE static u32 member(int lane) { return lane % kSubs; }

  template <class Address> LOWP_INLINE static void get_quad(Address address, U (&words)[4]) {
    load_transposed(address, words);
  }

  LOWP_INLINE static void scatter_quad(u8* target, int stride, const U* words) {
    U rows[4] = {words[0], words[1], words[2], words[3]};
    transpose_quads(rows);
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

  template <class V> LOWP_INLINE static V from_member(V v, int j) {
    if constexpr (kBlocks == 16) {
      return v;
    } else if constexpr (kBlocks == 4) {
      const auto of = [&](int block) LOWP_LAMBDA { return Lanes<Lane<V>, 4>(v[4 * block + j]); };
      return concatenate(concatenate(of(0), of(1)), concatenate(of(2), of(3)));
    } else if constexpr (kBlocks == 2) {
      return concatenate(HalfOf<V>(v[j]), HalfOf<V>(v[8 + j]));
    } else {
      return V(v[j]);
    }
  }

  template <class V, class Use> LOWP_INLINE void exchange(V v, Use f) const {
    f([&](int j) LOWP_LAMBDA { return from_member(v, j); });
  }

  template <class V, class Combine> LOWP_INLINE V fold(V v, V start, Combine combine) const {
    unrolled<kSubs>([&](int j) LOWP_LAMBDA { start = combine(start, from_member(v, j)); });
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
                         sub_scales + first, encoded.header[first], 0}
            .pack();
      });
    }
  }
};

template <class Codec> struct Team<gpu, Codec> {
  using U = u32;
  using F = float;
  static constexpr int kSubs = Codec::kSubs;

  struct Local {
    u32 words[kMaxTeamGroup * Codec::kSubSize / 4];
    u32 values[kMaxTeamGroup];
  };

  u8* block;
  Local* local; ///< null if a block is one sub-block
  bool active;  ///< false past the last block: such an item stores nothing, but passes each barrier

  LOWP_INLINE static u32 member(int /*lane*/) { return local_id() % kSubs; }

  template <class Address> LOWP_INLINE static void get_quad(Address address, U (&words)[4]) {
    const Quad quad = load<4>(reinterpret_cast<const u32*>(address(0)));
    unrolled<4>([&](int k) LOWP_LAMBDA { words[k] = quad[k]; });
  }
  LOWP_INLINE void put_quad(int at, const U* words) const { write(block + at, load<4>(words)); }
  template <class T> LOWP_INLINE void put(int at, U v) const {
    write(block + at, static_cast<T>(v));
  }

  LOWP_INLINE static u32 leader() { return local_id() / Codec::kSubs * Codec::kSubs; }

  template <class V, class Use> LOWP_INLINE void exchange(V v, Use f) const {
    if constexpr (kSubs == 1) {
      f([&](int /*j*/) { return v; });
    } else {
      local->values[local_id()] = as<u32>(v);
      barrier();
      // Unless it is volatile, PoCL repeats a load after later barriers instead of keeping its
      // value.
      const volatile u32* values = local->values + leader();
      f([&](int j) LOWP_LAMBDA { return as<V>(u32{values[j]}); });
      barrier();
    }
  }

  template <class V, class Combine> LOWP_INLINE V fold(V v, V start, Combine combine) const {
    if constexpr (Codec::kSubs == 1) {
      return combine(start, v);
    } else {
      local->values[local_id()] = as<u32>(v);
      barrier();
      unrolled<kSubs>(
          [&](u32 j) LOWP_LAMBDA { start = combine(start, as<V>(local->values[leader() + j])); });
      barrier();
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
      unrolled<kWords>(
          [&](int k) LOWP_LAMBDA { local->words[local_id() * kWords + k] = encoded.words[k]; });
      local->values[local_id()] = encoded.sub_scale;
      barrier();
      if (active) {
        Staged<Codec, Codec::kSubs>{block, local->words + leader() * kWords,
                                    local->values + leader(), encoded.header, member(0)}
            .pack();
      }
    }
  }
};

/// Reads a sub-block into each lane, from the element index(lane) of `source` on.
template <class Team, int Size, class Element, class F, class Index>
LOWP_INLINE void read_values(const u8* source, Element element, F (&x)[Size], Index index) {
  with_element(element, [&]<class E>(E e) LOWP_LAMBDA {
    constexpr int kWidth = sizeof(typename E::Bits);
    const u8* starts[lane_count<F>];
    unrolled<lane_count<F>>([&](int k) LOWP_LAMBDA { starts[k] = source + index(k) * kWidth; });
    unrolled<Size * kWidth / 16>([&](int q) LOWP_LAMBDA {
      typename Team::U words[4];
      Team::get_quad([&](int k) LOWP_LAMBDA { return starts[k] + 16 * q; }, words);
      unrolled<4>([&](int k) LOWP_LAMBDA {
        if constexpr (kWidth == 4) {
          x[4 * q + k] = e.decode(words[k]);
        } else {
          x[8 * q + 2 * k] = e.decode(words[k] & 0xFFFFU);
          x[8 * q + 2 * k + 1] = e.decode(words[k] >> 16);
        }
      });
    });
  });
}

/// The sum of term(0) to term(Size - 1) of every sub-block, added one by one in the block's order.
/// In round j, every lane goes on from the sum so far, and the j-th sub-block's result is kept.
template <int Size, class Team, class Term>
LOWP_INLINE typename Team::F sum_over_block(const Team& team, Term term) {
  typename Team::F sum(0);
#pragma nounroll
  for (int j = 0; j < Team::kSubs; ++j) {
    unrolled<Size>([&](int i) LOWP_LAMBDA { sum += term(i); });
    team.exchange(sum, [&](auto of) LOWP_LAMBDA { sum = of(j); });
  }
  return sum;
}

/// Gives every lane the `v` of each sub-block of its block.
template <class Team, class V>
LOWP_INLINE void collect(const Team& team, V v, V (&all)[Team::kSubs]) {
  team.exchange(v, [&](auto of) LOWP_LAMBDA {
    unrolled<Team::kSubs>([&](int j) LOWP_LAMBDA { all[j] = of(j); });
  });
}

/// Each lane's member(lane).
template <class Team> LOWP_INLINE typename Team::U members() {
  return generate<typename Team::U>([](int lane) { return Team::member(lane); });
}

/// all[j] in each lane, which has its own j.
template <class V, int Count, class U> LOWP_INLINE V choose(const V (&all)[Count], U j) {
  V chosen = all[0];
  unrolled<Count>([&](u32 k) LOWP_LAMBDA { chosen = j == k ? all[k] : chosen; });
  return chosen;
}

} // namespace lowp::ggml
