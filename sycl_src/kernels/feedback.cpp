// Error feedback. quant/hessian.py and quant/feedback.py are the other half.
//
// A row's errors e cost e H e^T. With H = U^T U for an upper triangular U, that is the sum over p
// of (U[p, p] e[p] + the sum over c > p of U[p, c] e[c])^2. So the columns are rounded from the
// last place to the first, and each aims at the value that makes its own term zero.
//
// As in GPTQ, a short block of places is rounded in sequence, and one matrix product then adds its
// errors to the sums of all the places that remain.
//
// Below its diagonal, the factor's array holds H itself, without damping. The same pass over that
// triangle measures e H e^T for weights that are already rounded.
//
// Both shapes add the same terms in the same order, and so give the same bits.
#include <lowp/lane_math.hpp>
#include <lowp/team.hpp>

using namespace lowp;

namespace {

/// The columns of the factor, or the rows of weights, that an item takes at once.
template <class Shape> constexpr int kWidth = is_cpu<Shape> ? kFactorStrip : 1;

/// The most rows of the factor that one step of Cholesky's method finishes.
constexpr u32 kBand = 4 * kFactorStrip;

/// A CPU's work-group is one item, which has no other to wait for.
template <class Shape> LOWP_INLINE void wait_for_group() {
  if constexpr (!is_cpu<Shape>) {
    barrier();
  }
}

/// A square matrix in strips of kFactorStrip columns. Its size is a multiple of that.
template <class T> struct Factor {
  T* entries;
  u32 size;

  LOWP_INLINE T* at(u32 row, u32 column) const {
    return entries + (u64{column / kFactorStrip} * size + row) * kFactorStrip +
           column % kFactorStrip;
  }
};

/// One of the two triangles of a Factor, without its diagonal.
struct Triangle {
  Factor<const float> matrix;
  bool is_lower;

  LOWP_INLINE const float* at(u32 place, u32 later) const {
    return matrix.at(is_lower ? later : place, is_lower ? place : later);
  }
  /// The distance to the next place's entry, within a strip.
  LOWP_INLINE u32 stride() const { return is_lower ? 1 : kFactorStrip; }
};

/// The column of the weights that each place stands for. The places from `count` on are padding.
struct Places {
  const u32* columns;
  /// A factor for each place.
  const float* units;
  u32 count;
};

/// Orders the Hessian by places, and scales it to a diagonal of 1 + damping. It fills the upper
/// triangle, or if `is_lower` the entries below the diagonal.
template <class Shape>
LOWP_INLINE void prepare(Factor<float> factor, const float* hessian, Places places, float damping,
                         bool is_lower) {
  constexpr int N = kWidth<Shape>;
  const u32 spans = factor.size / N;
  for_each_own<Shape>(spans * (factor.size / kFactorStrip), [&](u32 task) LOWP_LAMBDA {
    const u32 top = task / spans * kFactorStrip;
    const u32 left = task % spans * N;
    if (top > left) {
      return;
    }
#pragma nounroll
    for (u32 k = 0; k < kFactorStrip * N; ++k) {
      const u32 row = top + k / N;
      const u32 column = left + k % N;
      float entry = row == column ? 1.0F + damping : 0.0F;
      if (row < column && column < places.count) {
        const u64 a = places.columns[row];
        const u64 b = places.columns[column];
        const float mean =
            0.5F * hessian[a * places.count + b] + 0.5F * hessian[b * places.count + a];
        entry = mean * places.units[row] * places.units[column];
      }
      if (!is_lower || row < column) {
        *factor.at(is_lower ? column : row, is_lower ? row : column) = entry;
      }
    }
  });
}

/// Cholesky's first step for a band of rows: subtracts the products of the finished rows above it.
template <class Shape> LOWP_INLINE void update(Factor<float> factor, u32 first, u32 end) {
  constexpr int N = kWidth<Shape>;
  const u32 groups = (end - first) / kFactorRows;
  const u32 spans = (factor.size - first) / N;
  for_each_own<Shape>(groups * spans, [&](u32 task) LOWP_LAMBDA {
    // A CPU keeps a strip in its cache, and a GPU's neighbours read neighbouring columns.
    const u32 row = first + (is_cpu<Shape> ? task % groups : task / spans) * kFactorRows;
    const u32 column = first + (is_cpu<Shape> ? task / groups : task % spans) * N;
    if (row / kFactorStrip > column / kFactorStrip) {
      return;
    }
    Lanes<float, N> sums[kFactorRows];
    unrolled<kFactorRows>([&](u32 j)
                              LOWP_LAMBDA { sums[j] = -load<N>(factor.at(row + j, column)); });
    const float* const left = factor.at(0, row);
    const float* const right = factor.at(0, column);
#pragma nounroll
    for (u64 at = 0; at < u64{first} * kFactorStrip; at += kFactorStrip) {
      const auto above = load<N>(right + at);
      unrolled<kFactorRows>([&](u32 j)
                                LOWP_LAMBDA { sums[j] = lowp::fma(above, left[at + j], sums[j]); });
    }
    unrolled<kFactorRows>([&](u32 j) LOWP_LAMBDA { store(factor.at(row + j, column), -sums[j]); });
  });
}

/// The factor of the diagonal block of the band from `first` on, in local memory.
struct DiagonalBlock {
  float entries[kBand][kBand];

