"""Joins the compiler to the runtime: checks a call, picks its kernels and remembers them."""
