"""One training step as one graph: forward pass, backward pass and update."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import onnx

from builder._autodiff.backward import backward
from builder._cpu.lowering import lower
from builder._ir.array import core
from builder._ir.array.random import draw_key
from builder._ir.graph import Graph
from builder._ir.node import Node
from builder._ir.value import Value
from builder._ir.walk import Live
from builder._ir.weights import Average
from builder._models.export import checked_model
from builder._ops import traits
from builder._train.step.log import log_slow_path
from builder._train.step.portable import plain_forward, without_lowering
from builder._train.step.rules import initial_state
from builder._train.step.selection import Params, Selection, assignments, select_params, warn
from builder._train.step.update import Update, UpdateConfig
from builder._util.errors import BuildError
from builder.optim._average import running_statistics
from verify._exports import Array


class StepGraph:
    """Builds a training step in a copy of the builder's graph, which stays as it was.

    `before` and `after` map the name of each array that the step changes to its old and its new value. `seed` is the
    loss's cotangent, and `grads` holds the gradients of the `trained` weights. With `native`, its tuned graphs
    run generated kernels.
    """

    def __init__(
        self,
        source: Graph,
        loss: Value,
        config: UpdateConfig,
        params: Params | None,
        metrics: Mapping[str, Value],
        updates: Selection | None,
        for_cpu: bool,
        native: bool = False,
    ) -> None:
        check_names(source)
        self._source, self.for_cpu, self.native = source, for_cpu, native
        groups, chosen = select_params(source, params, config.optimizer)
        assigned = assignments(source, [loss, *metrics.values()], updates)
        stored = [source.assignments.stored[state] for state in assigned]
        averages: dict[str, list[Average]] = {}
        for average in source.weights.averages.values():
            averages.setdefault(average.weight, []).append(average)
        names = [name for average in source.weights.averages.values() for name in (average.name, average.count)]
        averaged = [source.assignments.stored[source.states[name]] for name in names]
        needed = [loss, *metrics.values(), *assigned.values(), *stored, *groups, *averaged]
        if not for_cpu:
            log_slow_path(
                "Convolutions and other ops are not lowered to faster forms", "the first provider is not the CPU's."
            )
        copy = lower(source, needed, groups if for_cpu else (), native)
        self.graph = copy.graph
        self.loss = copy[loss].reshape(()) if loss.shape != () else copy[loss]
        self.metrics = {name: copy[value] for name, value in metrics.items()}
        self.assigned = {
            old.name: core.shaped_like(copy[new], old) for old, new in zip(stored, assigned.values(), strict=True)
        }

        with self.graph.marking("backward"):
            self.seed = core.full_like(self.loss, 1)
        self.has_custom_gradients = any(map(_computes_own_gradient, copy.live.nodes))
        self.grads = grads = backward(self.graph, [(self.loss, self.seed)], [copy[weight] for weight in groups])
        _check_reached(chosen, {weight.name for weight in grads})
        self.trained = {copy[weight]: group for weight, group in groups.items() if copy[weight] in grads}
        states = {w: initial_state(group.optimizer, source.weights.arrays[w.name]) for w, group in self.trained.items()}
        self.update = Update(config, self.trained, grads, states, averages, {x.name: copy[x] for x in averaged})
        statistics = running_statistics(source)
        with self.graph.marking("update"):
            self.assigned |= self.update.average_statistics(
                {copy[old]: self.assigned[old.name] for old in stored if old.name in statistics}
            )
            updated = self.update.apply(grads)
        self.finite_checks = updated.finite_checks
        self.before = self.update.before | {old.name: copy[old] for old in stored}
        self.after = updated.after | self.assigned
        self._first_key: dict[str, Array] = {}
        self._loss, self._lowered = loss, {value: copy[value] for value in needed}
        # A rule that is registered again changes its nodes, so these are copied now.
        self._plain = plain_forward(source, needed) if source.metadata.gradient_rules else None

        key = self.graph.random_key
        if key in Live([self.loss, *self.metrics.values(), *self.after.values()]).values:
            # Each trainer of a builder starts from its own key, so that two do not draw the same dropout masks.
            self._first_key[key.name] = draw_key(np.random.default_rng([source.seed, 1, source.weights.trainers]))
            with self.graph.marking("update"):
                self.before[key.name], self.after[key.name] = key, key + 1

    def initial(self) -> dict[str, Array]:
        """Returns the first values of the optimizer's arrays."""
        return self.update.initial(self._source.weights.arrays) | self._first_key

    def portable(self, values: Sequence[Value]) -> list[Value]:
        """Returns equals of some of the step's values, in a graph that has none of the forms for onnxruntime."""
        plain = self._plain or plain_forward(self._source, list(self._lowered))
        grads = {w: self.grads[x] for w, x in self._lowered.items() if w._kind == "param" and x in self.grads}
        return without_lowering(values, plain, self._lowered, self._loss, grads)

    def model(self, metrics: Iterable[str], opset: int | None) -> onnx.ModelProto:
        """Exports the portable step, with the named metrics."""
        outputs = {"loss": self.loss} | {f"metric.{name}": self.metrics[name] for name in metrics}
        outputs |= {f"next.{name}": value for name, value in self.after.items()}
        values = self.portable([*outputs.values(), *self.before.values()])
        frozen = {name: array for name, array in self._source.weights.arrays.items() if name not in self.before}
        named = dict(zip(outputs, values, strict=False))
        return checked_model(values[0]._graph, named, opset, frozen, values[len(outputs) :])


def _computes_own_gradient(node: Node) -> bool:
    """Whether the node has a custom gradient that does more than move the elements of its cotangent."""
    rule = node.custom_gradient
    return rule is not None and any(
        each.op not in traits.DATA_MOVEMENT for each in Live(rule.outputs, within=rule).nodes
    )


def check_names(graph: Graph) -> None:
    """Refuses names that start with `optim.`. All are reserved, so that later releases can add state."""
    if clashes := [name for name in (*graph.inputs, *graph.weights.arrays) if name.startswith("optim.")]:
        raise BuildError(f"Names that start with 'optim.' are the optimizer's. Rename {clashes!s:.400}.")


def _check_reached(chosen: Mapping[str, Sequence[Value]], reached: set[str]) -> None:
    if not reached:
        raise BuildError(
            "There is nothing to train: the loss has a gradient for none of the params. "
            "Compute it from a layer or a b.param, and check `params=`. "
            "Quantized weights are frozen: train nn.LoRA adapters on them."
        )
    if idle := [label for label, group in chosen.items() if reached.isdisjoint(w.name for w in group)]:
        warn(f"The loss has no gradient for {idle}, so this trainer leaves them as they are.")
