// Dequantizes ggml's formats. The less common take the element type as an argument, which keeps the
// build short.
#include <lowp/ggml/codecs.hpp>
#include <lowp/ggml/dequantize.hpp>

#define LOWP_GGML_direct(name) LOWP_FOR_VALUES(LOWP_GGML_DEQUANTIZE, name)
#define LOWP_GGML_rare(name) LOWP_GGML_DEQUANTIZE(name, any, lowp::AnyValue)
#define LOWP_GGML_searched(name) LOWP_GGML_direct(name)
#define LOWP_GGML_gridded(name) LOWP_GGML_rare(name)
#include <lowp/ggml/formats.def>
