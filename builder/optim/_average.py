"""Moving averages of weights that the graph reads, as target networks do."""

from collections.abc import Callable
from numbers import Real

import numpy as np

from builder._ir.array import core
from builder._ir.copy import Copy, CopyHooks
from builder._ir.graph import Graph
from builder._ir.node import Frame, Node
from builder._ir.value import Value
from builder._ir.walk import Live
from builder._ir.weights import Average
from builder._util.errors import BuildError
from builder._util.journal import check_name
from verify._exports import INT64, Type, at_least_float32

Decay = float | Callable[[Value], Value | float]


def averaged(y: Value, decay: Decay, *, name: str = "ema") -> Value:
    """Returns `y` as computed in inference mode with moving averages of its weights: a target network.

    The averages are states of the builder. One equals its weight until a trainer first updates that weight. After each
    update it is `decay * average + (1 - decay) * weight`. Running statistics are averaged too. No gradient reaches
    the weights through the result.

    Args:
        y: The result of the network. Every weight that it depends on is replaced.
        decay: A number from 0 to 1, or a function of the number of updates so far, a float scalar value.
        name: The prefix of the states' names. Calls with one name share their averages.

    Raises:
        BuildError: `y` depends on no weight, or `name` has been used with another decay.

    Example:
        >>> b = Builder()
        >>> w = b.param("w", 1.0)
        >>> target = optim.averaged(2 * w, 0.75)
        >>> loss = Trainer(w, optim.SGD(lr=1.0)).step({})
        >>> float(b.run(w)), float(b.run(target))
        (0.0, 1.5)
    """
    graph = core.graph_of(y)
    check_decay("decay", decay)
    with graph.journal:
        y = graph.read(y)
        live, statistics = Live([y]), running_statistics(graph)
        weights = [leaf for leaf in live.leaves if leaf._kind == "param" or leaf.name in statistics]
        if not weights:
            raise BuildError(f"{graph.origin()}: {y.name!r} depends on no weight. Give the result of a network.")
        changed = live.downstream([*weights, graph.training])
        # The rest is shared with the original, so that both see the same random noise in their inputs.
        shared = {
            value
            for value in live.values
            if graph.frame.sees(value._frame) and changed.isdisjoint(value._node.outputs if value._node else [value])
        }
        copy = Copy(graph, [y], [_InferenceMode()])
        copy.live = Live([y], custom_gradients=True, ends=shared)
        for weight in weights:
            copy[weight] = _read(weight, _average_of(weight, decay, check_name(name)))
        copy[graph.training] = graph.constant(np.array(False))
        copy.run(*graph.frame.chain)
        return copy[y]


def check_decay(what: str, decay: object) -> None:
    is_fraction = isinstance(decay, Real) and not isinstance(decay, bool) and 0 <= float(decay) <= 1
    if not is_fraction and (not callable(decay) or isinstance(decay, type)):
        raise BuildError(
            f"{what} is {decay!r:.80}. Give a number from 0 to 1, such as 0.999, or a function of the step."
        )


def running_statistics(graph: Graph) -> set[str]:
    return {state.name for update in graph.assignments.statistics_updates for state in update.states}


def current(average: Value, weight: Value, started: Value) -> Value:
    """The stored `average`, or `weight` before the first update. Products are faster than a Where, and exact here."""
    flag = started.astype(average.dtype)
    return average * flag + weight.astype(average.dtype) * (1 - flag)


class _InferenceMode(CopyHooks):
    def taken_branch(self, node: Node) -> Frame | None:
        return node.branches[1] if node.x is self.copy.graph.training else None


def _average_of(weight: Value, decay: Decay, prefix: str) -> Average:
    graph, name = weight._graph, f"{prefix}.{weight.name}"
    if (average := graph.weights.averages.get(name)) is None:
        average = Average(weight.name, name, f"{prefix}_step.{weight.name}", decay)
        start = graph.weights.arrays[weight.name].astype(at_least_float32(weight.dtype))
        graph.declare(name, Type(start.dtype, start.shape), "state", start)
        graph.declare(average.count, Type(INT64, ()), "state", np.zeros((), INT64))
        graph.journal.put(graph.weights.averages, name, average)
    if average.decay != decay:
        raise BuildError(f"{graph.origin()}: {name!r} has another decay. Give the same one, or another name=.")
    return average


def _read(weight: Value, average: Average) -> Value:
    graph = weight._graph
    stored, count = (graph.assignments.stored[graph.states[name]] for name in (average.name, average.count))
    return core.stop_gradient(current(stored, weight, count > 0).astype(weight.dtype))
