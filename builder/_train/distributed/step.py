"""Splits a step into the part before the ranks' all-reduce and the part after it."""

from collections.abc import Sequence

import numpy as np
from attrs import evolve

from builder._autodiff.backward import backward
from builder._autodiff.cotangent import Cotangent
from builder._ir.value import Value
from builder._ir.walk import Live
from builder._runtime.folding import fold
from builder._train.data.dependence import RowDependence
from builder._train.data.rows import ROWS_HINT, RowLayout
from builder._train.distributed.replicas import rank_dependent
from builder._train.distributed.totals import Totals, has_fixed_shape
from builder._train.step.graph import StepGraph
from builder._util.errors import BuildError
from verify._exports import Type, at_least_float32


class DataParallelStep:
    """Adds the nodes of a data-parallel step to the graph of `step`.

    From its own rows, each rank computes `gradients`, `totals` and `local_metrics`. From the summed gradients and the
    joint totals it then computes `results`, which are checked to depend on nothing that differs between the ranks.
    `early` lists the totals that must be joined first, because the gradients depend on them.
    """

    def __init__(self, step: StepGraph, layout: RowLayout) -> None:
        self._graph = graph = step.graph
        used = Live([step.loss, *step.metrics.values(), *step.after.values()])
        self.inputs = [leaf for leaf in used.leaves if leaf._kind == "input"]
        split = _split_inputs(self.inputs, layout)
        self.axes = {value.name: axis for value, axis in split.items()}
        self.share = self._placeholder("<share>", Type(np.dtype("float64"), ()))  # this rank's fraction of the rows
        self.gradients: dict[Value, Value] = {}  # from each sum over the ranks, to this rank's part of it

        totals = Totals(step.loss, [*step.metrics.values(), *step.assigned.values()], split, step.trained)
        self.obstacle = totals.obstacle(step.loss)
        self.obstacles = {name: totals.obstacle(value) for name, value in step.metrics.items() if value.shape == ()}
        loss = totals.joint(step.loss)
        grads = self._joint_grads(step, totals, loss)
        with graph.marking("update"):
            updated = step.update.apply(grads)
        self.local_metrics = {
            n: v for n, v in step.metrics.items() if v in totals.rank_dependent and not has_fixed_shape(v)
        }
        self.metrics = {name: totals.joint(v) for name, v in step.metrics.items() if name not in self.local_metrics}
        after = updated.after | {
            name: totals.joint(v) if has_fixed_shape(v) else v for name, v in step.assigned.items()
        }
        if graph.random_key.name in step.after:  # the stored key, and not the rank's own that is made from it
            after[graph.random_key.name] = self._placeholder(graph.random_key.name, graph.random_key._type) + 1

        self.after = after
        self.results = [loss, *updated.finite_checks, *self.metrics.values(), *(after[name] for name in step.after)]
        unequal = rank_dependent(Live(self.results))
        if drifting := [name for name, value in after.items() if value in unequal]:
            raise BuildError(f"{drifting!s:.400} could drift apart between the ranks. Keep only numbers in state.")
        self.totals = totals.needed_by(self.results)
        self.early = totals.needed_by(self.gradients.values())

    def _joint_grads(self, step: StepGraph, totals: Totals, loss: Value) -> dict[Value, Cotangent]:
        """Differentiates the joint loss: first by each joint total, and from there through this rank's part of it."""
        graph, weights = self._graph, list(step.trained)
        through = [total for total in totals.needed_by([loss]) if total.local in totals.trained]
        direct = backward(graph, [(loss, step.seed)], [*weights, *(total.joint for total in through)])
        seeds = []
        for total in through:
            if total.joint in direct:
                cotangent = direct[total.joint].masked()
                part = cotangent * self.share.astype(cotangent.dtype) if total.reduce_op == "mean" else cotangent
                seeds.append((total.local, part))
        local = backward(graph, seeds, weights)

        # A direct gradient, such as a penalty's, needs no reduction, unless a user's rule makes it differ.
        unequal = rank_dependent(Live(grad.value for grad in direct.values()))
        for weight in [weight for weight in weights if weight in direct and direct[weight].value in unequal]:
            grad = direct.pop(weight)
            grad = evolve(grad, value=grad.value * self.share.astype(grad.value.dtype))
            local[weight] = local[weight] + grad if weight in local else grad

        grads = {}
        for weight in weights:
            dtype = at_least_float32(weight.dtype)
            parts = [evolve(direct[weight], value=direct[weight].value.astype(dtype))] if weight in direct else []
            if weight in local:
                summed = self._placeholder(f"<gradient {len(self.gradients)}>", Type(dtype, weight._type.shape))
                self.gradients[summed] = local[weight].masked().astype(dtype)
                reached = local[weight].reached
                parts.append(Cotangent(summed, None if reached is None else totals.add(reached).joint))
            grads[weight] = sum(parts[1:], parts[0])
        return grads

    def _placeholder(self, name: str, type_: Type) -> Value:
        return Value(self._graph, name, type_, "stored")


def check_rows_are_independent(metrics: Sequence[Value], layout: RowLayout) -> None:
    """Refuses metrics in which one row depends on another, unless `rows=` was given. Batch norm is allowed."""
    results = fold(metrics[0]._graph, metrics, training=False).outputs
    if not layout.stated and (node := RowDependence.along(Live(results), layout.axes).first_mixing_node(results)):
        raise BuildError(
            f"{node} makes each row depend on the others, but a rank has only its own, so the result would not be that "
            'of one process. To compute it within each rank\'s share, name the rows to share, as in rows="N".'
        )


def _split_inputs(inputs: list[Value], layout: RowLayout) -> dict[Value, int]:
    """Maps each input that is split among the ranks to the axis of its rows."""
    if unsure := [value.name for value in inputs if value.name in layout.unsure]:
        raise BuildError(f"It is unclear whether {unsure} have rows. Add each to rows=, with its axis or with None.")
    if layout.problem:
        raise BuildError(f"The ranks cannot share a batch, as its rows are unclear: {layout.problem}. {ROWS_HINT}")
    split = {value: layout.axes[value.name] for value in inputs if value.name in layout.axes}
    axes = split if split or layout.stated else {value: 0 for value in inputs if value.shape != ()}
    if fixed := [value.name for value, axis in axes.items() if value.shape and isinstance(value.shape[axis], int)]:
        raise BuildError(
            f'The ranks share a batch along its rows, but their number in {fixed} is fixed. Name it, as in ["N", 3].'
        )
    return split
