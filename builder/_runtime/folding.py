"""Constant folding, with onnxruntime to compute the conditions that are constant."""

from collections.abc import Iterable, Mapping

from builder._ir.graph import Graph
from builder._ir.value import Value
from builder._passes.copy import Copy
from builder._passes.fold import Folding
from builder._runtime.session import Session
from builder._util.errors import ConversionError, FeedError, RunError
from verify._exports import Array


def fold(graph: Graph, outputs: Iterable[Value], *, training: bool) -> Copy:
    """Copies what `outputs` need, with the training switch fixed and the branches that are never taken left out."""
    return Folding(graph, outputs, training, evaluate_constant)


def evaluate_constant(value: Value, weights: Mapping[str, Array]) -> Array | None:
    """Computes a value that depends only on constants and on `weights`. Returns None if onnxruntime cannot."""
    try:
        session = Session(value._graph, [value], threads=1)
        return session.run({name: weights[name] for name in session.weights})[0]
    except (ConversionError, FeedError, RunError):
        return None  # it may lie in a branch that is never taken, or be meant for another runtime
