"""Nodes that onnxruntime's optimizer breaks when it moves or fuses a Transpose."""

from builder._graph.node import Node
from builder._opsets.settings import pads_of_every_axis
from builder._opsets.steps import Rewritten
from builder._workarounds.registry import again, workaround


@workaround("Pad")
def _pad_every_axis(node: Node) -> Rewritten:
    """The optimizer overlooks `axes`."""
    return None if node.input(3) is None else again(node, [node.x, pads_of_every_axis(node), node.input(2)])
