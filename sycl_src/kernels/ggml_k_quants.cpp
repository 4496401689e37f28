// ggml's K-quants.
#include <lowp/ggml/k_quants.hpp>
#include <lowp/ggml/kernels.hpp>

LOWP_GGML_SEARCHED(q2_k)
LOWP_GGML_SEARCHED(q3_k)
LOWP_GGML_SEARCHED(q4_k)
LOWP_GGML_SEARCHED(q5_k)
LOWP_GGML_SEARCHED(q6_k)
