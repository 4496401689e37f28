// Products with ggml's formats on the matrix units.
#include <lowp/ggml/codecs.hpp>
#include <lowp/linear/ggml_weights.hpp>
#include <lowp/linear/xmx_product.hpp>

using namespace lowp;
using namespace lowp::linear;

namespace {

/// The columns that a sub-group takes at once. Scales of six bits take long to unpack for one
/// piece, so those formats take a block. The others with blocks of 256 take two pieces, since a
/// source must move on by a multiple of 4 bytes, which for some is two blocks.
template <class Codec>
constexpr u32 kTurn = std::is_same_v<Codec, ggml::q4_k> || std::is_same_v<Codec, ggml::q5_k> ? 256
                      : Codec::kSize == 256 ? 2 * kPiece
                                            : kPiece;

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
