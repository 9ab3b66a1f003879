"""Attention: its checks, its forward and backward as sweeps, and their kernels."""
