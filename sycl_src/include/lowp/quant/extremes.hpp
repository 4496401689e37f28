// The largest magnitudes above and below zero, from which scales are computed.
//
// They are kept as bits: integer order is then that of the magnitudes, with infinity and NaN last.
#pragma once

#include <lowp/quant/walk.hpp>
#include <lowp/reader.hpp>
#include <lowp/team.hpp>

namespace lowp::quant {

/// For a symmetric scale, `above` covers both signs and `below` is 0.
template <class U> struct Extremes {
  U above;
  U below;
};

template <class U> class ExtremesFinder {
public:
  LOWP_INLINE explicit ExtremesFinder(bool symmetric) : symmetric_(symmetric) {}

  LOWP_INLINE void add(Like<float, U> x) {
    highest_ = lowp::max(highest_, as<i32>(x));
    lowest_ = lowp::max(lowest_, as<u32>(x));
  }

  /// For a finder of one lane.
  template <class V> LOWP_INLINE void add_each(V x) {
    unrolled<lane_count<V>>([&](int k) LOWP_LAMBDA { add(x[k]); });
  }

  LOWP_INLINE Extremes<U> lanes() const {
    const U above = as<u32>(highest_);
    const U below = lowest_ & ~kSignBit;
    return symmetric_ ? Extremes<U>{lowp::max(above, below), 0} : Extremes<U>{above, below};
  }

private:
  Like<i32, U> highest_ = 0;
  U lowest_ = kSignBit;
  bool symmetric_;
};

/// CPU: lane k of the result is the largest lane of v[k]. Each step halves two vectors into one.
template <int Count = 16> LOWP_INLINE Lanes<u32, 16> largest_of_each(const Lanes<u32, 16>* v) {
  if constexpr (Count == 1) {
    return *v;
  } else {
    const auto a = largest_of_each<Count / 2>(v);
    const auto b = largest_of_each<Count / 2>(v + Count / 2);
    return lowp::max(
        __builtin_shufflevector(a, b, 0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30),
        __builtin_shufflevector(a, b, 1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31));
  }
}

/// The extremes of all lanes of a team, for each of its items. The whole work-group must call this.
template <class Shape, class U>
LOWP_INLINE Extremes<u32> across_team(Extremes<U> lanes, u32 team, bool symmetric) {
  Extremes<u32> own{fold(lanes.above, Max()), fold(lanes.below, Max())};
  if constexpr (!is_cpu<Shape>) {
    auto& slots = *local_memory<TeamSlots>();
    if (team > 1) {
      own.above = fold_team(slots, team, own.above, Max());
      if (!symmetric) {
        own.below = fold_team(slots, team, own.below, Max());
      }
    }
  }
  return own;
}

/// Raises the extremes in `above` and `below`, one of each for a scale, to those of the tile.
template <class Shape, class Element>
LOWP_INLINE void find_extremes(Tile tile, u32 team, u32 steps, u32* above, u32* below,
                               const typename Element::Bits* x, bool symmetric) {
  using U = Lanes<u32, kLanes<Shape>>;
  const Walk<Shape> walk(tile, team, steps);
  ExtremesFinder<U> finder(symmetric);
  walk.for_each([&](auto span) LOWP_LAMBDA { finder.add(flat_reader<Element>(x).read(span)); });

  const Extremes<u32> run = across_team<Shape>(finder.lanes(), team, symmetric);
  const auto merge = [&](u32* slots, U lanes, u32 of_run) LOWP_LAMBDA {
    if (!tile.by_column) {
      if ((item_id() & (team - 1)) == 0) {
        atomic_raise(slots[walk.scale], of_run);
      }
    } else if (tile.block <= steps) {
      // No other item of this launch has these scales.
      with_span<Shape>(walk.scale, walk.width, [&](auto span) LOWP_LAMBDA {
        put(slots, span, lowp::max(get(slots, span), lanes));
      });
    } else {
#pragma unroll
      for (u32 k = 0; k < kLanes<Shape>; ++k) {
        if (k < walk.width) {
          atomic_raise(slots[walk.scale + k], lanes[k]);
        }
      }
    }
  };
  if (walk.active) {
    merge(above, finder.lanes().above, run.above);
    if (!symmetric) {
      merge(below, finder.lanes().below, run.below);
    }
  }
}

} // namespace lowp::quant
