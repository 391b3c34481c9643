"""Running steps in one process."""
