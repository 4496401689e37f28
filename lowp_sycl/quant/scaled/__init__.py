"""Formats whose codes and scales are separate arrays. The kernels are in include/lowp/quant/."""
