// Finds the point of a grid that stands for a group of 8 or 4 values. Rounding each value gives a
// pattern. If the grid lacks that pattern, the nearest of its neighbours is taken.
//
// A pattern or point is a word with the odd number 2 * level + 1 of each value in a nibble.
//
// lowp_sycl/quant/ggml/grids.py makes the table. It starts with an entry for each pattern, which is
// found by reading the levels as digits. The low kNeighbourCountBits bits of an entry count its
// neighbours, and the others are the index of the first of them in the table. A list of neighbours
// is in ggml's order, and repeats its last point up to a multiple of kNeighbourLanes. A pattern
// that is on the grid has the count 0, under its code.
#pragma once

#include <lowp/ggml/search.hpp>

namespace lowp::ggml {

/// Lane k of a variable, for a k that is known only at run time.
template <class V> LOWP_INLINE Lane<V>& lane_at(V& v, u32 k) {
  return reinterpret_cast<Lane<V>*>(&v)[k];
}
template <class V> LOWP_INLINE Lane<V> lane_at(const V& v, u32 k) {
  return reinterpret_cast<const Lane<V>*>(&v)[k];
}

/// Calls f(k) for each lane k in which a comparison holds.
template <class Mask, class F> LOWP_INLINE void for_lanes_in(Mask mask, F f) {
  if constexpr (lane_count<Mask> == 1) {
    if (mask) {
      f(0U);
    }
  } else {
    using U = Like<u32, Mask>;
    u32 bits = fold(mask ? U(1) << lane_numbers<U>() : U(0), [](auto a, auto b) { return a | b; });
#pragma nounroll
    for (; bits != 0; bits &= bits - 1) {
      f(static_cast<u32>(__builtin_ctz(bits)));
    }
  }
}

/// The odd number of the i-th value of a pattern.
template <class U> LOWP_INLINE Like<float, U> odd_at(U pattern, int i) {
  return to<float>(as<i32>((pattern >> (4 * i)) & 15U));
}

/// The patterns of `Size` values with `Levels` levels each.
template <int Size, int Levels> struct Patterns {
  static constexpr int kSize = Size, kLevels = Levels;
  /// Every level is 0. In all grids, this point has the code 0.
  static constexpr u32 kLowest = 0x11111111U >> (32 - 4 * Size);

  template <class Level> LOWP_INLINE static auto from_levels(Level level) {
    auto twice = as<u32>(level(0)) << 1;
    unrolled<Size - 1>([&](int i) LOWP_LAMBDA { twice |= as<u32>(level(i + 1)) << (4 * i + 5); });
    return twice | kLowest;
  }

  /// The index of a pattern's entry in the table.
  template <class U> LOWP_INLINE static U number(U pattern) {
    const U twos = ((pattern >> 1) & 0x07070707U) + ((pattern >> 5) & 0x07070707U) * Levels;
    const U fours = (twos & 0x00FF00FFU) + ((twos >> 8) & 0x00FF00FFU) * (Levels * Levels);
    return Size == 4 ? fours
                     : (fours & 0xFFFFU) + (fours >> 16) * (Levels * Levels * Levels * Levels);
  }

  /// The codes of points that are on the grid.
  template <class U> LOWP_INLINE static U code(const u32* table, U point) {
    const U numbers = number(point);
    return generate<U>([&](int k) LOWP_LAMBDA { return table[lane(numbers, k)]; }) >>
           kNeighbourCountBits;
  }
};

/// A group of values in each lane, whose distance from a point is the sum of
/// weight * (scale * value(odd number) - x)^2.
template <class F> struct Group {
  const F* x;
  const F* weight;
  F scale;
};

/// The neighbours of one lane's pattern. A CPU measures eight of them at a time.
template <class Patterns, class F> struct Neighbours {
  static constexpr int N = lane_count<F> == 1 ? 1 : kNeighbourLanes;
  using Points = Lanes<u32, N>;
  using Floats = Lanes<float, N>;
  const u32* points;
  u32 count;

  LOWP_INLINE Neighbours(const u32* table, u32 entry)
      : points(table + (entry >> kNeighbourCountBits)),
        count(entry & ((1U << kNeighbourCountBits) - 1)) {}

  /// The place of the first neighbour at the least distance from lane `k` of `group`. It also calls
  /// note(place, distances, sums of weight * value^2) for each N neighbours.
  template <class Value, class Note>
  LOWP_INLINE u32 nearest(const Group<F>& group, u32 k, Value value, Note note) const {
    const float scale = lane_at(group.scale, k);
    // As unsigned integers, distances keep their order, and NaN comes last.
    Points least(~0U);
    Points places(0);
#pragma nounroll
    for (u32 place = 0; place < count; place += N) {
      const Points some = load<N>(points + place);
      Floats distance(-0.0F);
      Floats energy(-0.0F);
      unrolled<Patterns::kSize>([&](int i) LOWP_LAMBDA {
        const Floats q = value(odd_at(some, i));
        const float weight = lane_at(group.weight[i], k);
        const Floats miss = scale * q - lane_at(group.x[i], k);
        distance += weight * miss * miss;
        energy = lowp::fma(weight * q, q, energy);
      });
      note(place, distance, energy);
      places = as<u32>(distance) < least ? lane_numbers<Points>() + place : places;
      least = lowp::min(least, as<u32>(distance));
    }
    return fold(least == fold(least, Min()) ? places : Points(~0U), Min());
  }

  template <class Value>
  LOWP_INLINE u32 nearest_point(const Group<F>& group, u32 k, Value value) const {
    return points[nearest(group, k, value, [](u32, Floats, Floats) {})];
  }

  /// The nearest point, which also stays the nearest as the scale shrinks to just above `floor`, or
  /// by half if that is sooner.
  struct Lasting {
    u32 point;
    float floor;
  };

  /// For values that are the odd numbers themselves.
  ///
  /// Let another point be further than the nearest by G at the scale s, and have an energy that is
  /// larger by E. At the scale t it is further by (t / s) (G - s (s - t) E). A computed distance is
  /// within 2^-20 M of the true one, where M bounds the sum of weight * (s * odd + |x|)^2. With
  /// `margin` at least 2^-16 M, ggml's comparison therefore keeps the nearest point for all t in
  /// [s / 2, s] with s (s - t) E < G - margin, whatever the roundings there and here.
  LOWP_INLINE Lasting lasting_point(const Group<F>& group, u32 k, float margin) const {
    const auto itself = [](Floats odd) { return odd; };
    if constexpr (N == 1) {
      // On a GPU, some item of a sub-group would search in every trial, and the rest would wait.
      return {nearest_point(group, k, itself), kInfinity};
    } else {
      alignas(32) float distances[kMaxNeighbours];
      alignas(32) float energies[kMaxNeighbours];
      const u32 best = nearest(group, k, itself, [&](u32 place, Floats d, Floats e) LOWP_LAMBDA {
        store(distances + place, d);
        store(energies + place, e);
      });
      const u32 point = points[best];
      const float reach = distances[best] + margin;
      Floats rate(0); // the largest E / (G - margin)
#pragma nounroll
      for (u32 place = 0; place < count; place += N) {
        const Floats lead = load<N>(distances + place) - reach;
        const Floats gain = load<N>(energies + place) - energies[best];
        const Floats own = lead > 0.0F ? gain / lead : Floats(kInfinity);
        rate = lowp::max(rate, load<N>(points + place) != point ? own : Floats(0));
      }
      const float scale = lane_at(group.scale, k);
      return {point, scale - 1.0F / (fold(rate, Max()) * scale)};
    }
  }
};

} // namespace lowp::ggml
