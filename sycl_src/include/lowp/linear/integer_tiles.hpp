// A product with many rows of x in the CPU shape, in 16-bit integers, for IntegerWeights. That does
// twice as many multiplications in an instruction as float_tiles.hpp, whose layout it shares.
//
// A first launch makes each 32 activations integers under one unit, which gives the largest of them
// 15 bits. Their products with a sub-block's codes are summed exactly, and the unit and the step
// then go on that sum. The codes are centred on zero, and a format's minimum enters through the sum
// of the activations as they were.
//
// Rounding an activation leaves an error whose mean square is a twelfth of its unit's. Together
// with the squares of the weights, that gives the noise to expect in the results. A row of x for
// which it is too large, or whose results are not finite, is multiplied again in float32.
#pragma once

#include <lowp/linear/float_tiles.hpp>
#include <lowp/linear/integer_weights.hpp>

/// `packed` is a matrix of PackedStretch, with a row for each stretch of columns. `noise_factors`
/// has a number for each row of x.
#define LOWP_PACKED_X_ARGUMENTS LOWP_OUT(packed), lowp::u32 packed_rows, LOWP_OUT(noise_factors)
#define LOWP_PACKED_X                                                                              \
  lowp::linear::PackedX {                                                                          \
    LOWP_AT(lowp::linear::PackedStretch, packed), packed_rows, LOWP_AT(float, noise_factors)       \
  }

namespace lowp::linear {

inline constexpr u32 kStretchPieces = kStretch / kPiece;

/// A stretch of a row of x.
struct PackedStretch {
  /// Of each four columns, the first and the third, and then the second and the fourth.
  u32 pairs[kStretch / 2];
  /// For each piece. It is NaN if the piece cannot be rounded.
  float units[kStretchPieces];
  /// Of each piece, and of each half of one.
  float sums[kStretchPieces];
  float half_sums[2 * kStretchPieces];
};
static_assert(sizeof(PackedStretch) == kPackedStretchBytes);

struct PackedX {
  using F = Lanes<float, kCpuLanes>;
  PackedStretch* stretches;
  u32 rows;
  /// The noise in a row's results is this times the sum of (unit * weight)^2. It is 0 for a row of
  /// zeros.
  float* noise_factors;

  LOWP_INLINE PackedStretch* at(u32 position, u32 column) const {
    return stretches + u64{column / kStretch} * rows + position;
  }

