"""The values that users name as outputs."""

from collections.abc import Mapping

from builder._ir.graph import Graph
from builder._ir.value import Value
from builder._util.errors import BuildError
from builder._util.journal import check_name


def read_named(graph: Graph, values: Mapping[str, Value], what: str) -> dict[str, Value]:
    """Checks a user's dict of outputs, and resolves each value in the root frame. No block may be open."""
    if not isinstance(values, Mapping):
        raise BuildError(f'Give the {what} as a dict of names to values, such as {{"y": y}}.')
    if graph.frame is not graph.root:
        raise BuildError(f"{graph.origin()}: the block at {graph.frame.origin} is still open. Finish it first.")
    return {check_name(name): graph.read(value) for name, value in values.items()}