  /// The whole work-group must call this.
  template <class Shape> LOWP_INLINE void factorize(Factor<float> factor, u32 first) {
    const u32 size = lowp::min(kBand, factor.size - first);
#pragma nounroll
    for (u32 row = 0; row < size; ++row) {
#pragma nounroll
      for (u32 column = row + local_id(); column < size; column += group_items()) {
        float pivot = *factor.at(first + row, first + row);
        float rest = *factor.at(first + row, first + column);
#pragma nounroll
        for (u32 above = 0; above < row; ++above) {
          pivot = lowp::fma(entries[above][row], -entries[above][row], pivot);
          rest = lowp::fma(entries[above][column], -entries[above][row], rest);
        }
        entries[row][column] = column == row ? lowp::sqrt(pivot) : rest / lowp::sqrt(pivot);
      }
      wait_for_group<Shape>();
    }
  }
};

/// The second step, a triangular solve for the band's columns after its diagonal block. Each
/// work-group factors that block for itself, so it stays as it is until `finish`.
template <class Shape> LOWP_INLINE void solve(Factor<float> factor, u32 first) {
  constexpr int N = kWidth<Shape>;
  auto& block = *local_memory<DiagonalBlock>();
  block.template factorize<Shape>(factor, first);
  for_each_own<Shape>((factor.size - first - kBand) / N, [&](u32 task) LOWP_LAMBDA {
    float* const own = factor.at(first, first + kBand + task * N);
#pragma nounroll
    for (u32 row = 0; row < kBand; ++row) {
      auto rest = load<N>(own + row * kFactorStrip);
#pragma nounroll
      for (u32 above = 0; above < row; ++above) {
        rest = lowp::fma(load<N>(own + above * kFactorStrip), -block.entries[above][row], rest);
      }
      store(own + row * kFactorStrip, rest / block.entries[row][row]);
    }
  });
}

/// Each work-group stores one diagonal block. A diagonal entry under `least` lowers `*failed`.
template <class Shape> LOWP_INLINE void finish(Factor<float> factor, float least, u32* failed) {
  const u32 first = static_cast<u32>(this_item().get_group(0)) * kBand;
  auto& block = *local_memory<DiagonalBlock>();
  block.template factorize<Shape>(factor, first);
#pragma nounroll
  for (u32 column = local_id(); column < lowp::min(kBand, factor.size - first);
       column += group_items()) {
    if (!(block.entries[column][column] >= least)) {
      atomic_lower(*failed, 0);
    }
#pragma nounroll
    for (u32 row = 0; row <= column; ++row) {
      *factor.at(first + row, first + column) = block.entries[row][column];
    }
  }
}

/// What each weight can become: `count` levels, of which 0 stands for its entry in `values`, and 1
/// for that in `ends`. With no levels, it becomes its entry in `values` if `is_given`, and
/// otherwise that entry receives what the weight aims at.
struct Grid {
  float* values;
  const float* ends;
  /// Rising. Their count is a power of two. Then the midpoint below each, and then their codes.
  const float* levels;
  u32 count;
  bool is_given;
  u8* codes;
  u32 code_bytes;

