// Every other cast: integers, float64, scales, and the directed and stochastic roundings. One
// kernel for each pair of widths, with both formats as arguments.
#include <lowp/cast.hpp>
#include <lowp/rows.hpp>

using namespace lowp;

namespace {

template <class Shape, class In, class Out>
LOWP_INLINE void convert(Extent extent, Rows<Out> out, Rows<const In> x, u64 first, Cast cast) {
  using Widest = Wider<u32, Wider<In, Out>>;
  const auto each = [&](auto codes, auto places)
                        LOWP_LAMBDA { return cast(to<Widest>(codes), first, places); };
  transform<Shape, Wider<u16, In>>(extent, out, each, x, Places{extent});
}

} // namespace

#define CONVERT_IN_SHAPE(In, Out, shape)                                                           \
  LOWP_KERNEL_##shape(convert_##In##_##Out)(u64 extent, LOWP_ROWS_OUT(out), LOWP_ROWS_IN(x),       \
                                            u64 first, u32 source, u32 target, u32 options,        \
                                            LOWP_IN(seed)) {                                       \
    const u64 seed = read_seed(seed_base, seed_offset, (options & kSeedInMemory) != 0);            \
    convert<shape>(Extent(extent), LOWP_ROWS(Out, out), LOWP_ROWS(In, x), first,                   \
                   Cast(source, target, options & ~kSeedInMemory, seed));                          \
  }
#define CONVERT(In, Out) LOWP_FOR_SHAPES(CONVERT_IN_SHAPE, In, Out)
#define CONVERT_FROM(In) CONVERT(In, u8) CONVERT(In, u16) CONVERT(In, u32) CONVERT(In, u64)

CONVERT_FROM(u8)
CONVERT_FROM(u16)
CONVERT_FROM(u32)
CONVERT_FROM(u64)
