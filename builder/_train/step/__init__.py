"""One training step as a graph."""
