"""Operators on indices: the gradient of a lookup, `topk`, and the sort of tokens by expert."""

from evtc.operators.indexing import index_add, routing, topk  # noqa: F401  # a graph names them by their kind
