"""Each op's gradient, decomposition, versions and workarounds. Importing this package fills their tables."""

from builder._ops import families, workarounds  # noqa: F401
