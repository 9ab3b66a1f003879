"""What runs a stage: the interpreter, or CUDA C++ that is written for it."""
