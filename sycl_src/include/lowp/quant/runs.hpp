// Quantizes runs in one kernel. A first pass over a run finds its scale, and a second one, while
// the run is still in the cache, writes its codes.
#pragma once

#include <lowp/quant/scheme.hpp>

namespace lowp::quant {

/// CPU: an item takes `batches` batches of `batch` runs, at most 16, whose scales are computed in
/// one vector. A `Block` other than 0 promises a tile of one row, with whole runs of that length.
template <class Element, u32 Block, class Codec>
LOWP_INLINE void quantize_runs(cpu /*shape*/, Tile tile, u32 batch, u32 batches, u8* data,
                               const typename Element::Bits* x, const Scheme<Codec>& scheme) {
  using U = Lanes<u32, 16>;
  const Packed packed = scheme.packed(data);
  const bool streaming = packed.width >= 8 && streams(tile, data, packed.width / 8);
  const u32 runs_in_row = tile.runs_in_row();
  const u32 runs = tile.rows * runs_in_row;
  const u32 last = lowp::min((item_id() + 1) * batch * batches, runs);
  // The second pass reads only from the cache, so it prefetches the next batch meanwhile.
  const u32 ahead = batch * tile.block * sizeof(*x) + 1024;

  const auto over_run = [&](u32 run, bool streamed, auto f) LOWP_LAMBDA {
    if constexpr (Block == 0) {
      const u32 row = tile.rows == 1 ? 0 : run / runs_in_row;
      const u32 start = row * tile.columns + (run - row * runs_in_row) * tile.block;
      for_each_span(start, lowp::min(start + tile.block, (row + 1) * tile.columns), streamed, f);
    } else {
#pragma unroll
      for (u32 at = 0; at < Block; at += 16) {
        if (streamed) {
          f(Span<16, Access::streamed>{0, run * Block + at, 16});
        } else {
          f(Span<16, Access::whole>{0, run * Block + at, 16});
        }
      }
    }
  };
  const auto values = [&](auto span) LOWP_LAMBDA { return Element::decode(get<false>(x, span)); };

  U above[16] = {};
  U below[16] = {};
  for (u32 first = item_id() * batch * batches; first < last; first += batch) {
    const u32 count = lowp::min(last - first, batch);
#pragma nounroll
    for (u32 k = 0; k < count; ++k) {
      ExtremesFinder<U> finder(scheme.symmetric());
      over_run(first + k, false, [&](auto span) LOWP_LAMBDA { finder.add(values(span)); });
      above[k] = finder.lanes().above;
      if (!scheme.symmetric()) {
        below[k] = finder.lanes().below;
      }
    }
    const ScaleCodes<U> stored = scheme.choose(
        Extremes<U>{largest_of_each(above), scheme.symmetric() ? U(0) : largest_of_each(below)});
    with_span<cpu>(first, count, [&](auto span) LOWP_LAMBDA { scheme.store(span, stored); });

    float factors[16];
    float zero_points[16];
    const auto encodings = scheme.encoding(stored);
    store(factors, encodings.factor);
    store(zero_points, encodings.zero_point);
    const auto encode_batch = [&](bool streamed) LOWP_LAMBDA {
#pragma nounroll
      for (u32 k = 0; k < count; ++k) {
        const Encoding<float> by{factors[k], zero_points[k]};
        over_run(first + k, streamed, [&](auto span) LOWP_LAMBDA {
          look_ahead(x, span, ahead);
          packed.store(span, scheme.encode(values(span), by));
        });
      }
    };
    if (Block != 0 && streaming) {
      encode_batch(true);
    } else {
      encode_batch(Block == 0 && streaming);
    }
  }
}

/// GPU: `team` items take a run. But one item takes a whole `Block`.
template <class Element, u32 Block, class Codec>
LOWP_INLINE void quantize_runs(gpu /*shape*/, Tile tile, u32 team, u32 /*batches*/, u8* data,
                               const typename Element::Bits* x, const Scheme<Codec>& scheme) {
  constexpr u32 N = kLanes<gpu>;
  const Packed packed = scheme.packed(data);
  const auto values = flat_reader<Element>(x);
  ExtremesFinder<u32> finder(scheme.symmetric());
  if constexpr (Block == 0) {
    const Walk<gpu> walk(tile, team);
    walk.for_each([&](auto span) LOWP_LAMBDA { finder.add_each(values.read(span)); });
    const auto stored = scheme.choose(across_team<gpu>(finder.lanes(), team, scheme.symmetric()));
    if (walk.active && (item_id() & (team - 1)) == 0) {
      scheme.store(one_at(walk.scale), stored);
    }
    auto by = scheme.encoding(stored);
    by.is_checked = true;
    walk.for_each([&](auto span)
                      LOWP_LAMBDA { packed.store(span, scheme.encode(values.read(span), by)); });
  } else if (item_id() < tile.columns / Block) {
    const auto span = [](u32 k) {
      return Span<N, Access::checked>{0, item_id() * Block + k * N, N};
    };
    Lanes<float, N> held[Block / N];
    unrolled<Block / N>([&](u32 k)
                            LOWP_LAMBDA { finder.add_each(held[k] = values.read(span(k))); });
    const auto stored = scheme.choose(finder.lanes());
    scheme.store(one_at(item_id()), stored);
    auto by = scheme.encoding(stored);
    by.is_checked = true;
    by.inverse = finder.lanes().above < kInfinityBits ? 0 : kQuietNan;
    unrolled<Block / N>([&](u32 k) LOWP_LAMBDA {
      // Battlemage would spill a longer block.
      packed.store(span(k), scheme.encode(Block > 16 ? values.read(span(k)) : held[k], by));
    });
  }
}

} // namespace lowp::quant
