"""The kernels of patches: numba with SIMD for the host, and Triton for a GPU."""
