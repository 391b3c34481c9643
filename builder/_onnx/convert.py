"""Brings every node to one opset, or says which nodes cannot be brought there."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import onnx

from builder._ir.array import core
from builder._ir.graph import Graph
from builder._ir.node import Body, Frame, Node
from builder._ir.value import Value
from builder._onnx.header import all_nodes
from builder._onnx.reader import STANDARD
from builder._onnx.writer import Store, Writer, embed
from builder._ops.decompositions import DECOMPOSITIONS
from builder._ops.versions import Rewrite, Rewritten, Unsupported, emit_at, step_towards
from builder._ops.workarounds.common import PatternValue
from builder._ops.workarounds.registry import NOT_FOR_EXPORT, NOT_FOR_IMPORTED, OLDEST_LOADABLE, WORKAROUNDS
from builder._passes.copy import Copy
from builder._passes.keyed_random import is_draw, keyed, seeded
from builder._util.errors import BuildError, ConversionError
from verify import VerifyError
from verify._exports import NEWEST_OPSET, SENSITIVE, Array, find_schema, magnified_tails

Problems = Mapping[Node, str]


def write(
    graph: Graph,
    outputs: Mapping[str, Value],
    opset: int,
    frozen: Mapping[str, Array],
    declared: Sequence[Value] = (),
    store: Store = embed,
    *,
    exporting: bool = False,
) -> Writer:
    """The model of a folded graph at `opset`, for a session or else for export."""
    values = [*outputs.values(), *declared]
    converted = _Conversion(graph, values, opset, exporting)
    if converted.problems:
        raise _refusal(lambda other: _Conversion(graph, values, other, exporting).problems, opset, converted.problems)
    outputs = {name: converted[value] for name, value in outputs.items()}
    return Writer(converted.graph, outputs, frozen, [converted[value] for value in declared], store)


def _refusal(problems_at: Callable[[int], Problems], opset: int, problems: Problems) -> ConversionError:
    """The opsets that it names are found by converting to them, from `opset` towards each node's own."""
    advice: dict[Node, str] = {}
    whole = None
    for word, others in (("highest", range(opset - 1, 0, -1)), ("lowest", range(opset + 1, NEWEST_OPSET + 1))):
        pending = {node for node in problems if (node.opset < opset) == (word == "highest")}
        for other in others if pending else ():
            failing = problems_at(other)
            advice |= dict.fromkeys(pending - failing.keys(), f" The {word} opset that works is {other}.")
            pending &= failing.keys()
            if not failing:
                whole = other
                break
    lines = dict.fromkeys(f"{node}: {reason}{advice.get(node, '')}" for node, reason in problems.items())
    ending = f"The whole model converts to opset {whole}." if whole else "No other opset suits all of them."
    error = ConversionError("\n  ".join([f"These nodes have no exact form at opset {opset}:", *lines]) + f"\n{ending}")
    error._works_at = whole
    return error