  /// The value for `aim`, whose code it stores. `value` and `end` are the entries at `index`.
  LOWP_INLINE float round(u32 index, float value, float end, float aim) const {
    if (count == 0) {
      return is_given ? value : values[index] = aim;
    }
    const float range = end - value;
    const float wanted = range == 0.0F ? 0.0F : (aim - value) / range;
    u32 k = 0;
    for (u32 step = count / 2; step > 0; step /= 2) {
      k += wanted > levels[count + k + step] ? step : 0;
    }
    const auto code = static_cast<u32>(levels[2 * count + k]);
    codes[index * code_bytes] = static_cast<u8>(code);
    if (code_bytes == 2) {
      codes[2 * index + 1] = static_cast<u8>(code >> 8);
    }
    return lowp::fma(levels[k], range, value);
  }
};

/// A number for each row of weights and each place: the sum that later places have fed to it, and
/// once the place is rounded, its error.
template <class Shape> struct Errors {
  float* entries;
  u32 rows;
  u32 size;

  /// On a CPU, `row` starts a strip.
  LOWP_INLINE float* at(u32 row, u32 place) const {
    return entries +
           (is_cpu<Shape> ? u64{row} * size + place * kFactorStrip : u64{place} * rows + row);
  }
};

/// Rounds the weights `x` at the places from `end` down to `first`. With the lower triangle, what
/// it adds to `losses` is their share of each row's e H e^T.
struct BlockRounder {
  u32 first;
  u32 end;
  Triangle factor;
  Places places;
  /// That of H without damping, scaled as the lower triangle is.
  const float* diagonal;
  /// The bits of the largest magnitude in `x`.
  const u32* peak;
  const float* x;
  Grid grid;
  float* losses;

  /// All that rounding one weight reads, so that a GPU can load it before its turn comes.
  struct Weight {
    u32 index;
    float x, value, end, unit, pivot, diagonal;
  };
  struct Rounded {
    float error, loss;
  };

  LOWP_INLINE Weight weight_at(u32 row, u32 place) const {
    // Errors are scaled by the power of two that brings the peak to 2^30, so that their squares
    // stay in range.
    const float scale = pow2(lowp::clamp(30 + 127 - static_cast<i32>(*peak >> 23), -100, 100));
    const u32 index = row * places.count + places.columns[place];
    return {index,
            x[index],
            grid.values[index],
            grid.ends[index],
            places.units[place] * scale,
            *factor.matrix.at(place, place),
            diagonal[place]};
  }

  LOWP_INLINE Rounded round(const Weight& w, float sum) const {
    const float aim = w.x + sum / (w.pivot * w.unit);
    const float error = (w.x - grid.round(w.index, w.value, w.end, aim)) * w.unit;
    return {error, error * lowp::fma(error, w.diagonal, 2.0F * sum)};
  }

  /// An item takes a strip of rows.
  LOWP_INLINE void run(Errors<cpu> errors, u32 /*team*/) const {
    for_each_own<cpu>(ceil_div(errors.rows, kFactorStrip), [&](u32 strip) LOWP_LAMBDA {
      const u32 top = strip * kFactorStrip;
#pragma nounroll
      for (u32 place = end; place-- > first;) {
        float* const entry = errors.at(top, place);
        auto sum = load<kFactorStrip>(entry);
#pragma nounroll
        for (u32 later = end - 1; later > place; --later) {
          sum = lowp::fma(load<kFactorStrip>(errors.at(top, later)), *factor.at(place, later), sum);
        }
        store(entry, sum);
#pragma nounroll
        for (u32 k = 0; k < lowp::min<u32>(kFactorStrip, errors.rows - top); ++k) {
          const Rounded rounded = round(weight_at(top + k, place), entry[k]);
          entry[k] = rounded.error;
          losses[top + k] += rounded.loss;
        }
      }
    });
  }

