"""Runs the product's own GPU modules where there is no Intel GPU.

    product, dpctl, SYCL --> opencl/, a small OpenCL driver --> one of backends/

The backends are a strict emulator, an NVIDIA GPU, and a GPU that executes nothing. translate.py
turns SPIR-V into what the first two load, and build.py compiles the driver.
"""
