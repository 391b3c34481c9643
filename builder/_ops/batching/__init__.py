"""Batching rules: each op's form for many rows at once. Importing this package fills their table."""

from builder._ops.batching import axes, elementwise, images, indexing, products, random, shapes  # noqa: F401
