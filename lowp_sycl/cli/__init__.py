"""The lowp-sycl command."""
