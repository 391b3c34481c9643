"""The runners of a step in one process."""
