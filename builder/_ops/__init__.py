"""Each op's gradient, decomposition, versions and workarounds. Importing this package fills their tables."""

from builder._ops import contrib, families, workarounds  # noqa: F401
