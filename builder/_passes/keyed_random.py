"""Gives each random op numbers of its own: from a fed key in our sessions, and from a seed in an export.

onnxruntime's generators restart with each session, out of reach of a checkpoint. A node without a seed uses its
position in its subgraph, so two branches draw the same numbers, and two neighbours nearly the same first number.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from builder._ir.array import core
from builder._ir.array.random import random_levels
from builder._ir.literals import lift
from builder._ir.node import Node
from builder._ir.value import Value
from builder._ops.versions import Rewritten, emit_at
from verify._exports import FLOAT32


def is_random(node: Node) -> bool:
    return (node.op in _SAMPLERS or (node.op == "Dropout" and node.input(2) is not None)) and not node.foreign


def keyed_random(node: Node) -> Rewritten:
    """Replaces a random node by a function of its graph's key, and of the iteration of each loop around it."""
    if not is_random(node):
        return None
    if node.op == "Dropout":
        return _dropout(node)
    return [core.shaped_like(_SAMPLERS[node.op](node).astype(node.y.dtype), node.y)]


def add_seed(node: Node) -> Rewritten:
    """Gives a random node that has no seed one derived from the builder's. An imported node at the root gets none."""
    graph = node.y._graph
    if node.op not in _SAMPLERS or "seed" in node.attrs or node.foreign or (node.source and node.frame is graph.root):
        return None
    site = graph.weights.layer_names.fresh("seed").encode()
    seed = np.float32(np.random.default_rng([graph.seed, 4, *site]).integers(1, 2**30))
    return emit_at(node.opset, node, node.inputs, seed=float(seed))


def _fractions(node: Node, like: Value) -> Value:
    """Uniform numbers from 0 to below 1, in steps of 2**-24."""
    return random_levels(like, f"draw {node.attr('seed')}") * 2.0**-24


def _template(node: Node) -> Value:
    return node.x if node.operands else core.full(node.y._graph, node.attr("shape"), 0, FLOAT32)


def _uniform(node: Node) -> Value:
    fractions, low, high = _fractions(node, _template(node)), node.attr("low"), node.attr("high")
    return fractions if (low, high) == (0, 1) else fractions * (high - low) + low


def _normal(node: Node) -> Value:
    """Normal numbers by the Box-Muller transform."""
    like = _template(node)
    radius = (-2 * (1 - _fractions(node, like)).log()).sqrt()
    return radius * (_fractions(node, like) * math.tau).cos() * float(node.attr("scale")) + float(node.attr("mean"))


def _dropout(node: Node) -> Sequence[Value]:
    x, ratio, training = node.inputs
    assert x is not None
    dropped = core.op("Where", training, lift(x._graph, 0.5 if ratio is None else ratio).astype(FLOAT32), 0)
    mask = _fractions(node, x) >= dropped
    return [x * (mask.astype(x.dtype) / (1 - dropped).astype(x.dtype)), mask][: len(node.outputs)]


def _multinomial(node: Node) -> Value:
    """Each sample is the number of classes whose cumulative probability it has passed."""
    passed = node.x.astype(FLOAT32).softmax(1).cumsum(1)
    like = core.full(node.y._graph, [core.dims(node.x)[0], node.attr("sample_size")], 0, FLOAT32)
    marks = _fractions(node, like) * passed[:, -1:]
    return core.op("LessOrEqual", passed[:, :-1].unsqueeze(1), marks.unsqueeze(2)).sum(2)


_SAMPLERS: dict[str, Callable[[Node], Value]] = {
    "RandomUniform": _uniform,
    "RandomUniformLike": _uniform,
    "RandomNormal": _normal,
    "RandomNormalLike": _normal,
    "Multinomial": _multinomial,
}
