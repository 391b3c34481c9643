"""The builder of a graph that no user made, such as a trainer's copy, whose values an optimizer's rule sees."""

from typing import Any, NoReturn

from builder._api.builder import Builder
from builder._ir.graph import Graph
from builder._util.errors import BuildError


class PrivateBuilder(Builder):
    """Makes nodes in a copy of the user's graph. It refuses what would be lost with the copy."""

    def __init__(self, graph: Graph) -> None:
        self._adopt(graph)

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise BuildError(
            f"{self._graph.origin()}: this builder belongs to a private copy of the model, as in an optimizer's rule. "
            "It makes nodes, but has no inputs, weights or state, and does not run. Use the model's own builder."
        )

    input = param = state = assign = get_weights = set_weights = run = to_onnx = save = _refuse
