"""Writes onnxruntime's own ops in standard ones, for a forward pass that will be differentiated."""

from contextlib import suppress

from builder._ir.copy import CopyHooks
from builder._ir.node import Node
from builder._ops.contrib.registry import contrib_op
from builder._ops.versions import Rewritten, Unsupported
from builder._passes.driver import shaped_like_outputs


class StandardOps(CopyHooks):
    """Decomposes each such node, unless it keeps its weights packed or has a gradient rule of the user's."""

    def __call__(self, node: Node) -> Rewritten:
        entry = None if self.copy.current.custom_gradient else contrib_op(node)
        if entry and not entry.keep_kernel:
            with suppress(Unsupported):  # if the node needs a gradient, the backward pass says why it has none
                return shaped_like_outputs(entry.decompose(node), node)
        return None