class _Conversion(Copy):
    def __init__(self, source: Graph, outputs: Iterable[Value], opset: int, exporting: bool) -> None:
        self._exporting = exporting
        self.problems: dict[Node, str] = {}  # by the node of `source`
        self._copying: list[Node] = []
        self._applying: set[Rewrite] = set()
        self._worked_around = 0
        super().__init__(source, outputs, opset)

    def copy(self, node: Node, outputs: list[Value]) -> Sequence[Value]:
        self._copying.append(node)
        copies = super().copy(node, outputs)
        self._copying.pop()
        return copies

    def rewrite(self, node: Node) -> Sequence[Value]:
        try:
            if is_draw(node) and (drawn := (seeded if self._exporting else keyed)(node)):
                return drawn
            return (node.op in WORKAROUNDS and self._work_around(node)) or self._convert(node)
        except (Unsupported, BuildError) as error:
            reason = str(error)
        except VerifyError as error:
            reason = error.findings[0].message.partition("\n")[0]
        original = self._copying[-1]
        self.problems.setdefault(original, reason if node.op == original.op else f"It needs {node.op}. {reason}")
        return node.outputs

    def copy_node(self, node: Node) -> Sequence[Value]:
        if node.op != "Dropout" or node.input(2) is None or any(mask in self.live.values for mask in node.outputs[1:]):
            return super().copy_node(node)
        # onnxruntime's optimizer deletes a Dropout whose mask nobody reads, in training mode too.
        inputs = [None if value is None else self[value] for value in node.inputs]
        y, mask = self.graph.emit("Dropout", inputs, node.attrs, 2, node.opset)
        return [core.op("Where", mask, y, 0), mask][: len(node.outputs)]

    def keeps_scan(self, body: Body) -> bool:
        """A Scan knows no trip number and carries no sequence, and at opset 8 it has another form."""
        sequences = any(value._type.containers and value in self.live.values for value in body.initial)
        counts_trips = body.index in self.live.values or body in self._keyed_frames
        return self.graph.opset >= 9 and not counts_trips and not sequences

    @cached_property
    def _keyed_frames(self) -> set[Frame]:
        draws = () if self._exporting else filter(is_draw, self.live.nodes)
        return {frame for node in draws for frame in node.frame.chain}

    def _work_around(self, node: Node) -> Rewritten:
        for workaround in WORKAROUNDS[node.op]:
            if workaround in self._applying or node.foreign or self.graph.opset < OLDEST_LOADABLE:
                continue
            if self._exporting and not self._suits_export(workaround, self._copying[-1]):
                continue
            self._applying.add(workaround)
            try:
                results = workaround(node)
            finally:
                self._applying.remove(workaround)
            if results is not None:
                self._worked_around += 1
                for new, old in zip(results, node.outputs, strict=True):
                    if new._serial > old._serial:
                        new._name = old.name
                return list(map(core.shaped_like, results, node.outputs))
        return None

    def _suits_export(self, workaround: Rewrite, original: Node) -> bool:
        if workaround in NOT_FOR_IMPORTED and original.source is not None:
            return original.y._serial in self._magnified
        return workaround not in NOT_FOR_EXPORT

    @cached_property
    def _magnified(self) -> set[Hashable]:
        """The values whose small errors a later node makes large."""
        readers = [PatternValue(node.y) for node in self.live.nodes if node.op in SENSITIVE and not node.foreign]
        return {x.key for reader in readers for x in magnified_tails(reader)}

    def _convert(self, node: Node) -> Sequence[Value]:
        opset = self.graph.opset
        if node.frames:
            return self._check_frames(node)
        if node.inline:
            return self._call(node, node.inline)
        if node.opset == opset or node.op == "Identity":
            return node.outputs
        if node.source and node.foreign:
            return self._check_foreign(node, node.source)
        schema = find_schema(node.op, opset)
        if schema is node.schema:
            return node.outputs
        if schema is None and node.op in DECOMPOSITIONS:
            results = DECOMPOSITIONS[node.op](node)
        else:
            results = step_towards(node, opset) or self._emit_again(node, node.inputs)
        if [y.dtype for y in results] != [y.dtype for y in node.outputs]:
            raise Unsupported("Its outputs would have other dtypes.")
        return [core.shaped_like(new, old) for new, old in zip(results, node.outputs, strict=True)]

    def _call(self, node: Node, inline: Callable[[Node], Sequence[Value]]) -> Sequence[Value]:
        """The nodes of a local function. An export at its opset keeps the call, unless they need a workaround."""
        before, problems = self._worked_around, dict(self.problems)
        results = inline(node)
        if self._exporting and node.opset == self.graph.opset and self._worked_around == before:
            self.problems = problems
            return node.outputs
        return results

    def _emit_again(self, node: Node, inputs: Sequence[Any]) -> Sequence[Value]:
        """The same node, verified at the new opset."""
        results = emit_at(self.graph.opset, node, inputs)
        for new, old in zip(results, node.outputs, strict=True):
            new._name, new._type = old.name, old._type if new.dtype == old.dtype else new._type
        assert results[0]._node
        results[0]._node.guards, results[0]._node.source = node.guards, node.source
        return results

    def _check_frames(self, node: Node) -> Sequence[Value]:
        opset, containers = self.graph.opset, {kind for y in node.outputs for kind in y._type.containers}
        if containers and opset < (16 if "optional" in containers else 13):
            raise Unsupported("It gives a sequence or an optional value.")
        if node.body and node.body.sources and opset < 9:
            raise Unsupported("Before opset 9 there is no such Scan.")
        if node.branches and opset < 11:
            then, otherwise = node.branches
            if not (node.source and node.opset < 11) and not all(map(core.same_shape, then.outputs, otherwise.outputs)):
                raise Unsupported("Its branches give different shapes.")
        return node.outputs

    def _check_foreign(self, node: Node, source: onnx.NodeProto) -> Sequence[Value]:
        """It is written as it came, so each standard op in it must be the same at both opsets."""
        for inner in all_nodes([source]):
            op = inner.op_type
            if inner.domain in STANDARD and find_schema(op, node.opset) is not find_schema(op, self.graph.opset):
                untyped = "An input has no known dtype. Declare it in value_info."
                raise Unsupported(
                    untyped if inner is source else f"Its subgraph cannot be rewritten, and {op} changed."
                )
        return node.outputs
