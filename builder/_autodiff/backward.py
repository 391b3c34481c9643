"""The backward pass: walks the nodes in reverse, applies their gradient rules and adds up the contributions."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np
from attrs import evolve

from builder._autodiff.cotangent import Cotangent, align
from builder._autodiff.custom import apply_rule
from builder._autodiff.flow import sources
from builder._autodiff.loop import through_loop
from builder._autodiff.parts import Parts
from builder._ir.array import core
from builder._ir.branches import filler, join
from builder._ir.graph import BASE_OPSET, Graph
from builder._ir.node import Frame, Node, next_serial
from builder._ir.value import Value
from builder._ir.walk import Live, reachable
from builder._ops import traits
from builder._ops.broadcast import sum_to
from builder._ops.cotangents import as_cotangent, is_integer, widened_node, zeros_like
from builder._ops.decompositions import DECOMPOSITIONS, decompose
from builder._ops.gradients import INPUT_RULES, JOINT_RULES, REFUSED
from builder._ops.versions import Unsupported, step_towards
from builder._util.errors import MissingGradientError

Cotangents = dict[Value, Cotangent]


def backward(graph: Graph, seeds: Sequence[tuple[Value, Value]], xs: Sequence[Value], since: int = 0) -> Cotangents:
    """Returns the cotangents of those `xs` that the `seeds`, pairs of a value and its cotangent, reach."""
    ys = [y for y, _ in seeds]
    walk = _BackwardPass(graph, Live(ys, since, custom_gradients=True), xs, ys)
    with graph.marking("backward"):
        return walk.run([(y, Cotangent(cotangent)) for y, cotangent in seeds], *graph.frame.chain)


class _BackwardPass:
    """One backward pass from `ys` to `xs` over the `live` nodes. It goes no further than `ends`."""

    def __init__(
        self, graph: Graph, live: Live, xs: Sequence[Value], ys: Sequence[Value], ends: Collection[Value] = ()
    ) -> None:
        self._graph, self._live, self._xs = graph, live, xs
        edges = [(source, value) for value in live.computed if value not in ends for source in sources(value)]
        # The values on a path from one of `xs` to one of `ys`, and those of them that pass a cotangent on.
        self._active = reachable(xs, edges) & reachable(ys, ((value, source) for source, value in edges))
        self._passing = {value for source, value in edges if source in self._active}

    def run(self, seeds: Sequence[tuple[Value, Cotangent]], *frames: Frame) -> Cotangents:
        totals: Cotangents = {}
        for y, g in seeds:
            self.accumulate(totals, y, g)
        self.propagate(totals, *frames)
        return {x: totals[x] for x in self._xs if x in totals}

    def accumulate(self, totals: Cotangents, value: Value, g: Cotangent) -> None:
        """Adds a contribution to the cotangent of `value`."""
        if value in self._active:
            g = evolve(g, value=core.shaped_like(as_cotangent(g.value), value))
            totals[value] = totals[value] + g if value in totals else g

    def propagate(self, totals: Cotangents, *frames: Frame) -> None:
        """Sends the cotangents of each node's outputs to its inputs, from the last node of `frames` to the first."""
        parts = Parts()

        def complete(values: Sequence[Value]) -> None:
            for value in values:
                for g in parts.release(value):
                    self.accumulate(totals, value, g)

        for node in reversed(self._live.nodes_in(*frames)):
            complete(node.outputs)
            arrived = {y: totals[y] for y in node.outputs if y in totals and y in self._passing}
            if not arrived:
                continue
            try:
                with self._graph.deriving(node.origin.part_of(node.op)):
                    contributions = self._through_if(node, arrived) if node.branches else self._through(node, arrived)
                    for value, g in contributions:
                        if not parts.hold(value, g):
                            self.accumulate(totals, value, g)
            except Unsupported as error:
                raise MissingGradientError(f"{node} has no gradient. {error}") from None
        complete(parts.values)

    def _through(self, node: Node, arrived: Cotangents) -> list[tuple[Value, Cotangent]]:
        aligned = align(list(arrived.values()))
        values, reached = {y: g.value for y, g in zip(arrived, aligned, strict=True)}, aligned[0].reached
        if node.body:
            contributions = through_loop(node.body, values, self._active, self._through_iteration)
            return [(x, g.only_if(reached)) for x, g in contributions]
        custom = node.custom_gradient
        gradients = apply_rule(node, custom, values) if custom else self._differentiate(node, values)
        return [(x, Cotangent(g, reached, is_masked=False)) for x, g in gradients]

    def _through_iteration(self, seeds: Sequence[tuple[Value, Cotangent]], xs: Sequence[Value]) -> Cotangents:
        ys, body = [y for y, _ in seeds], self._graph.frame
        live = Live(ys, within=body, custom_gradients=True)
        return _BackwardPass(self._graph, live, xs, ys, set(xs)).run(seeds, body)

    def _differentiate(self, node: Node, cotangents: Mapping[Value, Value]) -> list[tuple[Value, Value]]:
        wanted = {index: x for index, x in enumerate(node.inputs) if x is not None and x in self._active}
        if node.opset < BASE_OPSET or node.op in DECOMPOSITIONS or node.inline:
            rewritten = self._through_rewrite(node, cotangents, list(wanted.values()))
            if rewritten is not None:
                return rewritten
        wide = widened_node(node, integers=any(is_integer(x.dtype) for x in wanted.values()))
        gradients: Mapping[int, Value | None]
        if node.op in JOINT_RULES:
            gradients = dict(enumerate(JOINT_RULES[node.op](wide, [cotangents.get(y) for y in node.outputs])))
        else:
            _check_rules_exist(node, list(wanted))
            gradients = {index: INPUT_RULES[node.op][index](wide, cotangents[node.y]) for index in wanted}
        found = [(x, g) for index, x in wanted.items() if (g := gradients[index]) is not None]
        broadcasts = node.op in traits.BROADCASTING or node.op == "Expand"  # their rules give the output's shape
        return [(x, sum_to(g, x)) for x, g in found] if broadcasts else found

    def _through_rewrite(
        self, node: Node, cotangents: Mapping[Value, Value], wanted: list[Value]
    ) -> list[tuple[Value, Value]] | None:
        """Differentiates the node's newer version or its decomposition, if it has one."""
        graph = self._graph
        here = evolve(node, inputs=tuple(None if x is None else graph.read(x) for x in node.inputs))
        here.outputs = node.outputs
        since = next_serial()
        results = node.inline(here) if node.inline else step_towards(here, max(node.opset, BASE_OPSET))
        if results is None and node.op in DECOMPOSITIONS and node.op not in {*INPUT_RULES, *JOINT_RULES}:
            results = decompose(here)
        if results is None:
            return None
        originals = {graph.read(x): x for x in wanted}
        seeds = [(results[y._index], g) for y, g in cotangents.items()]
        return [(originals[x], g.masked()) for x, g in backward(graph, seeds, list(originals), since).items()]

    def _through_if(self, node: Node, arrived: Cotangents) -> list[tuple[Value, Cotangent]]:
        """Differentiates an If by an If on the same condition, whose branches are the backward passes of its own."""
        graph = self._graph
        mirrors = [graph.new_frame(mirrors=branch) for branch in node.branches]
        sides = [self._through_branch(mirror, arrived) for mirror in mirrors]
        captures = list({**sides[0], **sides[1]})
        # For each capture, whether each side sends it a cotangent: never, always, or by a flag.
        sent = [tuple(x in side and _flag(side[x]) for side in sides) for x in captures]
        flags = list({_key(pair): pair for pair in sent if pair[0] is not pair[1]}.values())
        weights = [x for x in captures if x._kind == "param"]
        for position, (mirror, side) in enumerate(zip(mirrors, sides, strict=True)):
            with graph.inside(mirror):
                gradients = [side[x].value if x in side else zeros_like(x) for x in captures]
                gradients += [_unmasked(side[x]) if x in side else filler(graph, as_cotangent(x)) for x in weights]
                mirror.outputs = gradients + [self._as_value(pair[position]) for pair in flags]
        results = join(graph, node.x, *mirrors)
        unmasked = dict(zip(weights, results[len(captures) :], strict=False))
        joined = dict(zip(map(_key, flags), results[len(captures) + len(weights) :], strict=True))
        contributions = []
        for x, pair, gradient in zip(captures, sent, results, strict=False):
            flag = joined.get(_key(pair), pair[0])
            reached = None if isinstance(flag, bool) else flag
            is_masked = all(side[x].is_masked or side[x].reached is None for side in sides if x in side)
            contributions.append((x, Cotangent(gradient, reached, is_masked, unmasked.get(x))))
        return contributions

    def _through_branch(self, mirror: Frame, arrived: Cotangents) -> Cotangents:
        """The cotangents that one branch sends to the outer values that it captures."""
        branch = mirror.mirrors
        assert branch
        totals: Cotangents = {}
        with self._graph.inside(mirror):
            for y, g in arrived.items():
                self.accumulate(totals, branch.outputs[y._index], g)
            self.propagate(totals, branch)
        return {x: g for x, g in totals.items() if x._frame is not branch}

    def _as_value(self, flag: Value | bool) -> Value:
        return self._graph.constant(np.array(flag)) if isinstance(flag, bool) else flag


def _flag(g: Cotangent) -> Value | bool:
    return True if g.reached is None else g.reached


def _unmasked(g: Cotangent) -> Value:
    return g.value if g.unmasked is None else g.unmasked


def _key(pair: tuple[Value | bool, ...]) -> tuple[int, ...]:
    """A key by identity. A tuple would compare its items with ==, which on values makes a node."""
    return tuple(map(id, pair))


def _check_rules_exist(node: Node, wanted: list[int]) -> None:
    if node.foreign:
        standard = "An input has no known dtype. Declare it in the model's value_info."
        raise Unsupported(
            standard if node.source and not node.source.domain else "Give it one with b.register_gradient."
        )
    if node.op not in INPUT_RULES:
        raise Unsupported(REFUSED.get(node.op, f"There is no rule for {node.op}. Write it with other ops."))
    for index in wanted:
        if index not in INPUT_RULES[node.op]:
            name = node.schema.input(index).name
            raise Unsupported(f"There is no rule for its input {name}. Give {name} a value that is not trained.")
