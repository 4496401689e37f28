// Products with the scaled, MX and nvfp4 formats, and their rows. The tile is the whole matrix.
#include <lowp/linear/get_rows.hpp>
#include <lowp/linear/sources.hpp>

using namespace lowp;
using namespace lowp::linear;
using namespace lowp::quant;

#define WEIGHTS(Codec) LOWP_TILE, LOWP_AT(u8, data), LOWP_SCHEME(Codec)

#define GET_ROWS(tag, Codec, shape)                                                                \
  LOWP_KERNEL_##shape(get_rows_##tag)(LOWP_GET_ROWS_ARGUMENTS, LOWP_SCALED_ARGUMENTS) {            \
    const Reader<Codec> reader(WEIGHTS(Codec), Format::unpack(out_type).width() < 32);             \
    LOWP_GET_ROWS(shape, [&](auto span) LOWP_LAMBDA { return reader.read(span); });                \
  }
#define ANY_LAYOUT(unused, tag, Codec)                                                             \
  LOWP_FOR_SHAPES(GET_ROWS, tag, Codec)                                                            \
  LOWP_KERNEL_cpu(linear_##tag)(LOWP_PRODUCT_ARGUMENTS, LOWP_SCALED_ARGUMENTS) {                   \
    multiply(LOWP_PRODUCT, FloatDot<Reader<Codec>>{{WEIGHTS(Codec)}});                             \
  }                                                                                                \
  LOWP_KERNEL_large_gpu(linear_##tag)(LOWP_PRODUCT_ARGUMENTS, LOWP_SCALED_ARGUMENTS) {             \
    multiply_in_teams(LOWP_PRODUCT, ReaderSource<Reader<Codec>>{{WEIGHTS(Codec)}});                \
  }

// These serve the layouts that the faster kernels below do not.
LOWP_FOR_CODECS(ANY_LAYOUT, )

// The faster kernels are for scales that go by runs. Each is named for its codes, their bits, what
// the length of a run divides by, and its Scaling.
#define BY_RUNS(shape, tag, width, by, scaling)                                                    \
  LOWP_KERNEL_large_##shape(linear_##tag##width##_by##by##_##scaling)

#define IN_INTEGERS(tag, Codec, width, by, scaling)                                                \
  BY_RUNS(cpu, tag, width, by, scaling)(LOWP_PRODUCT_ARGUMENTS, LOWP_SCALED_ARGUMENTS) {           \
    using Weights = ScaledIntegers<Codec, width, by>;                                              \
    multiply(LOWP_PRODUCT,                                                                         \
             IntegerDot<Weights>{{LOWP_RUNS(Codec, scaling), Format::unpack(element)}});           \
  }                                                                                                \
  BY_RUNS(gpu, tag, width, by, scaling)(LOWP_PRODUCT_ARGUMENTS, LOWP_SCALED_ARGUMENTS,             \
                                        LOWP_DIGITS_ARGUMENTS) {                                   \
    multiply_in_teams(LOWP_PRODUCT,                                                                \
                      PackedRunSource<Codec, width, by>({LOWP_RUNS(Codec, scaling)},               \
                                                        Format::unpack(element), LOWP_DIGITS));    \
  }

LOWP_FOR_SMALL_INTEGERS(IN_INTEGERS)

#define IN_FLOATS(width, by, scaling)                                                              \
  BY_RUNS(gpu, float, width, by, scaling)(LOWP_PRODUCT_ARGUMENTS, LOWP_SCALED_ARGUMENTS) {         \
    multiply_in_teams(LOWP_PRODUCT,                                                                \
                      FloatRunSource<width, by>{{LOWP_RUNS(FloatCodec, scaling)},                  \
                                                {},                                                \
                                                QuickFloats(Format::unpack(element))});            \
  }

IN_FLOATS(8, 32, scaled)
IN_FLOATS(8, 16, scaled)
IN_FLOATS(8, 32, mx)
IN_FLOATS(6, 32, mx)

BY_RUNS(gpu, integer, 16, 16, scaled)(LOWP_PRODUCT_ARGUMENTS, LOWP_SCALED_ARGUMENTS) {
  multiply_in_teams(LOWP_PRODUCT, RunSource<IntegerCodec, 16, 16>(LOWP_RUNS(IntegerCodec, scaled)));
}

#define BY_HALF(scaling)                                                                           \
  BY_RUNS(cpu, half, 8, 16, scaling)(LOWP_PRODUCT_ARGUMENTS, LOWP_SCALED_ARGUMENTS) {              \
    multiply(LOWP_PRODUCT,                                                                         \
             FloatDot<ByteRuns>{{LOWP_RUNS(ByteByHalf, scaling), ByteByHalf(element)}});           \
  }

BY_HALF(scaled)
BY_HALF(mx)
