"""evtc timed beside cuBLAS, eager PyTorch and torch.compile: `python -m benchmarks --help`."""
