"""What we know of each op. The families and the workarounds fill the tables of the other modules."""

from builder._ops import families, workarounds  # noqa: F401
