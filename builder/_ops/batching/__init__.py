"""Batching rules: each op's form for many rows at once. Importing this package fills their table."""

from builder._ops.batching import axes, conv, elementwise, images, indexing, products, random, shapes  # noqa: F401
