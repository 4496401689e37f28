// Products with the scaled, MX and nvfp4 formats, and their rows. The tile is the whole matrix.
#include <lowp/linear/kernels.hpp>
#include <lowp/linear/packed_weights.hpp>

using namespace lowp;
using namespace lowp::linear;
using namespace lowp::quant;

namespace {

/// These kernels serve the layouts that the faster ones below do not. With the reader's usual
/// `read`, which has a way for each, they would not fit a GPU's registers.
template <class Codec> struct AnyLayout : Reader<Codec> {
  using Reader<Codec>::Reader;
  template <class S> LOWP_INLINE auto read(S span) const {
    if constexpr (S::is_whole) {
      return Reader<Codec>::read(span);
    } else {
      return this->read_one_by_one(span);
    }
  }
};

} // namespace

#define WEIGHTS_ARGUMENTS LOWP_TILE_ARGUMENTS, LOWP_OUT(data), LOWP_SCHEME_ARGUMENTS
#define WEIGHTS(Codec) LOWP_TILE, LOWP_AT(u8, data), LOWP_SCHEME(Codec)

#define IN_SHAPE(tag, Codec, shape)                                                                \
  LOWP_KERNEL_##shape(linear_##tag)(LOWP_PRODUCT_ARGUMENTS, WEIGHTS_ARGUMENTS) {                   \
    const Product product = LOWP_PRODUCT;                                                          \
    multiply_read<shape>(product, own_task(product), AnyLayout<Codec>{WEIGHTS(Codec)});            \
  }                                                                                                \
  LOWP_KERNEL_##shape(get_rows_##tag)(LOWP_GET_ROWS_ARGUMENTS, WEIGHTS_ARGUMENTS) {                \
    const AnyLayout<Codec> reader(WEIGHTS(Codec), Format::unpack(out_type).width() < 32);          \
    LOWP_GET_ROWS(shape, [&](auto span) LOWP_LAMBDA { return reader.read(span); });                \
  }
#define FOR_CODEC(unused, tag, Codec) LOWP_FOR_SHAPES(IN_SHAPE, tag, Codec)

LOWP_FOR_CODECS(FOR_CODEC, )

// The faster kernels, for scales that go by runs: codes of `width` bits, and runs that are a
// multiple of `by`. A GPU's serves every such run.
#define IN_INTEGERS(tag, Codec, width, by)                                                         \
  LOWP_KERNEL_cpu(linear_##tag##width##_by##by)(LOWP_PRODUCT_ARGUMENTS, WEIGHTS_ARGUMENTS) {       \
    using Weights = PackedIntegers<Codec, width, by>;                                              \
    const Product product = LOWP_PRODUCT;                                                          \
    const Weights weights(WEIGHTS(Codec), Format::unpack(element));                                \
    multiply(cpu(), product, own_task(product), IntegerDot<Weights>{weights});                     \
  }
#define IN_WORDS(tag, Codec, width)                                                                \
  LOWP_KERNEL_gpu(linear_##tag##width##_by16)(LOWP_PRODUCT_ARGUMENTS, WEIGHTS_ARGUMENTS) {         \
    const Product product = LOWP_PRODUCT;                                                          \
    multiply(gpu(), product, own_task(product),                                                    \
             PackedSource<Codec, width>{WEIGHTS(Codec), Format::unpack(element)});                 \
  }

IN_INTEGERS(integer, IntegerCodec, 8, 32)
IN_INTEGERS(integer, IntegerCodec, 4, 32)
IN_INTEGERS(float, FloatCodec, 4, 32)
IN_INTEGERS(float, FloatCodec, 4, 16)
IN_WORDS(integer, IntegerCodec, 8)
IN_WORDS(integer, IntegerCodec, 4)
IN_WORDS(float, FloatCodec, 4)
IN_WORDS(half, ByteByHalf, 8)

LOWP_KERNEL_cpu(linear_half8_by16)(LOWP_PRODUCT_ARGUMENTS, WEIGHTS_ARGUMENTS) {
  const Product product = LOWP_PRODUCT;
  multiply_read<cpu>(product, own_task(product),
                     ByteRuns{WEIGHTS(ByteByHalf), ByteByHalf(element)});
}
