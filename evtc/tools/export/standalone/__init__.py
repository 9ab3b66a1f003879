"""Runs exported calls with nothing but PyTorch and the CUDA driver. Each extension has its own copy."""
