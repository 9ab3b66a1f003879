"""evtc timed beside cuBLAS, eager PyTorch and torch.compile: `evtc bench --help`."""
