"""The second part of a step: from gradients to new weights, through accumulation, clipping and the schedule."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from numbers import Real

import numpy as np
from attrs import evolve, frozen

from builder._autodiff.cotangent import Cotangent
from builder._ir.array import core
from builder._ir.array.elementwise import where
from builder._ir.branches import branch
from builder._ir.value import Value
from builder._train.step.selection import Group
from builder._util.arguments import check_int
from builder._util.errors import BuildError
from builder.optim._optimizers import Optimizer, UpdateRule
from builder.optim._schedules import Schedule, check_schedule, factor
from verify._exports import BOOL, FLOAT32, INT64, Array, DType, Type, at_least_float32

Named = dict[str, Value]
STEP, PENDING = "optim.step", "optim.pending"
MASTER = "master"  # the kind of slot that holds a 16-bit weight in float32, where small updates add up
_NORM, _SUM = "optim.norm", "optim.sum"  # they pass through the same Ifs as the state, but are none


@frozen
class Recipe:
    """How gradients become an update."""

    optimizer: Optimizer
    schedule: Schedule | None
    clip_norm: float | None
    accumulate: int

    def __attrs_post_init__(self) -> None:
        if not isinstance(self.optimizer, Optimizer):
            raise BuildError(f"The optimizer is {self.optimizer!r:.80}. Give one such as optim.Adam(lr=1e-3).")
        check_schedule("schedule", self.schedule)
        check_int("accumulate", self.accumulate)
        limit = self.clip_norm
        if limit is not None and not (isinstance(limit, Real) and 0 < limit < math.inf):
            raise BuildError(f"clip_norm is {limit!r:.80}. Give a finite number above 0, or None.")


@frozen(eq=False)
class Updated:
    """`after` has the new weights and optimizer state. `probes` are scalars that a bad gradient makes non-finite."""

    after: Named
    probes: list[Value]


def slot(weight: str, kind: str) -> str:
    """The name of an array that is kept for one weight. No kind has a dot, so two such names never coincide."""
    return f"optim.{weight}.{kind}"


class Update:
    """Declares the optimizer's state for the weights of `flows`."""

    def __init__(self, recipe: Recipe, groups: Mapping[Value, Group], flows: Mapping[Value, Cotangent]) -> None:
        self.recipe, self._groups = recipe, groups
        self._graph = core.graph_of(*flows)
        self.before: Named = {}
        self.idle: Named = {}  # what to give for the arrays of a weight that no taken branch uses, if not `before`

        self._dtype = np.result_type(*(at_least_float32(weight.dtype) for weight in flows))
        self._first_rates = {groups[weight].lr: groups[weight].optimizer.lr for weight in flows}
        self._rates = {name: self._declare(name, self._dtype) for name in self._first_rates}
        self._declare(STEP, INT64)
        if recipe.accumulate > 1:
            self._declare(PENDING, INT64)
        for weight, flow in flows.items():
            self.before[weight.name] = weight
            for kind in self.kinds(weight):  # squared gradients and eps underflow in 16 bits
                self._declare(slot(weight.name, kind), at_least_float32(weight.dtype), tuple(map(int, weight.shape)))
            if flow.reached is not None:
                self._declare(slot(weight.name, "step"), INT64)
            if flow.reached is not None and recipe.accumulate > 1:
                self._declare(slot(weight.name, "reached"), BOOL)

    def initial(self, weights: Mapping[str, Array]) -> dict[str, Array]:
        """New arrays for the start of training."""
        own = {name: value for name, value in self.before.items() if value not in self._groups}
        zeros = {name: np.zeros(value.shape, value.dtype) for name, value in own.items()}
        masters = {slot(w.name, MASTER): weights[w.name].astype(FLOAT32) for w in self._groups if _has_master(w)}
        return zeros | masters | {name: np.array(lr, self._dtype) for name, lr in self._first_rates.items()}

    def kinds(self, weight: Value) -> list[str]:
        """Those of the weight's slots that have its shape."""
        moments = self._groups[weight].optimizer._moments
        return [*moments, *[MASTER] * _has_master(weight), *["grad"] * (self.recipe.accumulate > 1)]

    def _declare(self, name: str, dtype: DType, shape: tuple[int, ...] = ()) -> Value:
        self.before[name] = Value(self._graph, name, Type(dtype, shape), "stored")
        return self.before[name]

    def apply(self, flows: Mapping[Value, Cotangent]) -> Updated:
        flows = {w: evolve(flow, value=flow.value.astype(at_least_float32(w.dtype))) for w, flow in flows.items()}
        after = self._accumulate(flows) if self.recipe.accumulate > 1 else self._descend(flows)
        norm = [after.pop(_NORM)] if _NORM in after else []
        checksum = after.pop(_SUM)
        after = {name: core.shaped_like(value, self.before[name]) for name, value in (self._rates | after).items()}
        return Updated(after, [checksum, *norm])

    def _accumulate(self, flows: Mapping[Value, Cotangent]) -> Named:
        """Adds the gradients to those pending. When there are enough, their mean makes an update."""
        count = self.before[PENDING] + 1
        pending = {PENDING: count}
        for weight, flow in flows.items():
            grad, reached = slot(weight.name, "grad"), slot(weight.name, "reached")
            pending[grad] = self.before[grad] + flow.masked()
            if reached in self.before:
                pending[reached] = self.before[reached] | _flag(flow)

        def mean(weight: Value) -> Cotangent:
            total = pending[slot(weight.name, "grad")]
            return Cotangent(total / count.astype(total.dtype), pending.get(slot(weight.name, "reached")))

        def descend() -> Named:
            cleared = {name: core.full_like(self.before[name], 0) for name in pending}
            return self._descend({weight: mean(weight) for weight in flows}) | cleared

        def wait() -> Named:
            total = core.op("Sum", *(_checksum(pending[slot(weight.name, "grad")]) for weight in flows))
            return self.before | pending | {_NORM: core.full(self._graph, (), 0, self._dtype), _SUM: total}

        return _or_else(count >= self.recipe.accumulate, descend, wait)

    def _descend(self, flows: Mapping[Value, Cotangent]) -> Named:
        after = {STEP: self.before[STEP] + 1}
        rates, scale = self._rates, None
        if self.recipe.schedule is not None:
            scheduled = factor(self.recipe.schedule, self.before[STEP].astype(self._dtype))
            rates = {name: lr * scheduled for name, lr in rates.items()}
        if (limit := self.recipe.clip_norm) is not None:
            norm = after[_NORM] = core.op("Sum", *map(self._squared_norm, flows.values())).sqrt()
            # A norm that is not finite fails the step. Left unscaled, the gradient at fault can then be named.
            scale = where(norm < math.inf, core.op("Min", float(limit) / (norm + 1e-6), 1), 1)

        def rule(group: Group, dtype: DType, step: Value) -> UpdateRule:
            return group.optimizer._rule(rates[group.lr].astype(dtype), step)

        shared_rules: dict[tuple[int, DType], UpdateRule] = {}

        def move(weight: Value, g: Value) -> Named:
            group, counter = self._groups[weight], slot(weight.name, "step")
            counted = {counter: self.before[counter] + 1} if counter in self.before else {}
            if not counted and (id(group), g.dtype) not in shared_rules:
                shared_rules[id(group), g.dtype] = rule(group, g.dtype, after[STEP])
            update = rule(group, g.dtype, counted[counter]) if counted else shared_rules[id(group), g.dtype]
            names = [slot(weight.name, kind) for kind in group.optimizer._moments]
            g = core.shaped_like(g, weight)
            g = g if scale is None else g * scale.astype(g.dtype)
            exact, *moments = update(self._unrounded(weight), g, [self.before[name] for name in names])
            new = exact.astype(weight.dtype)
            slots = dict(zip(names, moments, strict=True)) | counted
            if _has_master(weight):
                slots[slot(weight.name, MASTER)] = exact
            return {weight.name: new, **slots, _SUM: _checksum(new)}

        kept, sums = self.before | self.idle | {_SUM: core.full(self._graph, (), 0, FLOAT32)}, []
        for weight, flow in flows.items():
            if slot(weight.name, "step") in self.before:
                # As in PyTorch, a weight that only untaken branches use keeps its value, moments and step count.
                after |= _or_else(_flag(flow), partial(move, weight, flow.value), lambda: kept)
            else:
                after |= move(weight, flow.masked())
            sums.append(after[_SUM])
        return after | {_SUM: core.op("Sum", *sums)}

    def _unrounded(self, weight: Value) -> Value:
        """The master weight where it still rounds to the weight. Elsewhere the weight was set since, and it counts."""
        if not _has_master(weight):
            return weight
        master, wide = self.before[slot(weight.name, MASTER)], weight.astype(FLOAT32)
        # Compared in float32: before an Equal of float16s, onnxruntime skips the rounding.
        return where(master.astype(weight.dtype).astype(FLOAT32) == wide, master, wide)

    def _squared_norm(self, flow: Cotangent) -> Value:
        def squares() -> Sequence[Value]:
            return [core.op("ReduceSumSquare", flow.value, keepdims=0).astype(self._dtype)]

        zero = core.full(self._graph, (), 0, self._dtype)
        return (squares() if flow.reached is None else branch(flow.reached, squares, lambda: [zero]))[0]


def _has_master(weight: Value) -> bool:
    return weight.dtype != at_least_float32(weight.dtype)


def _flag(flow: Cotangent) -> Value:
    return flow.value._graph.constant(np.array(True)) if flow.reached is None else flow.reached


def _checksum(value: Value) -> Value:
    """A NaN or an infinity in a gradient spreads to its weight or its accumulator, and from there to this sum."""
    return value.astype(FLOAT32).sum()


def _or_else(condition: Value, build: Callable[[], Named], otherwise: Callable[[], Named]) -> Named:
    """What `build` gives if the condition holds, and else the values of the same names from `otherwise`."""
    built = cache(build)
    results = branch(condition, lambda: list(built().values()), lambda: list(map(otherwise().__getitem__, built())))
    return dict(zip(built(), results, strict=True))
