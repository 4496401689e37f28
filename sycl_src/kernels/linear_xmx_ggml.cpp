// Products with ggml's formats on the matrix units.
#include <lowp/ggml/codecs.hpp>
#include <lowp/linear/ggml_weights.hpp>
#include <lowp/linear/xmx_product.hpp>

using namespace lowp;
using namespace lowp::linear;

namespace {

/// Scales of six bits take long to unpack for one piece, so these formats take a block at a time.
template <class Codec>
constexpr u32 kTurn =
    std::is_same_v<Codec, ggml::q4_k> || std::is_same_v<Codec, ggml::q5_k> ? Codec::kSize : kPiece;

} // namespace

#define KERNEL(name, width)                                                                        \
  LOWP_KERNEL_xmx(linear_##name, width, 256)(LOWP_PRODUCT_ARGUMENTS, LOWP_TERMS_ARGUMENTS,         \
                                             LOWP_GGML_ARGUMENTS) {                                \
    multiply_on_xmx<width, kTurn<ggml::name>>(LOWP_PRODUCT, LOWP_TERMS, [&](Task) LOWP_LAMBDA {    \
      return GgmlSource<ggml::name>({}, {LOWP_GGML_WEIGHTS});                                      \
    });                                                                                            \
  }

#undef LOWP_GGML
#define LOWP_GGML(name, ...) LOWP_FOR_WIDTHS(KERNEL, name)
#include <lowp/ggml/formats.def>
