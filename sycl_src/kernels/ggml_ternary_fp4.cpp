// ggml's ternary and 4-bit float formats.
#include <lowp/ggml/fp4.hpp>
#include <lowp/ggml/kernels.hpp>
#include <lowp/ggml/ternary.hpp>

LOWP_GGML_DIRECT(tq1_0)
LOWP_GGML_DIRECT(tq2_0)
LOWP_GGML_DIRECT(ggml_mxfp4)
LOWP_GGML_READ_ONLY(ggml_nvfp4)
