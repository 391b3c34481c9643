"""Errors, argument checks, source lines, undo and files."""
