"""A stage becomes C++, and the record of parameters that a launch fills. No CUDA calls."""
