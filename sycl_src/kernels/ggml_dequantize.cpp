// Dequantizes ggml's formats.
#include <lowp/ggml/codecs.hpp>
#include <lowp/ggml/dequantize.hpp>

#undef LOWP_GGML
#define LOWP_GGML(name, ...) LOWP_FOR_VALUES(LOWP_GGML_DEQUANTIZE, name)
#include <lowp/ggml/formats.def>
