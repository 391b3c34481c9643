"""One training step as a graph, and its compiler."""