  /// A team takes a row, with an item for each place. They round in turn.
  LOWP_INLINE void run(Errors<gpu> errors, u32 team) const {
    Rounded* const shared = *local_memory<Rounded[kMaxTeamGroup]>() + (local_id() & -team);
    const u32 own = first + item_id() % team;
    const bool is_active = item_id() / team < errors.rows && own < end;
    const u32 row = is_active ? item_id() / team : 0;
    const Weight weight = is_active ? weight_at(row, own) : Weight{};
    float sum = is_active ? *errors.at(row, own) : 0.0F;
    float loss = is_active && own == first ? losses[row] : 0.0F;
#pragma nounroll
    for (u32 place = end; place-- > first;) {
      if (is_active && own == place) {
        shared[place - first] = round(weight, sum);
      }
      barrier();
      if (is_active && own <= place) {
        sum = lowp::fma(shared[place - first].error, *factor.at(own, place), sum);
        loss += shared[place - first].loss;
      }
    }
    if (is_active) {
      *errors.at(row, own) = shared[own - first].error;
    }
    if (is_active && own == first) {
      losses[row] = loss;
    }
  }
};

/// Adds the errors of the places from `first` up to `end` to the sums of the `targets`.
template <class Shape>
LOWP_INLINE void spread(Errors<Shape> errors, Triangle factor, u32 first, u32 end, Share targets) {
  constexpr int N = kWidth<Shape>;
  const u32 strips = ceil_div(errors.rows, N);
  const u32 groups = (targets.end - targets.first) / kFactorRows;
  for_each_own<Shape>(strips * groups, [&](u32 task) LOWP_LAMBDA {
    // A CPU keeps a strip's errors in its cache, and a GPU's neighbours read neighbouring rows.
    const u32 row = (is_cpu<Shape> ? task / groups : task % strips) * N;
    const u32 top = targets.first + (is_cpu<Shape> ? task % groups : task / strips) * kFactorRows;
    Lanes<float, N> sums[kFactorRows];
    unrolled<kFactorRows>([&](u32 j) LOWP_LAMBDA { sums[j] = load<N>(errors.at(row, top + j)); });
#pragma nounroll
    for (u32 later = end; later-- > first;) {
      const auto error = load<N>(errors.at(row, later));
      const float* const column = factor.at(top, later);
      unrolled<kFactorRows>([&](u32 j) LOWP_LAMBDA {
        sums[j] = lowp::fma(error, column[j * factor.stride()], sums[j]);
      });
    }
    unrolled<kFactorRows>([&](u32 j) LOWP_LAMBDA { store(errors.at(row, top + j), sums[j]); });
  });
}

/// Each work-group takes `height` rows, counted afresh every `period` rows. Unless their losses are
/// lower than the `plain_losses`, it copies their bytes from `plain` to `out`. There are `bytes`
/// for each row if `by_row`, and otherwise for each work-group.
template <class Shape>
LOWP_INLINE void fall_back(const float* losses, const float* plain_losses, u32 height, u32 period,
                           u8* out, const u8* plain, u64 bytes, bool by_row) {
  const auto group = static_cast<u32>(this_item().get_group(0));
  const u32 groups = ceil_div(period, height);
  const u32 top = group / groups * period + group % groups * height;
  const u32 rows = lowp::min(height, period - group % groups * height);
  float gain = 0;
#pragma nounroll
  for (u32 row = top + local_id(); row < top + rows; row += group_items()) {
    // Plain rounding is no fallback where its scale has overflowed.
    gain += plain_losses[row] < kInfinity ? plain_losses[row] - losses[row] : kInfinity;
  }
  if constexpr (!is_cpu<Shape>) {
    gain = fold_team(*local_memory<TeamSlots>(), group_items(), gain, Plus());
  }
  if (!(gain > 0.0F)) {
    const u64 start = (by_row ? top : group) * bytes;
#pragma nounroll
    for (u64 k = local_id(); k < (by_row ? rows : 1) * bytes; k += group_items()) {
      out[start + k] = plain[start + k];
    }
  }
}

} // namespace

