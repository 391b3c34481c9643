"""Brings every node to one opset, or says which nodes cannot be brought there."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import onnx

from builder._ir.array import core
from builder._ir.copy import Copy, CopyHooks
from builder._ir.graph import Graph
from builder._ir.node import Body, Frame, Node
from builder._ir.value import Value
from builder._onnx.apply_workarounds import KeepDropoutMasks, Workarounds
from builder._onnx.header import STANDARD, all_nodes
from builder._onnx.writer import Store, Writer, embed
from builder._ops.decompositions import DECOMPOSITIONS, decompose
from builder._ops.versions import Unsupported, emit_at, step_towards
from builder._passes.driver import Rewrites, run_pass, shaped_like_outputs
from builder._passes.keyed_random import add_seed, is_random, keyed_random
from builder._util.errors import BuildError, ConversionError
from verify import VerifyError
from verify._exports import NEWEST_OPSET, Array, find_schema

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
    forms: Callable[[], Rewrites] = list,
) -> Writer:
    """Converts a folded graph to `opset` and writes its model: for a session, or with `exporting` for export.

    `forms` makes rewrites that get each node first, those of the workarounds included.
    """
    values = [*outputs.values(), *declared]
    converted, problems = _convert(graph, values, opset, exporting, forms())
    if problems:
        raise _conversion_error(lambda other: _convert(graph, values, other, exporting)[1], opset, problems)
    outputs = {name: converted[value] for name, value in outputs.items()}
    return Writer(converted.graph, outputs, frozen, [converted[value] for value in declared], store)


def _conversion_error(problems_at: Callable[[int], Problems], opset: int, problems: Problems) -> ConversionError:
    """Lists the problems, and the opsets that work. Those are found by trying, from `opset` towards a node's own."""
    advice: dict[Node, str] = {}
    works_at = None
    for word, others in (("highest", range(opset - 1, 0, -1)), ("lowest", range(opset + 1, NEWEST_OPSET + 1))):
        pending = {node for node in problems if (node.opset < opset) == (word == "highest")}
        for other in others if pending else ():
            failing = problems_at(other)
            advice |= dict.fromkeys(pending - failing.keys(), f" The {word} opset that works is {other}.")
            pending &= failing.keys()
            if not failing:
                works_at = other
                break
    lines = dict.fromkeys(f"{node}: {reason}{advice.get(node, '')}" for node, reason in problems.items())
    ending = f"The whole model converts to opset {works_at}." if works_at else "No other opset suits all of them."
    error = ConversionError("\n  ".join([f"These nodes have no exact form at opset {opset}:", *lines]) + f"\n{ending}")
    error._works_at = works_at
    return error


def _convert(
    graph: Graph, values: Sequence[Value], opset: int, exporting: bool, forms: Rewrites = ()
) -> tuple[Copy, Problems]:
    to_opset = _ToOpset(exporting)
    copy = run_pass(graph, values, [KeepDropoutMasks(), _ScansToLoops(exporting), *forms, to_opset], opset=opset)
    return copy, to_opset.problems


class _ScansToLoops(CopyHooks):
    """Turns a Scan into a Loop if it needs the iteration number or carries a sequence, and below opset 9."""

    def __init__(self, exporting: bool) -> None:
        self._exporting = exporting

    def needs_loop(self, body: Body) -> bool:
        live = self.copy.live.values
        carries_sequence = any(value._type.containers and value in live for value in body.initial)
        return self.copy.graph.opset < 9 or carries_sequence or body.index in live or body in self._keyed_frames

    @cached_property
    def _keyed_frames(self) -> set[Frame]:
        """The frames around the random nodes whose numbers will depend on the iteration."""
        nodes = () if self._exporting else filter(is_random, self.copy.live.nodes)
        return {frame for node in nodes for frame in node.frame.chain}


class _ToOpset(CopyHooks):
    """Rewrites each node for the new graph's opset, or records in `problems` why that is impossible.

    Random numbers and workarounds come first, since their forms may be what the opset lacks.
    """

    def __init__(self, exporting: bool) -> None:
        self.problems: dict[Node, str] = {}  # by the original node
        self._exporting, self._workarounds = exporting, Workarounds(exporting)

    def __call__(self, node: Node) -> Sequence[Value]:
        try:
            if is_random(node) and (results := (add_seed if self._exporting else keyed_random)(node)):
                return results
            return self._workarounds.apply(node, self.copy) or self._convert(node)
        except (Unsupported, BuildError) as error:
            reason = str(error)
        except VerifyError as error:
            reason = error.findings[0].message.partition("\n")[0]
        original = self.copy.current
        self.problems.setdefault(original, reason if node.op == original.op else f"It needs {node.op}. {reason}")
        return node.outputs

    def _convert(self, node: Node) -> Sequence[Value]:
        opset = self.copy.graph.opset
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
            results = decompose(node)
        else:
            results = step_towards(node, opset) or self._emit_again(node, node.inputs)
        if [y.dtype for y in results] != [y.dtype for y in node.outputs]:
            raise Unsupported("Its outputs would have other dtypes.")
        return shaped_like_outputs(results, node)

    def _call(self, node: Node, inline: Callable[[Node], Sequence[Value]]) -> Sequence[Value]:
        """Inlines a local function. An export at the same opset keeps the call, unless the body needs a workaround."""
        before, problems = self._workarounds.count, dict(self.problems)
        results = inline(node)
        if self._exporting and node.opset == self.copy.graph.opset and self._workarounds.count == before:
            self.problems = problems
            return node.outputs
        return results

    def _emit_again(self, node: Node, inputs: Sequence[Any]) -> Sequence[Value]:
        """The same node, verified at the new opset."""
        results = emit_at(self.copy.graph.opset, node, inputs)
        for new, old in zip(results, node.outputs, strict=True):
            new._name, new._type = old.name, old._type if new.dtype == old.dtype else new._type
        assert results[0]._node
        results[0]._node.failure_message, results[0]._node.source = node.failure_message, node.source
        return results

    def _check_frames(self, node: Node) -> Sequence[Value]:
        opset, containers = self.copy.graph.opset, {kind for y in node.outputs for kind in y._type.containers}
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
        """Checks that each standard op in a foreign node, which is written unchanged, is the same at both opsets."""
        for inner in all_nodes([source]):
            op = inner.op_type
            if inner.domain in STANDARD and find_schema(op, node.opset) is not find_schema(op, self.copy.graph.opset):
                untyped = "An input has no known dtype. Declare it in value_info."
                raise Unsupported(
                    untyped if inner is source else f"Its subgraph cannot be rewritten, and {op} changed."
                )
        return node.outputs
