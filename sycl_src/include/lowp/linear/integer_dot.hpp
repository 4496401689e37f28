// The CPU's Dot (see cpu.hpp) for weights that are small integers (lowp/integers.hpp).
//
// A stretch of columns is cut into groups of four members, each of 16 or 32 columns under one step.
// A member has four lanes. The 4 or 8 activations of a lane become 16-bit integers under one unit,
// which gives the largest of them 15 bits. One instruction multiplies 32 of those with 32 weights,
// and adds them to the lanes' sums, which are exact. A format's zero or minimum enters through the
// sum of each sub-block's activations.
//
// Rounding the activations leaves noise in a result. Its expected square is bounded along with the
// sum, and results for which it is too large are made again in float32.
#pragma once

#include <lowp/linear/cpu.hpp>
#include <lowp/linear/integer_weights.hpp>

namespace lowp::linear {

template <IntegerWeights Weights> struct IntegerDot {
  using F = Lanes<float, kCpuLanes>;
  using Eight = Lanes<float, 8>;
  using Form = typename Weights::Form;
  static constexpr u32 kSlabColumns = kFillColumns, kStepSize = Form::kStepSize;
  static constexpr bool kRounds = true;
  Weights weights;

  static constexpr bool kHasRuns = requires(const u8* stretch) { weights.runs(stretch, 0); };
  /// The runs of 16 columns in a member. Two need fewer multiplications by the step. With one, a
  /// group is two pieces as they are decoded, and the finer units leave less noise, which matters
  /// where bytes have one scale for a whole row.
  static constexpr u32 kRuns = kHasRuns ? kStepSize / 16 : 1;
  /// The sub-blocks of a stretch, and its groups.
  static constexpr u32 kSubs = kStretch / kStepSize, kGroups = kStretch / (4 * 16 * kRuns);

  /// The first column of a group's member, within its stretch.
  static constexpr u32 column_of(u32 group, u32 member) {
    return 16 * kRuns * (kSubsApart<Form> == 1 ? 4 * group + member : group + 2 * member);
  }

  /// A group's columns of x. An activation is its integer times the unit of its lane.
  struct Activations {
    Widened integers[kRuns];
    F units;
  };

  struct Window {
    /// The extra group keeps the rows out of each other's sets in the cache.
    static constexpr u32 kRowGroups = kWindowColumns / kStretch * kGroups + 1;
    Activations x[kCpuRowsOfX * kRowGroups];
    /// For each sub-block: the sum of its rounded activations, and that of their squared errors.
    alignas(64) float sums[kCpuRowsOfX][kWindowColumns / kStepSize + kCpuLanes];
    alignas(64) float errors[kCpuRowsOfX][kWindowColumns / kStepSize + kCpuLanes];
    /// Of each whole row of x: its errors, and the bits of all its magnitudes together.
    RoundingErrors row_errors[kCpuRowsOfX];
    Pairs magnitudes[kCpuRowsOfX] = {};

    /// Activations past the end count as zeros.
    LOWP_INLINE void fill(Values<const char> source, u32 x_row, u32 b, Share columns) {
      const u32 stretches = ceil_div(columns.end - columns.first, kStretch);
#pragma nounroll
      for (u64 s = 0; s < stretches; ++s) {
        const u32 first = columns.first + s * kStretch;
        alignas(64) float values[kStretch];
        if (columns.end - first < kStretch) {
          unrolled<kStretch / kCpuLanes>([&](u32 k)
                                             LOWP_LAMBDA { store(values + k * kCpuLanes, F(0)); });
        }
        source.copy_row(values, x_row, {first, lowp::min(first + kStretch, columns.end)});
#pragma nounroll
        for (u32 group = 0; group < kGroups; ++group) {
          set(b, s, group, values);
        }
      }
      store(sums[b] + stretches * kSubs, F(0));
      store(errors[b] + stretches * kSubs, F(0));
    }

  private:
    /// `values` are those of the window's stretch s.
    LOWP_INLINE void set(u32 b, u64 s, u32 group, const float* values) {
      Activations& out = x[b * kRowGroups + s * kGroups + group];
      // The four columns that meet the bytes of each lane's word, in each run.
      Pairs bits[kRuns][4];
      constexpr bool kEvensFirst = requires { requires Weights::kEvensFirst; };
      unrolled<kRuns>([&](u32 run) LOWP_LAMBDA {
        Pairs four[4];
        load_transposed(
            [&](u32 lane) LOWP_LAMBDA {
              return values + column_of(group, lane / 4) +
                     (kEvensFirst ? lane % 4 * 8 + 4 * run : 16 * run + lane % 4 * 4);
            },
            four);
        unrolled<4>([&](u32 k) LOWP_LAMBDA {
          (kEvensFirst ? bits[k % kRuns][2 * run + k / 2] : bits[run][k]) = four[k];
        });
      });
      // As integers, magnitudes keep their order, and infinity and NaN come last. Either makes the
      // unit, and so the results, not finite. What is too small for a unit is all error.
      Pairs top(0);
      unrolled<4 * kRuns>(
          [&](u32 k) LOWP_LAMBDA { top = lowp::max(top, bits[k / 4][k % 4] & ~kSignBit); });
      magnitudes[b] |= top;
      const auto is_tiny = as<float>(top) < 0x1p-80F;
      // Under a power of two, most activations that came from 16 bits are integers already.
      const F finest = as<float>(top) * (1.0F / 32767);
      const F power = as<float>(top & as<u32>(kInfinity)) * 0x1p-14F;
      const F units = is_tiny ? F(0) : (top & 0x1FFFU) == 0U ? power : finest;
      const F inverse = is_tiny ? F(0) : 1.0F / units;
      F sum(0);
      F error(0);
      RoundingErrors own_errors = row_errors[b];
      const auto rounded = [&](Pairs some) LOWP_LAMBDA {
        const F given = as<float>(some);
        const InUnits found(given, inverse);
        const F kept = found.values * units;
        // Where a zero or a minimum cancels the products, float32's own rounding counts too.
        const F off = lowp::fma(lowp::abs(given), 0x1p-21F, lowp::abs(given - kept));
        own_errors.add(given - kept);
        sum += kept;
        error = lowp::fma(off, off, error);
        return found.in_low_halves;
      };
      unrolled<kRuns>([&](u32 run) LOWP_LAMBDA {
        const auto pairs = [&](u32 k) LOWP_LAMBDA {
          const Pairs first = rounded(bits[run][k]);
          return (first & 0xFFFFU) | rounded(bits[run][k + 2]) << 16;
        };
        out.integers[run] = {pairs(0), pairs(1)};
      });
      out.units = units;
      const auto keep = [&](float* totals, F terms) LOWP_LAMBDA {
        const Eight pairs = terms.even + terms.odd;
        const Lanes<float, 4> members = pairs.even + pairs.odd;
        constexpr u32 kInSub = kStepSize / (16 * kRuns);
        unrolled<4 / kInSub>([&](u32 k) LOWP_LAMBDA {
          totals[column_of(group, k * kInSub) / kStepSize] =
              kInSub == 1 ? members[k] : members[2 * k] + members[2 * k + 1];
        });
      };
      keep(sums[b] + s * kSubs, sum);
      keep(errors[b] + s * kSubs, error);
      row_errors[b] = own_errors;
    }
  };

  /// Prefetches the weights that `add` does not: the first ones from `row` on.
  LOWP_INLINE void look_ahead(u32 row, Share window) const {
#pragma nounroll
    for (u32 s = 0; s < stretches_ahead(window); ++s) {
      prefetch(stretch_at(row, window, s), 0, kBytes);
    }
  }

  LOWP_INLINE void add(const Window& window, Slab slab, LaneSums (*sums)[kStreams]) const {
    const u32 columns = slab.end - slab.first;
    const u32 stretches = ceil_div(columns, kStretch);
    const u32 in_window = slab.first - slab.window.first;
    // A short last stretch reads on into the next row, and multiplies that with zeros. Where the
    // task's weights end, it reads a copy.
    const u8* const end = weights.address(slab.rows.last, slab.end);
    u8 copy[kBytes];
    alignas(64) float all_steps[kStreams][kSlabColumns / kStepSize + kCpuLanes];
    alignas(64) float all_mins[kStreams][kSlabColumns / kStepSize + kCpuLanes];
    for_each_rows_of_x(slab.x_rows, [&]<u32 B>(Count<B>, u32 top) LOWP_LAMBDA {
#pragma nounroll
      for (u64 r = 0; r < kStreams; ++r) {
        float* const steps = all_steps[r];
        float* const mins = all_mins[r];
        if (top == 0) {
          weights.fill(slab.rows[r], slab.first, slab.end, steps, mins);
          store(steps + columns / kStepSize, F(0));
          store(mins + columns / kStepSize, F(0));
        }
        // The rows take turns, but are prefetched in their order in memory, which is faster.
        const u32 done = kStreams * (in_window / kStretch) + r * stretches;
        const u8* ahead =
            stretch_at(slab.rows.first, slab.window, done + stretches_ahead(slab.window));
        F totals[B];
        unrolled<B>([&](u32 b) LOWP_LAMBDA { totals[b] = sums[top + b][r].sum; });
        const u8* stretch = weights.address(slab.rows[r], slab.first);
        const float* own_steps = steps;
        const auto* x = window.x + top * Window::kRowGroups + in_window / kStretch * kGroups;
#pragma nounroll
        for (u32 left = stretches; left > 0; --left) {
          prefetch(ahead, 0, kBytes);
          if (!Weights::kWholeStretches && stretch + kBytes > end) [[unlikely]] {
#pragma nounroll
            for (u32 k = 0; k < kBytes; ++k) {
              copy[k] = stretch + k < end ? stretch[k] : 0;
            }
            stretch = copy;
          }
          add_stretch(stretch, own_steps, x, totals);
          stretch += kBytes, ahead += kBytes, own_steps += kSubs, x += kGroups;
        }

        F noise[B];
        unrolled<B>([&](u32 b) LOWP_LAMBDA { noise[b] = sums[top + b][r].noise; });
#pragma nounroll
        for (u64 sub = 0; sub < columns / kStepSize; sub += kCpuLanes) {
          const F step = load<kCpuLanes>(steps + sub);
          F offset = step * float{-Form::kZero};
          F square = step * step;
          if constexpr (Form::kHasMins) {
            offset = load<kCpuLanes>(mins + sub);
            const F centre = lowp::fma(offset, 1 / kReach, step * (kCentre / kReach));
            square = lowp::fma(centre, centre, square);
          }
          const u64 at = in_window / kStepSize + sub;
          unrolled<B>([&](u32 b) LOWP_LAMBDA {
            noise[b] = lowp::fma(square, load<kCpuLanes>(window.errors[top + b] + at), noise[b]);
            if constexpr (Form::kHasMins || Form::kZero != 0) {
              totals[b] = lowp::fma(offset, load<kCpuLanes>(window.sums[top + b] + at), totals[b]);
            }
          });
        }
        unrolled<B>([&](u32 b) LOWP_LAMBDA { sums[top + b][r] = {totals[b], noise[b]}; });
      }
    });
  }

  /// Makes those of the `totals` of some `rows` of weights again that are not sound. Up to
  /// kCpuLanes are judged together, since a single one may be near zero by chance. One that is not
  /// finite is made again in any case. That tells infinity from NaN, and gets past an overflow that
  /// came only from the size of the integers.
  LOWP_INLINE void mend(const Product& product, const Window& window, u32 b, u32 x_row, Share rows,
                        float* totals, const float* noises) const {
    const F found = load<kCpuLanes>(totals);
    const auto is_there = lane_numbers<Like<u32, F>>() < rows.end - rows.first;
    const auto counts = is_there && lowp::abs(found) < kInfinity;
    const float signal = fold(counts ? found * found : F(0), Plus());
    const F each_noise = counts ? load<kCpuLanes>(noises) : F(0);
    const float noise = fold(each_noise, Plus());
    const F shares = each_noise / (noise + 0x1p-126F);
    const float sum = fold(counts ? found : F(0), Plus());
    const float alike = sum / signal * sum / static_cast<float>(rows.end - rows.first);
    // No weight passes kReach, and as a rule they are far smaller. That covers the margin that 16
    // independent results need.
    const float margin = lowp::max(noise_margin(fold(shares * shares, Plus()), alike) - 3, 1.0F);
    const float worst = noise * (kReach * kReach) * window.row_errors[b].coherence() * margin;
    // Outside these limits the squares say nothing.
    const bool is_sound = !any(window.magnitudes[b] != 0) ||
                          (signal > 0x1p-80F && signal < kInfinity && worst <= kMaxNmse * signal);
    if (is_sound && !any(is_there && !counts)) [[likely]] {
      return;
    }
#pragma nounroll
    for (u32 row = rows.first; row < rows.end; ++row) {
      if (float& total = totals[row - rows.first]; !is_sound || !(lowp::abs(total) < kInfinity)) {
        // Four sums take turns, since each must wait for its last addition.
        F lanes[4] = {};
        weights.reader.for_each(
            row, 0, product.weights.columns, [&](auto span, auto w) LOWP_LAMBDA {
              const F x = product.x.load(Span<16, Access::whole>{x_row, span.column, 16});
              const F sum = lowp::fma(w, x, lanes[0]);
              unrolled<3>([&](u32 k) LOWP_LAMBDA { lanes[k] = lanes[k + 1]; });
              lanes[3] = sum;
            });
        total = fold(sum_of_each(lanes), Plus());
      }
    }
  }

private:
  static constexpr u32 kBytes = Weights::kStretchBytes;
  /// No integer is further than kReach from kCentre.
  static constexpr float kCentre =
      Form::kHasMins ? (Form::kLowest + Form::kHighest) / 2.0F : Form::kZero;
  static constexpr float kReach = [] {
    if constexpr (requires { Form::kLargestDigit; }) {
      return float{Form::kLargestDigit};
    }
    return lowp::max(kCentre - Form::kLowest, Form::kHighest - kCentre);
  }();

  /// The s-th stretch, counting through the window's part of each row from `row` on.
  LOWP_INLINE const u8* stretch_at(u32 row, Share window, u32 s) const {
    const u32 in_row = ceil_div(window.end - window.first, kStretch);
    return weights.address(row + s / in_row, window.first + s % in_row * kStretch);
  }

  /// The prefetches must be 5 KiB ahead even of the last of the rows that take turns.
  LOWP_INLINE static u32 stretches_ahead(Share window) {
    return (kStreams - 1) * ceil_div(window.end - window.first, kStretch) + 5120 / kBytes;
  }

  /// One run of each of a group's members.
  LOWP_INLINE Widened runs_of(const u8* stretch, u32 group, u32 run) const {
    using Integer = typename Form::Integer;
    if constexpr (kHasRuns) {
      return widened<Integer>(weights.runs(stretch, column_of(group, 0) + 16 * run));
    } else {
      return widened<Integer>(weights.integers(stretch, 2 * group),
                              weights.integers(stretch, 2 * group + 1));
    }
  }

  template <u32 B>
  LOWP_INLINE void add_stretch(const u8* stretch, const float* steps, const Activations* x,
                               F (&totals)[B]) const {
    // A codebook's indices for a whole stretch would not fit the scalar registers.
    constexpr bool kLoops = requires { typename Form::Grid; };
    in_steps_of<kGroups, kLoops ? 1 : kGroups>([&](u32 group) LOWP_LAMBDA {
      Widened w[kRuns];
      unrolled<kRuns>([&](u32 run) LOWP_LAMBDA { w[run] = runs_of(stretch, group, run); });
      // In a loop, each group loads its own steps, so that the lanes it picks are constants.
      const auto near = load<kSubs>(steps + (kLoops ? column_of(group, 0) / kStepSize : 0));
      F step;
      unrolled<kCpuLanes>([&](u32 lane) LOWP_LAMBDA {
        step[lane] = near[column_of(kLoops ? 0 : group, lane / 4) / kStepSize];
      });
      unrolled<B>([&](u32 b) LOWP_LAMBDA {
        const Activations& own = x[b * Window::kRowGroups + group];
        Lanes<i32, kCpuLanes> products(0);
        unrolled<kRuns>([&](u32 run) LOWP_LAMBDA {
          products += pair_products(w[run].even, own.integers[run].even);
          products += pair_products(w[run].odd, own.integers[run].odd);
        });
        totals[b] = lowp::fma(to<float>(products), own.units * step, totals[b]);
      });
    });
  }
};

} // namespace lowp::linear