#define BLOCK_ARGUMENTS                                                                            \
  LOWP_OUT(errors), u32 rows, LOWP_IN(factor), u32 size, u32 is_lower, u32 first, u32 end
#define TRIANGLE Triangle{{LOWP_AT(float, factor), size}, is_lower != 0}
#define PLACES_ARGUMENTS LOWP_IN(columns), LOWP_IN(units), u32 count
#define PLACES                                                                                     \
  Places { LOWP_AT(u32, columns), LOWP_AT(float, units), count }

#define FEEDBACK(stem, shape)                                                                      \
  LOWP_KERNEL_##shape(stem##_prepare)(LOWP_OUT(factor), u32 size, LOWP_IN(hessian),                \
                                      PLACES_ARGUMENTS, float damping, u32 is_lower) {             \
    prepare<shape>({LOWP_AT(float, factor), size}, LOWP_AT(float, hessian), PLACES, damping,       \
                   is_lower != 0);                                                                 \
  }                                                                                                \
  LOWP_KERNEL_##shape(stem##_update)(LOWP_OUT(factor), u32 size, u32 first, u32 end) {             \
    update<shape>({LOWP_AT(float, factor), size}, first, end);                                     \
  }                                                                                                \
  LOWP_KERNEL_##shape(stem##_solve)(LOWP_OUT(factor), u32 size, u32 first) {                       \
    solve<shape>({LOWP_AT(float, factor), size}, first);                                           \
  }                                                                                                \
  LOWP_KERNEL_##shape(stem##_finish)(LOWP_OUT(factor), u32 size, float least, LOWP_OUT(failed)) {  \
    finish<shape>({LOWP_AT(float, factor), size}, least, LOWP_AT(u32, failed));                    \
  }                                                                                                \
  LOWP_KERNEL_##shape(stem##_round)(                                                               \
      BLOCK_ARGUMENTS, u32 team, PLACES_ARGUMENTS, LOWP_IN(diagonal), LOWP_IN(peak), LOWP_IN(x),   \
      LOWP_OUT(values), LOWP_IN(ends), LOWP_IN(levels), u32 level_count, u32 is_given,             \
      LOWP_OUT(codes), u32 code_bytes, LOWP_OUT(losses)) {                                         \
    const Grid grid{LOWP_AT(float, values),                                                        \
                    LOWP_AT(float, ends),                                                          \
                    LOWP_AT(float, levels),                                                        \
                    level_count,                                                                   \
                    is_given != 0,                                                                 \
                    LOWP_AT(u8, codes),                                                            \
                    code_bytes};                                                                   \
    BlockRounder{first,                                                                            \
                 end,                                                                              \
                 TRIANGLE,                                                                         \
                 PLACES,                                                                           \
                 LOWP_AT(float, diagonal),                                                         \
                 LOWP_AT(u32, peak),                                                               \
                 LOWP_AT(float, x),                                                                \
                 grid,                                                                             \
                 LOWP_AT(float, losses)}                                                           \
        .run(Errors<shape>{LOWP_AT(float, errors), rows, size}, team);                             \
  }                                                                                                \
  LOWP_KERNEL_##shape(stem##_spread)(BLOCK_ARGUMENTS, u32 first_target, u32 end_target) {          \
    spread<shape>({LOWP_AT(float, errors), rows, size}, TRIANGLE, first, end,                      \
                  {first_target, end_target});                                                     \
  }                                                                                                \
  LOWP_KERNEL_##shape(stem##_fall_back)(LOWP_IN(losses), LOWP_IN(plain_losses), u32 height,        \
                                        u32 period, LOWP_OUT(out), LOWP_IN(plain), u64 bytes,      \
                                        u32 by_row) {                                              \
    fall_back<shape>(LOWP_AT(float, losses), LOWP_AT(float, plain_losses), height, period,         \
                     LOWP_AT(u8, out), LOWP_AT(u8, plain), bytes, by_row != 0);                    \
  }

LOWP_FOR_SHAPES(FEEDBACK, feedback)
