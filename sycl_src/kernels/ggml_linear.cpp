// ggml's formats of 32 evenly spaced codes.
#include <lowp/ggml/kernels.hpp>
#include <lowp/ggml/linear.hpp>

LOWP_GGML_DIRECT(q4_0)
LOWP_GGML_DIRECT(q4_1)
LOWP_GGML_DIRECT(q5_0)
LOWP_GGML_DIRECT(q5_1)
LOWP_GGML_DIRECT(q8_0)