  LOWP_INLINE void pack(u32 position, Values<const char> x, u32 x_row, u32 columns) const {
    RoundingErrors errors;
    float unit_squares = 0;
#pragma nounroll
    for (u32 first = 0; first < columns; first += kStretch) {
      const u32 count = lowp::min(columns - first, kStretch);
      alignas(64) float values[kStretch];
      x.copy_row(values, x_row, {first, first + count});
      PackedStretch& out = *at(position, first);
      store(out.units, Lanes<float, kStretchPieces>(0));
#pragma nounroll
      for (u64 piece = 0; piece < count / kPiece; ++piece) {
        const F low = load<kCpuLanes>(values + piece * kPiece);
        const F high = load<kCpuLanes>(values + piece * kPiece + kCpuLanes);
        out.half_sums[2 * piece] = fold(low, Plus());
        out.half_sums[2 * piece + 1] = fold(high, Plus());
        out.sums[piece] = out.half_sums[2 * piece] + out.half_sums[2 * piece + 1];
        // As integers, magnitudes keep their order, and infinity and NaN come last.
        const float top =
            as<float>(fold(lowp::max(as<u32>(lowp::abs(low)), as<u32>(lowp::abs(high))), Max()));
        // In this range, the square of a unit is a normal float.
        const bool is_usual = top > 0x1p-45F && top < 0x1p60F;
        const float unit = is_usual ? top * (1.0F / 32767) : top == 0 ? 0 : kQuietNan;
        const F inverse(is_usual ? 1.0F / unit : 0);
        const auto rounded = [&](F some) LOWP_LAMBDA {
          const InUnits found(some, inverse);
          errors.add(lowp::fma(found.values, -unit, some));
          return found.in_low_halves;
        };
        const auto earlier = rounded(__builtin_shufflevector(low, high, 0, 1, 4, 5, 8, 9, 12, 13,
                                                             16, 17, 20, 21, 24, 25, 28, 29));
        const auto later = rounded(__builtin_shufflevector(low, high, 2, 3, 6, 7, 10, 11, 14, 15,
                                                           18, 19, 22, 23, 26, 27, 30, 31));
        store(out.pairs + piece * kCpuLanes, Pairs((earlier & 0xFFFFU) | later << 16));
        out.units[piece] = unit;
        unit_squares += unit * unit;
      }
    }
    const float measured = errors.energy() * errors.coherence() / (unit_squares * kPiece);
    noise_factors[position] = unit_squares == 0 ? 0 : lowp::max(measured, 1.0F / 12);
  }
};

template <IntegerWeights Weights> class IntegerTiles {
  using F = Lanes<float, kCpuLanes>;
  using Eight = Lanes<float, kStretchPieces>;
  using Form = typename Weights::Form;
  static constexpr u32 kPanels = kIntegerTileRows / kCpuLanes;
  static constexpr u32 kStepSize = Form::kStepSize, kSubs = kStretch / kStepSize;
  /// The columns whose steps are decoded at once.
  static constexpr u32 kSlabColumns = 1024, kSlabSteps = kSlabColumns / kStepSize + kCpuLanes;
  /// What is taken from each code.
  static constexpr int kCentre =
      Form::kHasMins ? (Form::kLowest + Form::kHighest + 1) / 2 : Form::kZero;

public:
  struct Memory {
    /// A stretch of each panel. A weight is its integer times its step, plus its offset.
    Pairs integers[kPanels][kStretch / 2 + 1];
    F steps[kPanels][kSubs];
    F offsets[kPanels][kSubs];
    /// The sum of (integer * step)^2 in each row so far.
    F energies[kPanels];
    float slab_steps[kIntegerTileRows][kSlabSteps];
    float slab_mins[Form::kHasMins ? kIntegerTileRows : 1][kSlabSteps];
  };

  LOWP_INLINE IntegerTiles(const Tiles& tiles, PackedX x, const Weights& weights, Memory& memory)
      : tiles_(tiles), x_(x), weights_(weights), m_(memory) {}

  LOWP_INLINE void run() const {
    const Task& task = tiles_.task;
    const u32 k = tiles_.product.weights.columns;
    F totals[kTileRowsOfX][kPanels];
    Eight noise[kTileRowsOfX];
#pragma nounroll
    for (u32 b = 0; b < task.x_rows; ++b) {
      unrolled<kPanels>([&](u32 panel) LOWP_LAMBDA { totals[b][panel] = 0; });
      noise[b] = 0;
    }
    unrolled<kPanels>([&](u32 panel) LOWP_LAMBDA { m_.energies[panel] = 0; });
#pragma nounroll
    for (u32 first = 0; first < k; first += kStretch) {
      const u32 columns = lowp::min(k - first, kStretch);
      const Eight squares = decode(first, columns);
      const PackedStretch* const x = x_.at(task.first_x_row, first);
      for_each_tile_rows(tiles_.is_wide, task.x_rows, [&]<u32 R>(Count<R>, u32 top) LOWP_LAMBDA {
        unrolled<R>([&](u32 r) LOWP_LAMBDA {
          const Eight units = load<kStretchPieces>(x[top + r].units);
          noise[top + r] = lowp::fma(units * units, squares, noise[top + r]);
        });
        for_each_tile_vectors<R>(tiles_.is_wide, tiles_.panels,
                                 [&]<u32 C>(Count<C>, u32 panel) LOWP_LAMBDA {
                                   add<R, C>(x + top, panel, columns / kStepSize, totals + top);
                                 });
      });
    }

    const float concentration = concentration_of_noise();
    u32 unsound[kTileRowsOfX];
    u32 count = 0;
#pragma nounroll
    for (u32 b = 0; b < task.x_rows; ++b) {
      if (is_sound(totals[b], fold(noise[b], Plus()), x_.noise_factors[task.first_x_row + b],
                   concentration)) {
        tiles_.finish(b, totals[b]);
      } else {
        unsound[count++] = b;
      }
    }
    if (count != 0) [[unlikely]] {
      tiles_.in_float32<kStretch, kPanels>(
          count, [&](u32 i) LOWP_LAMBDA { return unsound[i]; },
          tiles_.decoder<kStretch>(weights_.reader));
    }
  }

private:
  /// Fills the panels from a stretch. Returns the sum of (integer * step)^2 in each of its pieces.
  LOWP_INLINE Eight decode(u32 first, u32 columns) const {
    F squares[kStretchPieces] = {};
#pragma nounroll
    for (u32 panel = 0; panel < tiles_.panels; ++panel) {
      alignas(64) u32 staged[kCpuLanes][kStretch / 4];
#pragma nounroll
      for (u32 lane = 0; lane < kCpuLanes; ++lane) {
        decode_row(panel, lane, first, columns, staged[lane]);
      }
      const u32 sub_in_slab = first % kSlabColumns / kStepSize;
      transpose_panel(m_.steps[panel], m_.slab_steps[panel * kCpuLanes] + sub_in_slab, kSlabSteps,
                      columns / kStepSize);
      if constexpr (Form::kHasMins) {
        transpose_panel(m_.offsets[panel], m_.slab_mins[panel * kCpuLanes] + sub_in_slab,
                        kSlabSteps, columns / kStepSize);
      }
      // Spare lanes repeat the last row. They get weights of zero, so that it counts only once.
      const auto is_there = lane_numbers<Like<u32, F>>() < tiles_.task.rows - panel * kCpuLanes;
#pragma nounroll
      for (u64 sub = 0; sub < columns / kStepSize; ++sub) {
        Lanes<i32, kCpuLanes> energy(0);
        unrolled<kStepSize / 16>([&](u64 part) LOWP_LAMBDA {
          const u64 word = sub * (kStepSize / 4) + 4 * part;
          Lanes<u32, kCpuLanes> words[4];
          load_transposed([&](u64 lane) LOWP_LAMBDA { return staged[lane] + word; }, words);
          unrolled<4>([&](u64 j) LOWP_LAMBDA {
            const auto [even, odd] = widened<i8>(words[j]);
            m_.integers[panel][2 * (word + j)] = even;
            m_.integers[panel][2 * (word + j) + 1] = odd;
            energy += pair_products(even, even) + pair_products(odd, odd);
          });
        });
        const F step = is_there ? m_.steps[panel][sub] : F(0);
        m_.steps[panel][sub] = step;
        const F scaled = to<float>(energy) * step * step;
        squares[sub * kStepSize / kPiece] += scaled;
        m_.energies[panel] += scaled;
        if constexpr (Form::kHasMins) {
          F& offset = m_.offsets[panel][sub];
          offset = is_there ? lowp::fma(step, float{kCentre}, offset) : F(0);
        }
      }
    }
    // The addend stands for any squares that have underflowed.
    return generate<Eight>([&](u32 piece) LOWP_LAMBDA { return fold(squares[piece], Plus()); }) +
           0x1p-120F;
  }

  /// Stores a row's centred integers as signed bytes. At the start of a slab it gets its steps too.
  LOWP_INLINE void decode_row(u32 panel, u32 lane, u32 first, u32 columns, u32* out) const {
    const u32 row = tiles_.row(panel, lane);
    const u32 k = tiles_.product.weights.columns;
    // The steps are read a slab ahead. The rows after these are likely to be this core's next.
    const u32 later = first + kSlabColumns + kStretch;
    prefetch(later < k ? weights_.address(row, later)
                       : weights_.address(row + kIntegerTileRows, later - k),
             0, Weights::kStretchBytes);
    if (const u32 own = panel * kCpuLanes + lane; first % kSlabColumns == 0) {
      weights_.fill(row, first, lowp::min(first + kSlabColumns, k), m_.slab_steps[own],
                    m_.slab_mins[Form::kHasMins ? own : 0]);
    }
    const u8* const stretch = weights_.address(row, first);
    const auto centred = [](auto bytes) LOWP_LAMBDA {
      // No byte carries into the next.
      return kCentre == 0 ? bytes : (bytes + (128U - kCentre) * kEachByte) ^ 128U * kEachByte;
    };
    if (Weights::kWholeStretches || columns == kStretch) [[likely]] {
      unrolled<kStretchPieces / 2>([&](u32 j) LOWP_LAMBDA {
        store(out + kCpuLanes * j, centred(concatenate(weights_.integers(stretch, 2 * j),
                                                       weights_.integers(stretch, 2 * j + 1))));
      });
    } else {
#pragma nounroll
      for (u32 piece = 0; piece < columns / kPiece; ++piece) {
        store(out + piece * (kPiece / 4), centred(weights_.integers(stretch, piece)));
      }
    }
  }

  /// Adds the products of R rows of x with C panels, over the decoded stretch.
  template <u32 R, u32 C>
  LOWP_INLINE void add(const PackedStretch* x, u64 panel, u32 subs, F (*totals)[kPanels]) const {
    constexpr u32 kDepth = kStepSize / 2;
#pragma nounroll
    for (u64 sub = 0; sub < subs; ++sub) {
      register_tile<R, C>(
          kDepth, [&](u64 r, u64 j) LOWP_LAMBDA { return x[r].pairs[sub * kDepth + j]; },
          [&](u64 j, u64 p) LOWP_LAMBDA { return m_.integers[panel + p][sub * kDepth + j]; },
          [&](u64 r, u64 p, auto sums) LOWP_LAMBDA {
            F total = totals[r][panel + p];
            if constexpr (Form::kHasMins) {
              const float x_sum = kStepSize == kPiece ? x[r].sums[sub] : x[r].half_sums[sub];
              total = lowp::fma(m_.offsets[panel + p][sub], x_sum, total);
            }
            totals[r][panel + p] = lowp::fma(to<float>(sums) * x[r].units[sub * kStepSize / kPiece],
                                             m_.steps[panel + p][sub], total);
          });
    }
  }

  /// As noise_margin takes it. Each row of weights has a share in proportion to its energy.
  LOWP_INLINE float concentration_of_noise() const {
    float energy = 0x1p-120F;
    unrolled<kPanels>([&](u32 panel) LOWP_LAMBDA { energy += fold(m_.energies[panel], Plus()); });
    F squares(0);
    unrolled<kPanels>([&](u32 panel) LOWP_LAMBDA {
      const F share = m_.energies[panel] / energy;
      squares = lowp::fma(share, share, squares);
    });
    return fold(squares, Plus());
  }

  /// All of a row's results are judged together, since a single one may be near zero by chance.
  LOWP_INLINE bool is_sound(const F* totals, float noise, float noise_factor,
                            float concentration) const {
    F sum(0);
    F squares(0);
#pragma nounroll
    for (u32 panel = 0; panel < tiles_.panels; ++panel) {
      sum += totals[panel];
      squares = lowp::fma(totals[panel], totals[panel], squares);
    }
    const float signal = fold(squares, Plus());
    const float alike =
        fold(sum, Plus()) / signal * fold(sum, Plus()) / static_cast<float>(tiles_.task.rows);
    const float worst = noise * noise_factor * noise_margin(concentration, alike);
    // Outside these limits the squares say nothing.
    return signal < kInfinity &&
           (noise_factor == 0 || (signal > 0x1p-80F && worst <= kMaxNmse * signal));
  }

  const Tiles& tiles_;
  PackedX x_;
  const Weights& weights_;
  Memory& m_;
};

template <IntegerWeights Weights>
LOWP_INLINE void multiply(const Tiles& tiles, PackedX x, const Weights& weights) {
  if (tiles.task.rows != 0) {
    typename IntegerTiles<Weights>::Memory memory;
    IntegerTiles<Weights>(tiles, x, weights, memory).run();
  }
}

} // namespace lowp::linear
