// A CPU's register-tiled products with floats, and with the scaled, MX and nvfp4 formats. They are
// named as in linear_floats.cpp and linear_scaled.cpp.
#include <lowp/linear/integer_tiles.hpp>
#include <lowp/linear/scaled_weights.hpp>

using namespace lowp;
using namespace lowp::linear;
using namespace lowp::quant;

LOWP_KERNEL_cpu(product_pack)(u64 extent, LOWP_PACKED_X_ARGUMENTS, LOWP_SORTED_ARGUMENTS,
                              LOWP_ROWS_IN(x), u32 x_type) {
  for_each_own<cpu>(Extent(extent).rows, [&](u32 position) LOWP_LAMBDA {
    LOWP_PACKED_X.pack(position, LOWP_VALUES(x), LOWP_SORTED.of_x(position),
                       Extent(extent).columns);
  });
}

#define FIRST_WEIGHT(Element) LOWP_AT(Element::Bits, w) + LOWP_BATCH_OFFSET(tiles.task)

#define BY_ROWS(tag, Element)                                                                      \
  LOWP_KERNEL_cpu(linear_tiles_##tag)(LOWP_TILES_ARGUMENTS, LOWP_ROWS_IN(w),                       \
                                      [[maybe_unused]] i64 column_stride, u32 word,                \
                                      LOWP_BATCH_ARGUMENTS) {                                      \
    const Tiles tiles = LOWP_TILES;                                                                \
    tiles.multiply(FloatReader<Element>{{FIRST_WEIGHT(Element), w_stride}, Element(word)});        \
  }

#define FLOATS(unused, tag, Element)                                                               \
  BY_ROWS(tag, Element)                                                                            \
  LOWP_KERNEL_cpu(linear_tiles_by_columns_##tag)(LOWP_TILES_ARGUMENTS, LOWP_FLOAT_ARGUMENTS,       \
                                                 LOWP_BATCH_ARGUMENTS) {                           \
    const Tiles tiles = LOWP_TILES;                                                                \
    tiles.multiply(                                                                                \
        StridedWeights<Element>{FIRST_WEIGHT(Element), w_stride, column_stride, Element(word)});   \
  }

LOWP_FOR_ELEMENTS(FLOATS, )
BY_ROWS(half8, ByteByHalf)

#define ANY_LAYOUT(unused, tag, Codec)                                                             \
  LOWP_KERNEL_cpu(linear_tiles_##tag)(LOWP_TILES_ARGUMENTS, LOWP_SCALED_ARGUMENTS) {               \
    LOWP_TILES.multiply(Reader<Codec>(LOWP_TILE, LOWP_AT(u8, data), LOWP_SCHEME(Codec)));          \
  }

LOWP_FOR_CODECS(ANY_LAYOUT, )

#define BY_HALF(scaling)                                                                           \
  LOWP_KERNEL_cpu(linear_tiles_half8_by16_##scaling)(LOWP_TILES_ARGUMENTS,                         \
                                                     LOWP_SCALED_ARGUMENTS) {                      \
    LOWP_TILES.multiply(ByteRuns{LOWP_RUNS(ByteByHalf, scaling), ByteByHalf(element)});            \
  }

BY_HALF(scaled)
BY_HALF(mx)

#define IN_INTEGERS(tag, Codec, width, by, scaling)                                                \
  LOWP_KERNEL_cpu(linear_tiles_##tag##width##_by##by##_##scaling)(                                 \
      LOWP_TILES_ARGUMENTS, LOWP_PACKED_X_ARGUMENTS, LOWP_SCALED_ARGUMENTS) {                      \
    using Weights = ScaledIntegers<Codec, width, by>;                                              \
    multiply(LOWP_TILES, LOWP_PACKED_X,                                                            \
             Weights(LOWP_RUNS(Codec, scaling), Format::unpack(element)));                         \
  }

LOWP_FOR_SMALL_INTEGERS(IN_INTEGERS)
