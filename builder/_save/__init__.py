"""Models of any size as files."""

from builder._save.model import save

__all__ = ["save"]
