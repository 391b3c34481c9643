"""What the groups of the Builder's methods share."""

from builder._ir.graph import Graph


class BuilderBase:
    """The base of each group of methods that `Builder` inherits."""

    _graph: Graph
