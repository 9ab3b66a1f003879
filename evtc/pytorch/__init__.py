"""What PyTorch sees of evtc."""
