"""The portable form of If."""

import numpy as np

from builder._ir.array import core
from builder._ir.array.core import op
from builder._ir.branches import merge
from builder._ir.node import Frame, Node
from builder._ir.value import Value
from builder._ops.versions import Rewritten


def portable_if(node: Node) -> Rewritten:
    """Gives each output a rank where only a placeholder hid it, since OpenVINO needs every rank."""
    then, otherwise = node.branches
    _replace_empty_constants(then, otherwise)
    _replace_empty_constants(otherwise, then)
    for y, first, second in zip(node.outputs, then.outputs, otherwise.outputs, strict=True):
        if y._type.shape is None:
            y._type = merge(first._type, second._type)
    return list(map(kept_alive, node.outputs))


def kept_alive(y: Value) -> Value:
    """Expands an If's result to its own shape, if that is symbolic.

    OpenVINO lends that result's memory to later tensors, and loses its elements when it makes room for a larger one.
    It keeps what is read by a node whose shape depends on data. It would remove a Reshape, and a Slice hides sizes.
    """
    if y._type.containers or y._type.shape is None or core.fixed_shape(y) is not None:
        return y
    return core.shaped_like(op("Expand", y, op("Shape", y)), y)


def _replace_empty_constants(branch: Frame, other: Frame) -> None:
    """OpenVINO reads an empty initializer as a scalar, so a node makes each."""
    for at, (value, opposite) in enumerate(zip(branch.outputs, other.outputs, strict=True)):
        if value._array is not None and not value._array.size and value.dtype.kind in "biuf":
            is_filler = value.name == "filler" and opposite._type.shape
            shape = value._graph.constant(np.array((0,) * opposite.ndim if is_filler else value._array.shape))
            with value._graph.inside(branch):
                branch.outputs[at] = op("ConstantOfShape", shape, value=np.zeros(1, value.dtype))
