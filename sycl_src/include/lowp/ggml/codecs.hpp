// The codec of every row of formats.def.
//
// To instantiate kernels, define LOWP_GGML_<method>(name) for each method, and include formats.def.
#pragma once

#include <lowp/ggml/few_bits.hpp>
#include <lowp/ggml/fp4.hpp>
#include <lowp/ggml/grids.hpp>
#include <lowp/ggml/iq4.hpp>
#include <lowp/ggml/k_quants.hpp>
#include <lowp/ggml/ternary.hpp>
#include <lowp/ggml/uniform.hpp>

#define LOWP_GGML(name, type_id, size, sub_size, bytes, method, importance, codes)                 \
  LOWP_GGML_##method(name)
