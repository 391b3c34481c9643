"""The pass that replaces groups of nodes by the custom ops of a compiled library."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path

import onnx

from builder._cpu.native.emitter import DOMAIN, Kernel, Library
from builder._cpu.native.expressions import SUMS, is_fusible
from builder._cpu.native.groups import find_groups
from builder._cpu.native.recompute import Plan
from builder._cpu.native.toolchain import shared_library
from builder._cpu.native.views import is_view
from builder._cpu.private_ops import import_domain
from builder._ir.copy import Copy, CopyHooks
from builder._ir.foreign import foreign_node
from builder._ir.graph import Graph
from builder._ir.node import Node
from builder._ir.value import Value
from builder._ir.walk import Live
from builder._ops import traits
from builder._passes.driver import run_pass


def fuse(graph: Graph, outputs: Iterable[Value]) -> tuple[Copy, Path | None]:
    """Returns a copy with fused nodes, and the library that a session needs for them, if there are any."""
    fusion = _Fusion()
    copy = run_pass(graph, outputs, [fusion])
    import_domain(copy.graph, DOMAIN)
    return copy, shared_library(fusion.library.source()) if fusion.library else None


class _Uses:
    """Which nodes use each value, and which nodes can be fused. An If or a loop uses what its subgraphs do."""

    def __init__(self, live: Live, outputs: Iterable[Value]) -> None:
        self.users: dict[Value, set[Node | None]] = {y: {None} for y in outputs}  # None is outside the value's frame
        self.needs: dict[Node, dict[Node, None]] = {}
        for source, value in live.dependencies():
            user = value._node or value._frame.owner
            while user and user.frame is not source._frame:
                user = user.frame.owner
            self.users.setdefault(source, set()).add(user)
            if user and source._node and user is not source._node:
                self.needs.setdefault(user, {})[source._node] = None

        # onnxruntime computes these once, when it loads the graph.
        constants = {leaf for leaf in live.leaves if leaf._array is not None}
        for node in live.nodes:
            if not node.frames and node.schema.deterministic and constants.issuperset(node.operands):
                constants.update(node.outputs)
        self.fusible = {node for node in live.nodes if node.y not in constants and is_fusible(node)}

        self.views: set[Value] = set()  # that only kernels read, and so need no copy
        for node in reversed(live.nodes):
            for y in node.outputs:
                if y not in constants and is_view(y) and all(map(self._reads_in_place, self.users.get(y, ()))):
                    self.views.add(y)

    def _reads_in_place(self, user: Node | None) -> bool:
        return user is not None and (user in self.fusible or self.views.issuperset(user.outputs))


class _Fusion(CopyHooks):
    def __init__(self) -> None:
        self.library = Library()
        self._kernels: dict[Node, Kernel] = {}  # by the first node of each group
        self._results: dict[Value, Value] = {}

    @cached_property
    def _uses(self) -> _Uses:
        return _Uses(self.copy.live, self.copy.originals)

    def reordered(self, nodes: list[Node]) -> list[Node]:
        uses = self._uses
        groups = find_groups(nodes, uses.fusible, uses.needs)
        fused = [group for group in groups if group.shape is not None and self._gains(group.nodes)]
        plan = Plan(fused, uses.users)
        for group in fused:
            if group.shape is not None and (outputs := plan.outputs(group)):
                self._kernels[group.nodes[0]] = Kernel(plan.nodes(group), group.shape, outputs, uses.views)
        return [node for group in groups for node in group.nodes]

    def _gains(self, nodes: Sequence[Node]) -> bool:
        """One node alone is left to onnxruntime, which may fuse it with a product, unless its kernel there is slow."""
        working = [node for node in nodes if node.op != "Identity"]
        saves_a_copy = any(self._is_copy(x) for node in nodes for x in node.operands)
        return saves_a_copy or len(working) > 1 or any(node.op in ("Where", *SUMS) for node in working)

    def _is_copy(self, x: Value) -> bool:
        """Whether a kernel reads in place what onnxruntime would copy."""
        while x._node and x in self._uses.views and x._node.op in traits.VIEWS:
            x = x._node.x
        return x in self._uses.views

    def before_node(self, node: Node) -> Sequence[Value] | None:
        graph = self.copy.graph
        if kernel := self._kernels.get(node):
            proto = onnx.NodeProto(op_type=self.library.add(kernel), domain=DOMAIN)
            fused = foreign_node(graph, proto, [self.copy[x] for x in kernel.inputs], graph.opset, pure=True)
            results = graph.add(fused, [y._type for y in kernel.outputs], [y.name for y in kernel.outputs])
            self._results.update(zip(kernel.outputs, results, strict=True))
        # The group's other nodes are copied too, but nothing reads those copies.
        return [self._results[node.y]] if node.y in self._results else None
