// Error feedback. quant/hessian.py and quant/feedback.py are the other half.
//
// A row's errors e cost e H e^T. With H = U^T U for an upper triangular U, that is the sum over p
// of (U[p, p] e[p] + the sum over c > p of U[p, c] e[c])^2. So the columns are rounded from the
// last place to the first, and each aims at the value that makes its own term zero.
//
// Both shapes add the same terms in the same order, and so give the same bits.
#include <lowp/kernel.hpp>
#include <lowp/unroll.hpp>

using namespace lowp;

namespace {

/// The columns of the factor, or the rows of weights, that an item takes at once.
template <class Shape> constexpr int kWidth = is_cpu<Shape> ? kFactorStrip : 1;

/// A square matrix in strips of kFactorStrip columns. Its size is a multiple of that.
template <class T> struct Factor {
  T* entries;
  u32 size;

  LOWP_INLINE T* at(u32 row, u32 column) const {
    return entries + (u64{column / kFactorStrip} * size + row) * kFactorStrip +
           column % kFactorStrip;
  }
};

/// The column of the weights that each place stands for. The places from `count` on are padding.
struct Places {
  const u32* columns;
  /// A factor for each place.
  const float* units;
  u32 count;
};

/// Orders the Hessian by places, and scales it to a diagonal of 1 + damping.
template <class Shape>
LOWP_INLINE void prepare(Factor<float> factor, const float* hessian, Places places, float damping) {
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
      *factor.at(row, column) = entry;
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

/// The second step, which finishes the band. One item does the band's own square, and then the
/// columns after it can go side by side. A pivot under `least` lowers `*failed`.
template <class Shape>
LOWP_INLINE void solve(Factor<float> factor, u32 first, u32 end, bool is_square, float least,
                       u32* failed) {
  constexpr int N = kWidth<Shape>;
  const auto finish = [&](u32 column) LOWP_LAMBDA {
#pragma nounroll
    for (u32 row = first; row < lowp::min(end, column + N); ++row) {
      auto rest = load<N>(factor.at(row, column));
#pragma nounroll
      for (u32 above = first; above < row; ++above) {
        rest = lowp::fma(load<N>(factor.at(above, column)), -*factor.at(above, row), rest);
      }
      store(factor.at(row, column), rest);
      float pivot = *factor.at(row, row);
      if (row >= column) {
        if (!(pivot >= least)) {
          atomic_lower(*failed, 0);
        }
        pivot = lowp::sqrt(pivot);
      }
      store(factor.at(row, column), rest / pivot);
      if (row >= column) {
        *factor.at(row, row) = pivot;
      }
    }
  };
  const u32 spans = is_square ? (end - first) / N : 1;
  for_each_own<Shape>(is_square ? 1 : (factor.size - end) / N, [&](u32 task) LOWP_LAMBDA {
#pragma nounroll
    for (u32 k = 0; k < spans; ++k) {
      finish(is_square ? first + k * N : end + task * N);
    }
  });
}

/// What each weight can become: `count` levels from -1 to 1, which stand for the values from its
/// entry in `lowest` to that in `highest`. With no levels, `lowest` receives what the weight aims
/// at.
struct Grid {
  float* lowest;
  const float* highest;
  /// Rising. Their count is a power of two. Then the midpoint below each, and then their codes.
  const float* levels;
  u32 count;
  u8* codes;
  u32 code_bytes;

  /// Stores the code of the value that is nearest to `aim`, and returns that value.
  LOWP_INLINE float round(u32 index, float aim) const {
    if (count == 0) {
      return lowest[index] = aim;
    }
    const float middle = 0.5F * highest[index] + 0.5F * lowest[index];
    const float half = 0.5F * highest[index] - 0.5F * lowest[index];
    const float wanted = half == 0.0F ? 0.0F : (aim - middle) / half;
    u32 k = 0;
    for (u32 step = count / 2; step > 0; step /= 2) {
      k += wanted > levels[count + k + step] ? step : 0;
    }
    const auto code = static_cast<u32>(levels[2 * count + k]);
    codes[index * code_bytes] = static_cast<u8>(code);
    if (code_bytes == 2) {
      codes[2 * index + 1] = static_cast<u8>(code >> 8);
    }
    return lowp::fma(levels[k], half, middle);
  }
};

/// Rounds the places from `end` down to `first` of each row of `x`. `errors` has those of the later
/// places, in the places' units.
template <class Shape>
LOWP_INLINE void feed_back(u32 rows, u32 first, u32 end, Factor<const float> factor, Places places,
                           const float* x, float* errors, Grid grid) {
  constexpr int N = kWidth<Shape>;
  for_each_own<Shape>(ceil_div(rows, N), [&](u32 task) LOWP_LAMBDA {
    const u64 stride = is_cpu<Shape> ? N : rows;
    float* const own = errors + (is_cpu<Shape> ? u64{task} * factor.size * N : task);
#pragma nounroll
    for (u32 next = end; next > first; next -= kFactorRows) {
      const u32 top = next - kFactorRows;
      Lanes<float, N> sums[kFactorRows] = {};
#pragma nounroll
      for (u32 later = next; later < factor.size; later += kFactorRows) {
        const float* const tile = factor.at(top, later);
        unrolled<kFactorRows>([&](u32 c) LOWP_LAMBDA {
          const auto error = load<N>(own + (later + c) * stride);
          unrolled<kFactorRows>([&](u32 j) LOWP_LAMBDA {
            sums[j] = lowp::fma(error, tile[j * kFactorStrip + c], sums[j]);
          });
        });
      }
      // The places' own entries hold their sums until they are rounded.
      unrolled<kFactorRows>([&](u32 j) LOWP_LAMBDA { store(own + (top + j) * stride, sums[j]); });
#pragma nounroll
      for (u32 place = next; place-- > top;) {
        float* const entry = own + place * stride;
        auto sum = load<N>(entry);
#pragma nounroll
        for (u32 later = place + 1; later < next; ++later) {
          sum = lowp::fma(load<N>(own + later * stride), *factor.at(place, later), sum);
        }
        if (place >= places.count) {
          continue;
        }
        const float unit = places.units[place];
        store(entry, sum / (*factor.at(place, place) * unit));
#pragma nounroll
        for (u32 k = 0; k < lowp::min<u32>(N, rows - task * N); ++k) {
          const u32 index = (task * N + k) * places.count + places.columns[place];
          entry[k] = (x[index] - grid.round(index, x[index] + entry[k])) * unit;
        }
      }
    }
  });
}

} // namespace

#define PLACES_ARGUMENTS LOWP_IN(columns), LOWP_IN(units), u32 count
#define PLACES                                                                                     \
  Places { LOWP_AT(u32, columns), LOWP_AT(float, units), count }

#define FEEDBACK(stem, shape)                                                                      \
  LOWP_KERNEL_##shape(stem##_prepare)(LOWP_OUT(factor), u32 size, LOWP_IN(hessian),                \
                                      PLACES_ARGUMENTS, float damping) {                           \
    prepare<shape>({LOWP_AT(float, factor), size}, LOWP_AT(float, hessian), PLACES, damping);      \
  }                                                                                                \
  LOWP_KERNEL_##shape(stem##_update)(LOWP_OUT(factor), u32 size, u32 first, u32 end) {             \
    update<shape>({LOWP_AT(float, factor), size}, first, end);                                     \
  }                                                                                                \
  LOWP_KERNEL_##shape(stem##_solve)(LOWP_OUT(factor), u32 size, u32 first, u32 end, u32 is_square, \
                                    float least, LOWP_OUT(failed)) {                               \
    solve<shape>({LOWP_AT(float, factor), size}, first, end, is_square != 0, least,                \
                 LOWP_AT(u32, failed));                                                            \
  }                                                                                                \
  LOWP_KERNEL_##shape(stem##_round)(u32 rows, u32 first, u32 end, LOWP_IN(factor), u32 size,       \
                                    PLACES_ARGUMENTS, LOWP_IN(x), LOWP_OUT(errors),                \
                                    LOWP_OUT(lowest), LOWP_IN(highest), LOWP_IN(levels),           \
                                    u32 level_count, LOWP_OUT(codes), u32 code_bytes) {            \
    feed_back<shape>(rows, first, end, {LOWP_AT(float, factor), size}, PLACES, LOWP_AT(float, x),  \
                     LOWP_AT(float, errors),                                                       \
                     {LOWP_AT(float, lowest), LOWP_AT(float, highest), LOWP_AT(float, levels),     \
                      level_count, LOWP_AT(u8, codes), code_bytes});                               \
  }

LOWP_FOR_SHAPES(FEEDBACK, feedback)
