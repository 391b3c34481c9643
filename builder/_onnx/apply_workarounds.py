"""Applies the workarounds for onnxruntime's faults while a model is converted."""

from collections.abc import Hashable, Sequence

from builder._ir.array import core
from builder._ir.copy import Copy, CopyHooks
from builder._ir.node import Node
from builder._ir.value import Value
from builder._ops.versions import Rewrite, Rewritten
from builder._ops.workarounds.common import PatternValue
from builder._ops.workarounds.registry import NOT_FOR_EXPORT, NOT_FOR_IMPORTED, OLDEST_LOADABLE, WORKAROUNDS
from builder._passes.driver import shaped_like_outputs
from verify._exports import SENSITIVE, magnified_tails


class Workarounds:
    """Applies the registered workarounds in one pass, and counts those that changed a node."""

    def __init__(self, exporting: bool) -> None:
        self.count = 0
        self._exporting = exporting
        self._applying: set[Rewrite] = set()  # a workaround does not see the nodes that it makes
        self._magnified: set[Hashable] | None = None

    def apply(self, node: Node, copy: Copy) -> Rewritten:
        """Returns the results of the first workaround that replaces `node`, which is a new node of `copy`."""
        for workaround in WORKAROUNDS.get(node.op, ()):
            if workaround in self._applying or node.inline or copy.graph.opset < OLDEST_LOADABLE:
                continue
            if self._exporting and not self._suits_export(workaround, copy):
                continue
            self._applying.add(workaround)
            try:
                results = workaround(node)
            finally:
                self._applying.remove(workaround)
            if results is not None:
                self.count += 1
                for new, old in zip(results, node.outputs, strict=True):
                    if new._serial > old._serial:
                        new._name = old.name
                return shaped_like_outputs(results, node)
        return None

    def _suits_export(self, workaround: Rewrite, copy: Copy) -> bool:
        if workaround not in NOT_FOR_IMPORTED or copy.current.source is None:
            return workaround not in NOT_FOR_EXPORT
        if self._magnified is None:
            self._magnified = _magnified(copy.live.nodes)
        return copy.current.y._serial in self._magnified


def _magnified(nodes: Sequence[Node]) -> set[Hashable]:
    """The serials of the values whose small errors a later node makes large."""
    readers = [PatternValue(node.y) for node in nodes if node.op in SENSITIVE and not node.foreign]
    return {x.key for reader in readers for x in magnified_tails(reader)}


class KeepDropoutMasks(CopyHooks):
    """Gives a Dropout's mask a reader. Without one, onnxruntime's optimizer deletes the node, in training mode too."""

    def before_node(self, node: Node) -> Sequence[Value] | None:
        copy = self.copy
        if node.op != "Dropout" or node.input(2) is None or any(mask in copy.live.values for mask in node.outputs[1:]):
            return None
        y, mask = copy.graph.emit("Dropout", copy.inputs_of(node), node.attrs, 2, node.opset)
        return [core.op("Where", mask, y, 0), mask][: len(node.outputs)]
