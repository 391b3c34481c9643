"""Models of any size as files."""

from builder._models.saving.model import save

__all__ = ["save"]
