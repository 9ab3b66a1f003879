"""One product's graph and one call's buffers become stages."""
