"""Finds where a NaN or an infinity came from, by running a graph again one node at a time."""
