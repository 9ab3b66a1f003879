"""NVRTC, the kernel cache and launch: every use of cuda-python."""
