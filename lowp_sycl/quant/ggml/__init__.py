"""ggml's block formats. The kernels are in include/lowp/ggml/."""
