// Moving bits: dense copies, fills, and copies between any two layouts of up to six axes.
#include <lowp/rows.hpp>
#include <lowp/unroll.hpp>

using namespace lowp;

namespace {

struct Axis {
  u32 size;
  i64 out_stride;
  i64 in_stride;
};

/// Columns run along `inner`, and a row's number counts through `outer`, fastest first.
template <class Shape, class T>
LOWP_INLINE void copy_strided(Extent extent, T* out, const T* x, Axis inner,
                              const Axis (&outer)[kGatherAxes - 1]) {
  const auto copy = [&](u32 row, u32 column, u32 end) LOWP_LAMBDA {
    T* target = out;
    const T* source = x;
#pragma unroll
    for (const Axis axis : outer) {
      if (axis.size > 1) {
        const i64 index = row % axis.size;
        row /= axis.size;
        target += index * axis.out_stride;
        source += index * axis.in_stride;
      }
    }
    const auto move = [&](i64 k) LOWP_LAMBDA {
      target[k * inner.out_stride] = source[k * inner.in_stride];
    };
    i64 k = column;
    for (; is_cpu<Shape> && k + 8 <= end; k += 8) {
      unrolled<8>([&](int j) LOWP_LAMBDA { move(k + j); });
    }
    for (; k < end; ++k) {
      move(k);
    }
  };
  if constexpr (is_cpu<Shape>) {
    for_each_segment(extent, copy);
  } else {
    const u32 id = item_id();
    const u32 row = id / extent.columns;
    if (row < extent.rows) {
      copy(row, id % extent.columns, id % extent.columns + 1);
    }
  }
}

} // namespace

#define AXIS_ARGUMENTS(k) u32 size##k, i64 out##k, i64 in##k
#define AXIS(k)                                                                                    \
  Axis { size##k, out##k, in##k }

#define MOVES(T, shape)                                                                            \
  LOWP_KERNEL_##shape(copy_##T)(u64 extent, LOWP_ROWS_OUT(out), LOWP_ROWS_IN(x)) {                 \
    transform<shape, T>(                                                                           \
        Extent(extent), LOWP_ROWS(T, out), [](auto codes) { return codes; }, LOWP_ROWS(T, x));     \
  }                                                                                                \
  LOWP_KERNEL_##shape(fill_##T)(u64 extent, LOWP_ROWS_OUT(out), u64 code) {                        \
    const auto constant = [&](auto places) {                                                       \
      return Like<T, decltype(places)>(static_cast<T>(code));                                      \
    };                                                                                             \
    transform<shape, T>(Extent(extent), LOWP_ROWS(T, out), constant, Places{Extent(extent)});      \
  }                                                                                                \
  LOWP_KERNEL_##shape(gather_##T)(u64 extent, LOWP_OUT(out), LOWP_IN(x), AXIS_ARGUMENTS(0),        \
                                  AXIS_ARGUMENTS(1), AXIS_ARGUMENTS(2), AXIS_ARGUMENTS(3),         \
                                  AXIS_ARGUMENTS(4), AXIS_ARGUMENTS(5)) {                          \
    copy_strided<shape>(Extent(extent), LOWP_AT(T, out), LOWP_AT(T, x), AXIS(0),                   \
                        {AXIS(1), AXIS(2), AXIS(3), AXIS(4), AXIS(5)});                            \
  }

LOWP_FOR_SHAPES(MOVES, u8)
LOWP_FOR_SHAPES(MOVES, u16)
LOWP_FOR_SHAPES(MOVES, u32)
LOWP_FOR_SHAPES(MOVES, u64)
