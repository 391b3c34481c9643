"""The gradient of a Loop or a Scan: a Loop over the same iterations, last to first.

It carries the cotangents of the carried values, and a sum for each outer value that the body reads. Rows that the
body gathers from an outer value are stacked instead, and scattered once, so no iteration pays for all of it. The
factors of a weight's gradient are stacked too, and multiplied once.
"""

from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np

from builder._autodiff.cotangent import Cotangent
from builder._autodiff.products import Product, as_products
from builder._autodiff.tape import recompute, tape
from builder._ir import loops
from builder._ir.array import core, shapes
from builder._ir.node import Body, Node
from builder._ir.value import Value
from builder._ir.walk import Live
from builder._ops.assertions import runtime_assert
from builder._ops.cotangents import add, cotangent_type, zeros_like
from builder._ops.scatter_add import place_along, scatter_along
from builder._ops.versions import Unsupported

# Runs a backward pass in the open frame: from seeds to the cotangents of some values.
Backward = Callable[[Sequence[tuple[Value, Cotangent]], Sequence[Value]], Mapping[Value, Cotangent]]

_MAX_FACTORS = 4  # the size of the stacked factors, as a multiple of what the backward loop reads from stacks anyway


def through_loop(
    body: Body, cotangents: Mapping[Value, Value], active: Collection[Value], backward: Backward
) -> list[tuple[Value, Cotangent]]:
    """Returns what the cotangents of a loop's outputs send to the outer values that are `active`."""
    given = {y._index: g for y, g in cotangents.items()}
    carried = [value for value in body.initial if value in active]
    # A carried cotangent needs a flag unless every iteration reaches it. With subgraphs, each gets one unchecked.
    nested = any(node.frames for node in Live(body.outputs, within=body).nodes)
    flagged = {value for value in carried if nested or body.position[value] not in given}
    while unflagged := (loop := _BackwardLoop(body, given, carried, flagged, active, backward)).unflagged:
        flagged |= unflagged
    return loop.close()


