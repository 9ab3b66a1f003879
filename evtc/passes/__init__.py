"""Pure functions from graphs to graphs."""
