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
_FOR_IMPORTED: dict[str, Rewrite] = {"Loop": loops.state_condition}  # reading drops a condition that is always true


def portable(values: Sequence[Value], opset: int, frozen: Container[str]) -> list[Value]:
    """Returns equals of the values of a folded graph, in which the `frozen` weights will be initializers.

    Imported nodes stay as their file had them, unless the graph differentiates them.
    """
    nodes = Live(values).nodes
    has_gradients = any(node.origin.phase == "backward" for node in nodes)
    forms = _Forms(frozen, keep_imported=not has_gradients)
    if opset < _OLDEST or not any(map(forms.form_of, nodes)):
        return list(values)
    return run_pass(values[0]._graph, values, [forms, CommonSubexpressions(Identities())]).outputs


class _Forms(CopyHooks):
    """Offers each copied node to the form for its op. The nodes that a form makes stay as they are."""

    def __init__(self, frozen: Container[str], keep_imported: bool) -> None:
        self._frozen, self._busy = frozen, False
        self._forms: dict[str, Rewrite] = {
            **operators.FORMS,
            **dict.fromkeys(hashing.OPS, hashing.in_int32),
            "If": branches.portable_if,
            "Loop": loops.portable_loop,
            "Scan": partial(loops.carry_outer_values, frozen=frozen),
        }
        self._for_imported = _FOR_IMPORTED if keep_imported else self._forms

    def form_of(self, node: Node) -> Rewrite | None:
        if node.foreign or (node.op in hashing.OPS and not hashing.is_unsigned(node)):
            return None
        return (self._for_imported if node.source else self._forms).get(node.op)

    def needs_loop(self, body: Body) -> bool:
        assert body.owner
        return bool(self.form_of(body.owner)) and loops.needs_loop(body, self.copy.live, self._frozen)

    def __call__(self, node: Node) -> Rewritten:
        original = self.copy.current  # an If or a loop learns only later that it was imported
        form = None if self._busy else self.form_of(original if node.frames and original.op == node.op else node)
        if form is None:
            return None
        self._busy = True
        try:
            results = form(node)
        finally:
            self._busy = False
        return results and shaped_like_outputs(results, node)