class _BackwardLoop:
    """Builds the backward loop. The cotangents of the `flagged` carried values get a flag that is carried too.

    If `unflagged` is not empty, those values need a flag as well, and the loop must be built again.
    """

    def __init__(
        self,
        forward: Body,
        given: Mapping[int, Value],
        carried: Sequence[Value],
        flagged: Collection[Value],
        active: Collection[Value],
        backward: Backward,
    ) -> None:
        self._graph = graph = forward.index._graph
        self._forward, self._invariant = forward, loops.LoopInvariantSizes(forward)
        self._count, self._has_run = self._count_iterations()
        self._body = body = loops.open_body(graph)
        self._nexts: dict[Value, Value] = {}
        self._flags: dict[Value | None, Value | None] = {None: None}

        self._incoming = {x: self._carry_cotangent(x, given.get(forward.position[x]), x in flagged) for x in carried}
        seeds = {forward.position[x]: g for x, g in self._incoming.items()}
        last = self._count - 1
        with graph.inside(body):
            self._index = last - body.index
            seeds |= {at: Cotangent(core.op("Gather", g, self._index)) for at, g in given.items() if at not in seeds}
            self._iteration = recompute(forward, [forward.outputs[at] for at in seeds], self._index)
            self._copy = copy = self._iteration.copy
            outer = [forward.sources.get(x, x) for x in copy.live.leaves if x in active and x not in forward.initial]
            self._captures = {copy[x]: x for x in outer}
            ys = copy.outputs
            self._gathers = [node for node in Live(ys, within=body).nodes_in(body) if self._takes_rows(node)]
            starts = {copy[x]: x for x in carried if x in copy.live.values}
            xs = [*starts, *self._captures, *(node.y for node in self._gathers)]
            self._cotangents = backward(list(zip(ys, seeds.values(), strict=True)), xs)
        self._iteration.read_collected()
        self._outgoing = {x: self._cotangents[start] for start, x in starts.items() if start in self._cotangents}
        sure = {x for x, g in self._outgoing.items() if g.reached is None}
        self.unflagged = {x for x in carried if x not in flagged and x not in sure}

    def close(self) -> list[tuple[Value, Cotangent]]:
        """Adds the loop to the graph, and returns what it sends to the outer values."""
        passed = [(self._forward.initial[x], self._pass_back(x, g)) for x, g in self._incoming.items()]
        captured = {x: self._cotangents[read] for read, x in self._captures.items() if read in self._cotangents}
        products = self._deferred(captured)
        summed = [(x, self._accumulate(x, g)) for x, g in captured.items() if x not in products]
        gathers = [node for node in self._gathers if node.y in self._cotangents]
        flags = [self._flag(self._cotangents[node.y]) for node in gathers]
        with self._graph.inside(self._body):
            rows = [self._cotangents[node.y].masked() for node in gathers]
        factors = [factor for terms in products.values() for factor in _factors(terms)]
        collected = list(dict.fromkeys([*rows, *(node.operands[1] for node in gathers), *factors]))
        needed = Live([*self._nexts.values(), *collected], within=self._body)
        if any(value in needed.values for value in self._iteration.placeholders):
            raise Unsupported("Its body reads a sequence that it carries. Only append to one, or carry a tensor.")
        results, stacks = loops.close(self._body, self._nexts, collected, self._count)
        if gathers:  # products alone can take the iterations in any order
            stacks = [core.shaped_like(shapes.flip(stack), stack) for stack in stacks]
        stack_of = dict(zip(collected, stacks, strict=True))
        finals: dict[Value | None, Value] = dict(zip(self._nexts, results, strict=True))
        contributions = [(x, Cotangent(finals[g], finals.get(flag))) for x, (g, flag) in passed]
        contributions += [(x, Cotangent(finals[g], finals.get(flag, self._has_run))) for x, (g, flag) in summed]
        for node, flag, row in zip(gathers, flags, rows, strict=True):
            scattered = self._scatter(node, stack_of[row], stack_of[node.operands[1]])
            contributions.append((self._captures[node.x], Cotangent(scattered, finals.get(flag, self._has_run))))
        for x, terms in products.items():
            sums = (term.summed(stack_of[term.left], stack_of[term.right]) for term in terms)
            contributions += [(x, Cotangent(total, self._has_run)) for total in sums]
        return contributions

    def _deferred(self, captured: Mapping[Value, Cotangent]) -> dict[Value, list[Product]]:
        """The outer values whose cotangents are products that can wait until after the loop, with those products."""
        nodes = Live([*self._nexts.values(), *(g.value for g in captured.values())], within=self._body).nodes
        read = [node.y for node in nodes if node.op == "Gather" and node.operands[1] is self._index]
        room = _MAX_FACTORS * sum(map(core.usual_count, read))
        deferred, stacked = {}, set[Value]()
        for x, g in captured.items():
            terms = as_products(g.value, self._body) if g.reached is None else []
            new = set(_factors(terms)) - stacked
            size = sum(map(core.usual_count, new))
            if terms and size <= room and all(map(self._can_stack, new)):
                deferred[x], room = terms, room - size
                stacked |= new
        return deferred

    def _can_stack(self, factor: Value) -> bool:
        """After no iteration, a stack has only its fixed sizes."""
        shape = factor._type.shape
        return shape is not None and self._invariant.holds(shape) and isinstance(shape[-1], int)

    def _count_iterations(self) -> tuple[Value, Value | None]:
        """The number of iterations, and whether there was one: None if there always is."""
        forward = self._forward
        assert forward.owner
        known = loops.trip_count(forward, forward.owner.inputs)
        if isinstance(known, int):
            count = self._graph.constant(np.array(known))
            return count, None if known else count > 0
        if forward.sources:
            count = core.length(forward.owner.x, 0)
        elif (stated := forward.owner.input(0)) is not None and stated._type.contents == (known,):
            count = self._graph.read(stated) if stated.shape == () else stated.reshape(())
        else:
            count = core.length(tape(forward.index, self._invariant), 0)
        return count, count > 0

    def _carry_cotangent(self, x: Value, given: Value | None, flagged: bool) -> Cotangent:
        assert self._forward.owner
        first = zeros_like(self._forward.owner.outputs[self._forward.position[x]]) if given is None else given
        arrived = self._graph.constant(np.array(given is not None))
        cotangent = loops.carry(self._body, self._graph.read(first), self._invariant.outside(cotangent_type(x._type)))
        return Cotangent(cotangent, loops.carry(self._body, arrived) if flagged else None)

    def _pass_back(self, x: Value, incoming: Cotangent) -> tuple[Value, Value | None]:
        """Gives the earlier iteration its cotangent of `x`."""
        g = self._outgoing.get(x)
        with self._graph.inside(self._body):
            if g is None:
                same_shape = self._invariant.holds(x._type.shape) and not x._type.containers
                g = Cotangent(zeros_like(incoming.value if same_shape else self._copy[x]), self._truth(False))
            self._nexts[incoming.value] = g.masked()
        if incoming.reached is not None:
            self._nexts[incoming.reached] = self._truth(True) if g.reached is None else g.reached
        return incoming.value, incoming.reached

    def _accumulate(self, x: Value, g: Cotangent) -> tuple[Value, Value | None]:
        total = loops.carry(self._body, zeros_like(x), cotangent_type(x._type))
        with self._graph.inside(self._body):
            self._nexts[total] = add(total, g.masked())
        return total, self._flag(g)

    def _flag(self, g: Cotangent) -> Value | None:
        """The carried value that tells whether `g` was reached in any iteration."""
        if g.reached is not None and g.reached not in self._flags:
            ever = self._flags[g.reached] = loops.carry(self._body, self._truth(False))
            with self._graph.inside(self._body):
                self._nexts[ever] = ever | g.reached
        return self._flags[g.reached]

    def _truth(self, truth: bool) -> Value:
        return self._graph.constant(np.array(truth))

    def _takes_rows(self, node: Node) -> bool:
        if node.op != "Gather" or node.x not in self._captures or node.x.shape is None or node.y.shape is None:
            return False
        return self._invariant.holds(node.operands[1]._type.shape)

    def _scatter(self, gather: Node, rows: Value, indices: Value) -> Value:
        axis, sizes = core.normal_axis(gather.x, gather.attr("axis")), core.dims(gather.x)
        in_order = gather.operands[1] is self._index
        count = core.dims(rows)[0] if in_order else indices.size
        rows = shapes.move_axis(rows, 0, axis).reshape([*sizes[:axis], count, *sizes[axis + 1 :]])
        if not in_order:
            return scatter_along(rows, indices.ravel(), axis, sizes[axis], repeats=True)
        if core.same_shape(rows, gather.x):
            return rows
        problem = "The loop runs more iterations than the tensor that it indexes has rows. Run fewer."
        checked = runtime_assert(core.length(rows, axis) > sizes[axis], problem, rows)
        return place_along(checked, 0, axis, sizes[axis])


def _factors(products: Sequence[Product]) -> list[Value]:
    return [factor for product in products for factor in (product.left, product.right)]
