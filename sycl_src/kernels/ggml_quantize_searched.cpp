// Quantizes without importance to ggml's formats that search.
#include <lowp/ggml/codecs.hpp>
#include <lowp/ggml/quantize.hpp>

#define LOWP_GGML_direct(name)
#define LOWP_GGML_searched(name) LOWP_GGML_SEARCH(name, plain, false)
#define LOWP_GGML_gridded(name) LOWP_GGML_searched(name)

#define PLAIN_ignored(name, method) LOWP_GGML_##method(name)
#define PLAIN_used(name, method) LOWP_GGML_##method(name)
#define PLAIN_needed(name, method)
#undef LOWP_GGML
#define LOWP_GGML(name, type_id, size, sub_size, bytes, method, importance, codes)                 \
  PLAIN_##importance(name, method)
#include <lowp/ggml/formats.def>
