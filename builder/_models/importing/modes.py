"""Imported batch norm and dropout that follow `b.training`, as the layers do."""

from collections.abc import Callable, Sequence

from builder._ir.array import core
from builder._ir.node import Node
from builder._ir.value import Value
from builder._util.errors import BuildError
from builder.nn._regularizers import BatchNorm, Dropout


def _batch_norm(node: Node) -> Sequence[Value]:
    x, scale, bias, *statistics = node.operands
    graph = x._graph
    if (
        any(value not in graph.assignments.state_of for value in statistics)
        or node.attr("spatial") == 0
        or len(node.outputs) > 3
    ):
        raise BuildError(
            f"{node} cannot switch modes: it needs a stored mean and variance for each channel. "
            "Import the model without switch_modes."
        )
    states = [graph.assignments.state_of[value] for value in statistics]
    layer = BatchNorm(eps=node.attr("epsilon"), momentum=1 - node.attr("momentum"))
    return [layer._apply(x, scale, bias, *states), *map(graph.read, states)]


def _dropout(node: Node) -> Sequence[Value]:
    ratio = node.input(1)
    numbers = (node.attr("ratio") if node.schema.version < 12 else 0.5,) if ratio is None else ratio._type.numbers
    if numbers is None:
        raise BuildError(f"{node} cannot switch modes: its ratio is computed. Import the model without switch_modes.")
    factors = Dropout(numbers[0])._forward(core.full_like(node.x, 1))
    return [node.x * factors, *((factors > 0).astype(mask.dtype) for mask in node.outputs[1:])]


SWITCHED: dict[str, Callable[[Node], Sequence[Value]]] = {"BatchNormalization": _batch_norm, "Dropout": _dropout}
