"""The numeric loops: a plain PyTorch reference, Numba kernels for CPUs and Triton kernels for GPUs."""
