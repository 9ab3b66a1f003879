"""Products that are only reduced along their rows, as a loss's logits are, computed without storing them."""
