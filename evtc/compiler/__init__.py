"""A graph and its tensors' layouts become a schedule. `pipeline.py` is the way through."""
