// The search for the scales of the formats whose codes and scales are separate arrays. Each trial
// stretches a scale's extremes, and takes the scale that those would get, but trial 0 takes the
// scale that is already stored. quant/scaled/search.py is the other half.
#include <lowp/quant/scheme.hpp>

using namespace lowp;
using namespace lowp::quant;

namespace {

/// The values as a stack of matrices, in which each box of `height` by `width` has a scale.
struct Boxes {
  u32 rows;
  u32 columns;
  u32 height;
  u32 width;
};

/// The weight of each value's error: a row of `row_size` for every `matrix_size` values.
struct Importance {
  const float* weights;
  u32 row_size;
  u32 matrix_size;
};

struct Trials {
  const u32* above;
  const u32* below;
  /// `count` factors for `above`, then as many for `below`.
  const float* stretches;
  u32 count;

  template <int N> LOWP_INLINE Extremes<Lanes<u32, N>> extremes(u32 scale, u32 trial) const {
    return {as<u32>(load<N>(stretches + trial) * as<float>(above[scale])),
            as<u32>(load<N>(stretches + count + trial) * as<float>(below[scale]))};
  }
};

/// Each box is cut into `parts`. `errors` gets the weighted sum of squared errors for each of the
/// `scales` from `first` on, each part and each trial. A CPU has a trial in each lane.
template <class Shape, class Codec>
LOWP_INLINE void try_scales(u32 first, u32 scales, u32 parts, float* errors, const float* x,
                            Boxes boxes, Importance importance, Trials trials,
                            const Scheme<Codec>& scheme) {
  constexpr int N = is_cpu<Shape> ? kCpuLanes : 1;
  using F = Lanes<float, N>;
  using U = Lanes<u32, N>;
  const u32 across = ceil_div(boxes.columns, boxes.width);
  const u32 down = ceil_div(boxes.rows, boxes.height);
  for_each_own<Shape>(scales * parts * trials.count / N, [&](u32 task) LOWP_LAMBDA {
    const u32 cell = task * N / trials.count;
    const u32 scale = first + cell / parts;
    const u32 band = scale / across;
    const u32 top = band % down * boxes.height;
    const u32 left = scale % across * boxes.width;
    const u32 corner = (band / down * boxes.rows + top) * boxes.columns + left;
    const u32 width = lowp::min(boxes.width, boxes.columns - left);
    const u32 size = lowp::min(boxes.height, boxes.rows - top) * width;
    const u32 part_size = ceil_div(size, parts);

    const u32 trial = task * N % trials.count;
    auto stored = scheme.choose(trials.extremes<N>(scale, trial));
    const auto plain = scheme.load(one_at(scale));
    const auto is_plain = lane_numbers<U>() + trial == 0U;
    stored = {is_plain ? U(plain.scale) : stored.scale,
              is_plain ? U(plain.zero_point) : stored.zero_point};
    const auto encoding = scheme.encoding(stored);
    const auto decoding = scheme.decoding(stored);
    // Errors count in a power of two near the largest value, so their squares stay in range.
    const u32 peak = lowp::max(trials.above[scale], trials.below[scale]) >> 23;
    const float unit = as<float>((254U - lowp::min(peak, 253U)) << 23);
    F sum(0);
    u32 done = cell % parts * part_size;
    for (const u32 end = lowp::min(done + part_size, size); done < end;) {
      const u32 index = corner + done / width * boxes.columns + done % width;
      const u32 column = index % importance.row_size;
      const float* const weights =
          importance.weights + index / importance.matrix_size * importance.row_size + column;
      const u32 count =
          lowp::min(lowp::min(end - done, width - done % width), importance.row_size - column);
#pragma nounroll
      for (u32 k = 0; k < count; ++k) {
        const F value(x[index + k]);
        const F error = (scheme.decode(scheme.encode(value, encoding), decoding) - value) * unit;
        sum = lowp::fma(error * weights[k], error, sum);
      }
      done += count;
    }
    store(errors + task * N, sum);
  });
}

/// Stores the scale of the first trial with the least error.
template <class Shape, class Codec>
LOWP_INLINE void pick_scales(u32 first, u32 scales, u32 parts, const float* errors, Trials trials,
                             const Scheme<Codec>& scheme) {
  for_each_own<Shape>(scales, [&](u32 scale) LOWP_LAMBDA {
    float least = kInfinity;
    u32 best = 0;
    for (u32 trial = 0; trial < trials.count; ++trial) {
      float sum = 0;
#pragma nounroll
      for (u32 part = 0; part < parts; ++part) {
        sum += errors[(scale * parts + part) * trials.count + trial];
      }
      best = sum < least ? trial : best;
      least = lowp::min(least, sum);
    }
    if (best > 0) {
      scheme.store(one_at(first + scale), scheme.choose(trials.extremes<1>(first + scale, best)));
    }
  });
}

} // namespace

#define TRIALS_ARGUMENTS LOWP_IN(above), LOWP_IN(below), LOWP_IN(stretches), u32 trials
#define TRIALS                                                                                     \
  Trials { LOWP_AT(u32, above), LOWP_AT(u32, below), LOWP_AT(float, stretches), trials }

#define SEARCH(codec_tag, Codec, shape)                                                            \
  LOWP_KERNEL_##shape(quant_try_##codec_tag)(u32 first, u32 count, u32 parts, LOWP_OUT(errors),    \
                                             TRIALS_ARGUMENTS, LOWP_SCHEME_ARGUMENTS, LOWP_IN(x),  \
                                             u32 rows, u32 columns, u32 height, u32 width,         \
                                             LOWP_IN(importance), u32 row_size, u32 matrix_size) { \
    try_scales<shape>(first, count, parts, LOWP_AT(float, errors), LOWP_AT(float, x),              \
                      {rows, columns, height, width},                                              \
                      {LOWP_AT(float, importance), row_size, matrix_size}, TRIALS,                 \
                      LOWP_SCHEME(Codec));                                                         \
  }                                                                                                \
  LOWP_KERNEL_##shape(quant_pick_##codec_tag)(u32 first, u32 count, u32 parts, LOWP_IN(errors),    \
                                              TRIALS_ARGUMENTS, LOWP_SCHEME_ARGUMENTS) {           \
    pick_scales<shape>(first, count, parts, LOWP_AT(float, errors), TRIALS, LOWP_SCHEME(Codec));   \
  }

LOWP_FOR_SHAPES(SEARCH, integer, IntegerCodec)
LOWP_FOR_SHAPES(SEARCH, float, FloatCodec)
