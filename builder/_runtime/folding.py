"""The folding pass, which every graph goes through before it is run or exported.

It is put together here because it needs onnxruntime to compute constant conditions.
"""

from collections.abc import Iterable, Mapping

from builder._ir.copy import Copy
from builder._ir.graph import Graph
from builder._ir.value import Value
from builder._passes.driver import Rewrites, run_pass
from builder._passes.fold import FixTrainingSwitch, FoldBranches, fold_known_contents, fold_op, inline_call
from builder._passes.unread_updates import SkipUnreadUpdates
from builder._runtime.session import Session
from builder._util.errors import ConversionError, FeedError, RunError
from verify._exports import Array


def fold(graph: Graph, outputs: Iterable[Value], *, training: bool) -> Copy:
    """Copies what `outputs` need, with the training switch fixed and the branches that are never taken left out."""
    return run_pass(graph, outputs, folding(graph, training=training), custom_gradients=training)


def folding(graph: Graph, *, training: bool, frozen: Mapping[str, Array] | None = None) -> Rewrites:
    """The rewrites of `fold`, for use in a larger pass. `frozen` holds the weights that count as constants."""
    return [
        FixTrainingSwitch(graph, training),
        *([inline_call] if training else []),  # or the gradient of a call would run the function again
        fold_known_contents,
        FoldBranches(_evaluate, frozen or {}),
        fold_op,
        SkipUnreadUpdates(graph),
    ]


def _evaluate(value: Value, weights: Mapping[str, Array]) -> Array | None:
    """Computes a value that depends only on constants and on `weights`. Returns None if onnxruntime cannot."""
    try:
        session = Session(value._graph, [value], threads=1)
        return session.run({name: weights[name] for name in session.weights})[0]
    except (ConversionError, FeedError, RunError):
        return None  # it may lie in a branch that is never taken, or be meant for another runtime
