"""The graph: values, nodes and frames, and the walks over them."""
