"""The pass that gives an exported graph its portable forms. Our own sessions do without them."""

from collections.abc import Container, Sequence
from functools import partial

from builder._ir.copy import CopyHooks
from builder._ir.node import Body, Node
from builder._ir.value import Value
from builder._ir.walk import Live
from builder._onnx.portable import branches, hashing, loops, operators
from builder._ops.versions import Rewrite, Rewritten
from builder._passes.driver import run_pass, shaped_like_outputs
from builder._passes.simplify import CommonSubexpressions, Identities

_OLDEST = 11  # the forms need Range and Gather's negative axes, which older opsets lack


def portable(values: Sequence[Value], opset: int, frozen: Container[str]) -> list[Value]:
    """Returns equals of the values of a folded graph, in which the `frozen` weights will be initializers.

    Imported nodes stay as their file had them, unless the graph differentiates them.
    """
    nodes = Live(values).nodes
    has_gradients = any(node.origin.phase == "backward" for node in nodes)
    forms = _Forms(opset, frozen, keep_imported=not has_gradients)
    if opset < _OLDEST or not any(map(forms.may_change, nodes)):
        return list(values)
    return run_pass(values[0]._graph, values, [forms, CommonSubexpressions(Identities())]).outputs


class _Forms(CopyHooks):
    """Offers each copied node to the form for its op. The nodes that a form makes stay as they are."""

    def __init__(self, opset: int, frozen: Container[str], keep_imported: bool) -> None:
        self._frozen, self._keep_imported, self._busy = frozen, keep_imported, False
        self._forms: dict[str, Rewrite] = {
            **operators.FORMS,
            **dict.fromkeys(hashing.OPS, partial(hashing.in_int32, opset)),
            "If": branches.portable_if,
            "Loop": loops.portable_loop,
            "Scan": partial(loops.carry_outer_values, frozen=frozen),
        }

    def may_change(self, node: Node) -> bool:
        if node.foreign or (node.source and self._keep_imported):
            return False
        return hashing.is_unsigned(node) if node.op in hashing.OPS else node.op in self._forms

    def needs_loop(self, body: Body) -> bool:
        assert body.owner
        return self.may_change(body.owner) and loops.needs_loop(body, self.copy.live, self._frozen)

    def __call__(self, node: Node) -> Rewritten:
        if self._busy or not self.may_change(self.copy.current) or not self.may_change(node):
            return None
        self._busy = True
        try:
            results = self._forms[node.op](node)
        finally:
            self._busy = False
        return results and shaped_like_outputs(results, node)
