"""Checkpoints and other files of arrays."""
