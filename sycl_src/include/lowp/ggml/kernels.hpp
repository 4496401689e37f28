// Which kernels a format gets, by its kind in formats.def. A kernel that is bound by memory has a
// module for each element type; the others take the type as an argument.
#pragma once

#include <lowp/ggml/dequantize.hpp>
#include <lowp/ggml/quantize.hpp>

#define LOWP_GGML_FOR_EACH_ELEMENT(M, name) M(name, f32, lowp::Float32) LOWP_FOR_16_BIT(M, name)
#define LOWP_GGML_FOR_ANY_ELEMENT(M, name) M(name, any, lowp::ggml::AnyElement)

#define LOWP_GGML_DIRECT(name)                                                                     \
  LOWP_GGML_FOR_EACH_ELEMENT(LOWP_GGML_QUANTIZE, name)                                             \
  LOWP_GGML_FOR_EACH_ELEMENT(LOWP_GGML_DEQUANTIZE, name)
#define LOWP_GGML_SEARCHED(name)                                                                   \
  LOWP_GGML_FOR_ANY_ELEMENT(LOWP_GGML_QUANTIZE, name)                                              \
  LOWP_GGML_FOR_EACH_ELEMENT(LOWP_GGML_DEQUANTIZE, name)
#define LOWP_GGML_READ_ONLY(name) LOWP_GGML_FOR_ANY_ELEMENT(LOWP_GGML_DEQUANTIZE, name)
