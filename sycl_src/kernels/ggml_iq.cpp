// ggml's formats with tables of levels or points.
#include <lowp/ggml/grids.hpp>
#include <lowp/ggml/iq4.hpp>
#include <lowp/ggml/kernels.hpp>

LOWP_GGML_SEARCHED(iq4_nl)
LOWP_GGML_SEARCHED(iq4_xs)
LOWP_GGML_READ_ONLY(iq1_s)
LOWP_GGML_READ_ONLY(iq1_m)
LOWP_GGML_READ_ONLY(iq2_xxs)
LOWP_GGML_READ_ONLY(iq2_xs)
LOWP_GGML_READ_ONLY(iq2_s)
LOWP_GGML_READ_ONLY(iq3_xxs)
LOWP_GGML_READ_ONLY(iq3_s)
