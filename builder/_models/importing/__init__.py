"""From a file to a graph with weights."""
