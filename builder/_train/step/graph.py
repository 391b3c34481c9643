"""One training step as one graph: forward pass, backward pass and update."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from builder._autodiff.backward import backward
from builder._cpu.lowering import lower
from builder._ir.array import core
from builder._ir.array.random import draw_key
from builder._ir.graph import Graph
from builder._ir.value import Value
from builder._ir.walk import Live
from builder._train.step.selection import Params, Selection, assignments, select_params, warn
from builder._train.step.update import Recipe, Update
from builder._util.errors import BuildError
from verify._exports import Array


class Step:
    """The step's graph. It is a copy, so the builder's own stays as it was.

    `before` and `after` hold, by name, everything that the step changes.
    """

    def __init__(
        self,
        source: Graph,
        loss: Value,
        recipe: Recipe,
        params: Params | None,
        metrics: Mapping[str, Value],
        updates: Selection | None,
        for_cpu: bool,
    ) -> None:
        check_names(source)
        self._source = source
        groups, chosen = select_params(source, params, recipe.optimizer)
        assigned = assignments(source, [loss, *metrics.values()], updates)
        stored = [source.assignments.stored[state] for state in assigned]
        needed = [loss, *metrics.values(), *assigned.values(), *stored, *groups]
        copy = lower(source, needed, groups if for_cpu else ())
        self.graph = copy.graph
        self.loss = copy[loss].reshape(()) if loss.shape != () else copy[loss]
        self.metrics = {name: copy[value] for name, value in metrics.items()}
        self.assigned = {
            old.name: core.shaped_like(copy[new], old) for old, new in zip(stored, assigned.values(), strict=True)
        }

        with self.graph.marking("backward"):
            self.seed = core.full_like(self.loss, 1)
        self._has_user_rules = any(node.rule for node in copy.live.nodes)
        self.flows = flows = backward(self.graph, [(self.loss, self.seed)], [copy[weight] for weight in groups])
        _check_reached(chosen, {weight.name for weight in flows})
        self.trained = {copy[weight]: group for weight, group in groups.items() if copy[weight] in flows}
        self.update = Update(recipe, self.trained, flows)
        with self.graph.marking("update"):
            updated = self.update.apply(flows)
        self.probes = updated.probes
        self.before = self.update.before | {old.name: copy[old] for old in stored}
        self.after = updated.after | self.assigned
        self._first_key: dict[str, Array] = {}

        key = self.graph.random_key
        if key in Live([self.loss, *self.metrics.values(), *self.after.values()]).values:
            # Each trainer of a builder starts elsewhere, so a second one does not replay the first's masks.
            self._first_key[key.name] = draw_key(np.random.default_rng([source.seed, 1, source.weights.trainers]))
            with self.graph.marking("update"):
                self.before[key.name], self.after[key.name] = key, key + 1

    def initial(self) -> dict[str, Array]:
        """The starting arrays of the optimizer's part of the state."""
        return self.update.initial(self._source.weights.arrays) | self._first_key

    def cotangents(self, outputs: Iterable[Value]) -> set[Value]:
        """The values from which a NaN is sure to reach a gradient, or else to be masked. A user's rule may drop one."""
        found = () if self._has_user_rules else Live(outputs).downstream([self.seed])
        return {value for value in found if value._origin.phase == "backward"}


def check_names(graph: Graph) -> None:
    """The whole prefix is reserved, so that later releases can add state under it."""
    if clashes := [name for name in (*graph.inputs, *graph.weights.arrays) if name.startswith("optim.")]:
        raise BuildError(f"Names that start with 'optim.' are the optimizer's. Rename {clashes!s:.400}.")


def _check_reached(chosen: Mapping[str, Sequence[Value]], reached: set[str]) -> None:
    if not reached:
        raise BuildError(
            "There is nothing to train: the loss has a gradient for none of the params. "
            "Compute it from a layer or a b.param, and check `params=`."
        )
    if idle := [label for label, group in chosen.items() if reached.isdisjoint(w.name for w in group)]:
        warn(f"The loss has no gradient for {idle}, so this trainer leaves them as they are.")
