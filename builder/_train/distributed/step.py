"""A step as its two parts, with what passes between the ranks in the seam."""

from collections.abc import Sequence

import numpy as np
from attrs import evolve

from builder._autodiff.backward import backward
from builder._autodiff.cotangent import Cotangent
from builder._ir.value import Value
from builder._ir.walk import Live
from builder._runtime.folding import fold
from builder._train.data.mixing import Mixing
from builder._train.data.rows import HOW_TO_STATE, Layout
from builder._train.distributed.replicas import differing
from builder._train.distributed.totals import Totals, is_fixed
from builder._train.step.graph import Step
from builder._util.errors import BuildError
from verify._exports import Type, at_least_float32


class SharedStep:
    """More nodes in the graph of `step`.

    From its rows, each rank computes `gradients`, `totals` and `own_metrics`. The sums of the gradients and the
    joint totals then give `results`, which are proved to be the same on all ranks. If the gradients need joint
    totals themselves, those are `early`.
    """

    def __init__(self, step: Step, layout: Layout) -> None:
        self._graph = graph = step.graph
        used = Live([step.loss, *step.metrics.values(), *step.after.values()])
        self.inputs = [leaf for leaf in used.leaves if leaf._kind == "input"]
        cut = _cut(self.inputs, layout)
        self.axes = {value.name: axis for value, axis in cut.items()}
        self.share = self._fed("<share>", Type(np.dtype("float64"), ()))  # of the batch's rows
        self.gradients: dict[Value, Value] = {}  # from each sum over the ranks, to this rank's part of it

        totals = Totals(step.loss, [*step.metrics.values(), *step.assigned.values()], cut, step.trained)
        self.obstacle = totals.obstacle(step.loss)
        self.obstacles = {name: totals.obstacle(value) for name, value in step.metrics.items() if value.shape == ()}
        loss = totals.joint(step.loss)
        updated = step.update.apply(self._flows(step, totals, loss))
        self.own_metrics = {n: v for n, v in step.metrics.items() if v in totals.differing and not is_fixed(v)}
        self.metrics = {name: totals.joint(v) for name, v in step.metrics.items() if name not in self.own_metrics}
        after = updated.after | {name: totals.joint(v) if is_fixed(v) else v for name, v in step.assigned.items()}
        if graph.random_key.name in step.after:  # the stored key, and not the rank's own that is made from it
            after[graph.random_key.name] = self._fed(graph.random_key.name, graph.random_key._type) + 1

        self.results = [loss, *updated.probes, *self.metrics.values(), *(after[name] for name in step.after)]
        unequal = differing(Live(self.results))
        if drifting := [name for name, value in after.items() if value in unequal]:
            raise BuildError(f"{drifting!s:.400} could drift apart between the ranks. Keep only numbers in state.")
        self.totals = totals.needed_by(self.results)
        self.early = totals.needed_by(self.gradients.values())

    def _flows(self, step: Step, totals: Totals, loss: Value) -> dict[Value, Cotangent]:
        """By the chain rule: the loss's gradient for each joint total goes back through each rank's part of it."""
        graph, weights = self._graph, list(step.trained)
        through = [total for total in totals.needed_by([loss]) if total.local in totals.trained]
        direct = backward(graph, [(loss, step.seed)], [*weights, *(total.joint for total in through)])
        seeds = []
        for total in through:
            if total.joint in direct:
                cotangent = direct[total.joint].masked()
                part = cotangent * self.share.astype(cotangent.dtype) if total.how == "mean" else cotangent
                seeds.append((total.local, part))
        local = backward(graph, seeds, weights)

        # A direct gradient, such as a penalty's, needs no reduction, unless a user's rule makes it differ.
        unequal = differing(Live(flow.value for flow in direct.values()))
        for weight in [weight for weight in weights if weight in direct and direct[weight].value in unequal]:
            flow = direct.pop(weight)
            flow = evolve(flow, value=flow.value * self.share.astype(flow.value.dtype))
            local[weight] = local[weight] + flow if weight in local else flow

        flows = {}
        for weight in weights:
            dtype = at_least_float32(weight.dtype)
            parts = [evolve(direct[weight], value=direct[weight].value.astype(dtype))] if weight in direct else []
            if weight in local:
                summed = self._fed(f"<gradient {len(self.gradients)}>", Type(dtype, weight._type.shape))
                self.gradients[summed] = local[weight].masked().astype(dtype)
                reached = local[weight].reached
                parts.append(Cotangent(summed, None if reached is None else totals.add(reached).joint))
            flows[weight] = sum(parts[1:], parts[0])
        return flows

    def _fed(self, name: str, type_: Type) -> Value:
        return Value(self._graph, name, type_, "stored")


def check_rows_are_apart(figures: Sequence[Value], layout: Layout) -> None:
    """Refuses figures in which rows meet, unless the user has stated the rows. A batch norm in training is let pass."""
    results = fold(figures[0]._graph, figures, training=False).outputs
    if not layout.stated and (node := Mixing.along(Live(results), layout.axes).meeting(results)):
        raise BuildError(
            f"{node} makes each row depend on the others, but a rank has only its own, so the result would not be that "
            'of one process. To compute it within each rank\'s share, name the rows to share, as in rows="N".'
        )


def _cut(inputs: list[Value], layout: Layout) -> dict[Value, int]:
    """The inputs that the ranks share, each with the axis of its rows."""
    if unsure := [value.name for value in inputs if value.name in layout.unsure]:
        raise BuildError(f"It is unclear whether {unsure} have rows. Add each to rows=, with its axis or with None.")
    if layout.problem:
        raise BuildError(f"The ranks cannot share a batch, as its rows are unclear: {layout.problem}. {HOW_TO_STATE}")
    cut = {value: layout.axes[value.name] for value in inputs if value.name in layout.axes}
    axes = cut if cut or layout.stated else {value: 0 for value in inputs if value.shape != ()}
    if fixed := [value.name for value, axis in axes.items() if value.shape and isinstance(value.shape[axis], int)]:
        raise BuildError(
            f'The ranks share a batch along its rows, but their number in {fixed} is fixed. Name it, as in ["N", 3].'
        )
    return cut
