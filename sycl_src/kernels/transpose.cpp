// Copies matrices that lie column by column into ones that lie row by row. Each work-group takes a
// tile through fast memory, so that both sides are touched in whole cache lines.
#include <lowp/rows.hpp>
#include <lowp/team.hpp>

using namespace lowp;

namespace {

/// A tile's first element on both sides, and how much of it is inside the matrix.
template <class T> struct Tile {
  Rows<T> out;
  Rows<const T> x; ///< its rows are the columns of `out`
  u32 rows;
  u32 columns;
};

/// A stack of matrices. Its steps are the distances from one matrix to the next.
template <class T> struct Stack {
  Extent extent;
  Rows<T> out;
  Rows<const T> x;
  i64 out_step;
  i64 x_step;

  LOWP_INLINE Tile<T> own_tile(u32 height, u32 width) const {
    const auto number = static_cast<u32>(this_item().get_group(0));
    const u32 down = ceil_div(extent.rows, height);
    const u32 across = ceil_div(extent.columns, width);
    const u32 row = number % down * height;
    const u32 column = number / down % across * width;
    const i64 matrix = number / down / across;
    return {{out.row(row) + column + matrix * out_step, out.stride},
            {x.row(column) + row + matrix * x_step, x.stride},
            lowp::min(extent.rows - row, height),
            lowp::min(extent.columns - column, width)};
  }
};

/// Lanes from `First` on of `a` and of `b`, in turns. For 16 bytes that is one instruction.
template <int First, class V, int... K>
LOWP_INLINE V interleaved(V a, V b, std::integer_sequence<int, K...> /*lanes*/) {
  return __builtin_shufflevector(a, b, (First + K / 2 + K % 2 * lane_count<V>)...);
}

/// Transposes N vectors of N lanes, by log2(N) perfect shuffles.
template <class V, int N> LOWP_INLINE void transpose_lanes(V (&v)[N]) {
  constexpr std::make_integer_sequence<int, N> kEach;
  unrolled<__builtin_ctz(N)>([&](int /*round*/) LOWP_LAMBDA {
    V next[N];
    unrolled<N / 2>([&](int k) LOWP_LAMBDA {
      next[2 * k] = interleaved<0>(v[k], v[k + N / 2], kEach);
      next[2 * k + 1] = interleaved<N / 2>(v[k], v[k + N / 2], kEach);
    });
    unrolled<N>([&](int k) LOWP_LAMBDA { v[k] = next[k]; });
  });
}

template <class T> LOWP_INLINE void transpose(cpu /*shape*/, const Stack<T>& stack) {
  constexpr u32 N = 16 / sizeof(T);
  constexpr u32 kWidth = kCpuTileBytes / sizeof(T);
  const Tile<T> tile = stack.own_tile(kCpuTileRows, kWidth);
  // Rows that lie a power of two apart would evict each other, so the squares are gathered here.
  // A square that would pass the tile's edge moves back, and repeats a few elements.
  alignas(64) T staged[kCpuTileRows][kWidth];
  if (tile.rows < N || tile.columns < N) [[unlikely]] {
#pragma nounroll
    for (u32 k = 0; k < tile.rows * tile.columns; ++k) {
      tile.out.row(k / tile.columns)[k % tile.columns] =
          tile.x.row(k % tile.columns)[k / tile.columns];
    }
    return;
  }
#pragma nounroll
  for (u32 right = N; right < tile.columns + N; right += N) {
    const u32 column = lowp::min(right, tile.columns) - N;
#pragma nounroll
    for (u32 bottom = N; bottom < tile.rows + N; bottom += N) {
      const u32 row = lowp::min(bottom, tile.rows) - N;
      Lanes<T, N> square[N];
      unrolled<N>([&](int k) LOWP_LAMBDA { square[k] = load<N>(tile.x.row(column + k) + row); });
      transpose_lanes(square);
      unrolled<N>([&](int k) LOWP_LAMBDA { store(staged[row + k] + column, square[k]); });
    }
  }
#pragma nounroll
  for (u32 row = 0; row < tile.rows; ++row) {
    unrolled<kWidth / N>([&](u32 k) LOWP_LAMBDA {
      const u32 column = lowp::min(k * N, tile.columns - N);
      store(tile.out.row(row) + column, load<N>(staged[row] + column));
    });
  }
}

template <class T> LOWP_INLINE void transpose(gpu /*shape*/, const Stack<T>& stack) {
  const Tile<T> tile = stack.own_tile(kGpuTile, kGpuTile);
  // With the extra word, a column lies in different banks.
  auto& staged = *local_memory<Word<T>[kGpuTile][kGpuTile + 1]>();
  const u32 step = static_cast<u32>(this_item().get_local_range(0)) / kGpuTile;
  const u32 own = local_id() % kGpuTile;
  for (u32 column = local_id() / kGpuTile; column < tile.columns && own < tile.rows;
       column += step) {
    staged[column][own] = tile.x.row(column)[own];
  }
  barrier();
  for (u32 row = local_id() / kGpuTile; row < tile.rows && own < tile.columns; row += step) {
    tile.out.row(row)[own] = static_cast<T>(staged[own][row]);
  }
}

} // namespace

#define TRANSPOSE(T, shape)                                                                        \
  LOWP_KERNEL_##shape(transpose_##T)(u64 extent, LOWP_ROWS_OUT(out), LOWP_ROWS_IN(x),              \
                                     i64 out_step, i64 x_step) {                                   \
    transpose(shape(),                                                                             \
              Stack<T>{Extent(extent), LOWP_ROWS(T, out), LOWP_ROWS(T, x), out_step, x_step});     \
  }

LOWP_FOR_SHAPES(TRANSPOSE, u8)
LOWP_FOR_SHAPES(TRANSPOSE, u16)
LOWP_FOR_SHAPES(TRANSPOSE, u32)
LOWP_FOR_SHAPES(TRANSPOSE, u64)
