// Quantizes to ggml's formats that need no search. Memory bounds these kernels, so each
// element type has its own.
#include <lowp/ggml/codecs.hpp>
#include <lowp/ggml/quantize.hpp>

#define LOWP_GGML_direct(name) LOWP_FOR_VALUES(LOWP_GGML_QUANTIZE, name)
#define LOWP_GGML_searched(name)
#define LOWP_GGML_gridded(name)
#include <lowp/ggml/formats.def>
