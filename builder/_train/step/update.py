"""The second part of a step: from gradients to new weights, through accumulation, clipping and the schedule."""

import math
from collections import ChainMap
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
from builder._ir.weights import Average
from builder._train.step.averages import EMA, EMA_STEP, Mixing
from builder._train.step.rules import apply_rule
from builder._train.step.selection import ParamGroup
from builder._util.arguments import check_int
from builder._util.errors import BuildError
from builder.optim._average import Decay, check_decay
from builder.optim._base import Optimizer, UpdateRule
from builder.optim._optimizers import check_non_negative
from builder.optim._schedules import Schedule, check_schedule, factor
from verify._exports import BOOL, FLOAT32, INT64, Array, DType, Type, at_least_float32, elem_type

Named = dict[str, Value]
STEP, PENDING = "optim.step", "optim.pending"
MASTER = "master"  # the kind of slot that holds a 16-bit weight in float32, where small updates add up
_NORM, _SUM = "optim.norm", "optim.sum"  # the finite checks, which pass through the same Ifs as the state


@frozen
class UpdateConfig:
    """The trainer's options that say how gradients become an update."""

    optimizer: Optimizer
    schedule: Schedule | None
    clip_norm: float | None
    accumulate: int
    ema: Decay | None = None
    selects: bool = False  # whether to compute both sides of a choice, for a device whose Ifs run on the host

    def __attrs_post_init__(self) -> None:
        if not isinstance(self.optimizer, Optimizer):
            raise BuildError(f"The optimizer is {self.optimizer!r:.80}. Give one such as optim.Adam(lr=1e-3).")
        check_non_negative(lr=getattr(self.optimizer, "lr", None))
        if self.ema is not None:
            check_decay("ema", self.ema)
        check_schedule("schedule", self.schedule)
        check_int("accumulate", self.accumulate)
        limit = self.clip_norm
        if limit is not None and not (isinstance(limit, Real) and 0 < limit < math.inf):
            raise BuildError(f"clip_norm is {limit!r:.80}. Give a finite number above 0, or None.")


@frozen(eq=False)
class UpdateResult:
    """The new weights and optimizer state by name, and scalars that are finite only if all gradients are."""

    after: Named
    finite_checks: list[Value]


def slot(weight: str, kind: str) -> str:
    """Names an array that the optimizer keeps for one weight. No `kind` has a dot, so names cannot clash."""
    return f"optim.{weight}.{kind}"


class Update:
    """Declares the optimizer's state for the weights of `grads`, and builds the nodes that update it.

    `states` has each weight's first state. `averages` are the builder's moving averages. A value of `known` is used in
    place of a new one of the same name.
    """

    def __init__(
        self,
        config: UpdateConfig,
        groups: Mapping[Value, ParamGroup],
        grads: Mapping[Value, Cotangent],
        states: Mapping[Value, Mapping[str, Array]],
        averages: Mapping[str, Sequence[Average]],
        known: Mapping[str, Value],
    ) -> None:
        self.config, self._groups, self.states, self.averages, self._known = config, groups, states, averages, known
        self._graph = core.graph_of(*grads)
        self.before: Named = {}
        self.idle: Named = {}  # the outputs for a weight that no taken branch uses, in place of `before`

        self._dtype = np.result_type(*(at_least_float32(weight.dtype) for weight in grads))
        self._first_rates = {groups[weight].lr: groups[weight].optimizer.lr for weight in grads}
        self._rates = {name: self._declare(name, self._dtype) for name in self._first_rates}
        self._declare(STEP, INT64)
        if config.accumulate > 1:
            self._declare(PENDING, INT64)
        for weight, grad in grads.items():
            self.before[weight.name] = weight
            for kind in self.kinds(weight):
                if (start := states[weight].get(kind)) is not None:
                    self._declare(slot(weight.name, kind), start.dtype, start.shape)
                else:
                    self._declare_like(slot(weight.name, kind), weight)
            self._declare_averages(weight)
            if grad.reached is not None:
                self._declare(slot(weight.name, "step"), INT64)
            if grad.reached is not None and config.accumulate > 1:
                self._declare(slot(weight.name, "reached"), BOOL)

    def initial(self, weights: Mapping[str, Array]) -> dict[str, Array]:
        """Returns the optimizer's arrays for the start of training."""
        arrays = {name: np.zeros(x.shape, x.dtype) for name, x in self.before.items() if name not in weights}
        for name, array in weights.items():
            for copy in {slot(name, MASTER), slot(name, EMA)} & arrays.keys():
                arrays[copy][...] = array
        for weight, state in self.states.items():
            for kind, start in state.items():
                if any(start.strides) or start.flat[:1].any():  # untouched zeros take no memory
                    arrays[slot(weight.name, kind)][...] = start
        return arrays | {name: np.array(lr, self._dtype) for name, lr in self._first_rates.items()}

    def kinds(self, weight: Value) -> list[str]:
        """Returns the kinds of the slots that an idle weight leaves as they are, less its counters."""
        return [*self.states[weight], *[MASTER] * _has_master(weight), *["grad"] * (self.config.accumulate > 1)]

    def _declare(self, name: str, dtype: DType, shape: tuple[int, ...] = ()) -> Value:
        if name not in self.before:
            known = self._known.get(name)
            self.before[name] = Value(self._graph, name, Type(dtype, shape), "stored") if known is None else known
        return self.before[name]

    def _declare_like(self, name: str, weight: Value) -> None:
        self._declare(name, at_least_float32(weight.dtype), tuple(map(int, weight.shape)))  # small terms must add up

    def _averages_of(self, weight: Value) -> list[Average]:
        decay = self.config.ema
        own = [] if decay is None else [Average(weight.name, slot(weight.name, EMA), EMA_STEP, decay)]
        return [*own, *self.averages.get(weight.name, ())]

    def _declare_averages(self, weight: Value) -> None:
        for average in self._averages_of(weight):
            self._declare_like(average.name, weight)
            self._declare(average.count, INT64)

    def average_statistics(self, statistics: Mapping[Value, Value]) -> Named:
        """Builds the averages of running statistics, from their old and new values, and the counts of all averages.

        These need no gradient, so they are assignments, and every form of the update shares them.
        """
        is_update = self.before[PENDING] + 1 >= self.config.accumulate if PENDING in self.before else None
        after = {}
        for old, new in statistics.items():
            self._declare_averages(old)
            for average in self._averages_of(old):
                after[average.name] = Mixing.of(average, self.before, self._dtype).apply(
                    self.before[average.name], old, new
                )
        counts = {average.count: None for old in (*self._groups, *statistics) for average in self._averages_of(old)}
        after |= {count: self.before[count] + 1 for count in counts}
        return (
            after if is_update is None else {name: where(is_update, x, self.before[name]) for name, x in after.items()}
        )

    def apply(self, grads: Mapping[Value, Cotangent]) -> UpdateResult:
        """Builds the update for these gradients."""
        grads = {w: evolve(grad, value=grad.value.astype(at_least_float32(w.dtype))) for w, grad in grads.items()}
        after = self._accumulate(grads) if self.config.accumulate > 1 else self._optimize(grads)
        norm = [after.pop(_NORM)] if _NORM in after else []
        checksum = after.pop(_SUM)
        after = {name: core.shaped_like(value, self.before[name]) for name, value in (self._rates | after).items()}
        return UpdateResult(after, [checksum, *norm])

    def _accumulate(self, grads: Mapping[Value, Cotangent]) -> Named:
        """Adds the gradients to the pending ones, and updates the weights by their mean once there are enough."""
        count = self.before[PENDING] + 1
        pending = {PENDING: count}
        for weight, grad in grads.items():
            total, reached = slot(weight.name, "grad"), slot(weight.name, "reached")
            pending[total] = self.before[total] + grad.masked()
            if reached in self.before:
                pending[reached] = self.before[reached] | _flag(grad)

        def mean(weight: Value) -> Cotangent:
            total = pending[slot(weight.name, "grad")]
            return Cotangent(total / count.astype(total.dtype), pending.get(slot(weight.name, "reached")))

        def optimize() -> Named:
            cleared = {name: core.full_like(self.before[name], 0) for name in pending}
            return self._optimize({weight: mean(weight) for weight in grads}) | cleared

        def wait() -> Named:
            total = core.op("Sum", *(_checksum(pending[slot(weight.name, "grad")]) for weight in grads))
            return self.before | pending | {_NORM: core.full(self._graph, (), 0, self._dtype), _SUM: total}

        return self._or_else(count >= self.config.accumulate, optimize, wait)

    def _optimize(self, grads: Mapping[Value, Cotangent]) -> Named:
        """Clips the gradients, and applies the optimizer at the scheduled learning rates."""
        after = {STEP: self.before[STEP] + 1}
        rates, scale = self._rates, None
        if self.config.schedule is not None:
            scheduled = factor(self.config.schedule, self.before[STEP].astype(self._dtype))
            rates = {name: lr * scheduled for name, lr in rates.items()}
        if (limit := self.config.clip_norm) is not None:
            norm = after[_NORM] = core.op("Sum", *map(self._squared_norm, grads.values())).sqrt()
            # A norm that is not finite fails the step. Left unscaled, the gradient at fault can then be named.
            scale = where(norm < math.inf, core.op("Min", float(limit) / (norm + 1e-6), 1), 1)

        def rule(group: ParamGroup, dtype: DType, step: Value) -> UpdateRule:
            return group.optimizer._rule(rates[group.lr].astype(dtype), step.astype(dtype))

        shared_rules: dict[tuple[int, DType], UpdateRule] = {}

        counts = {average.count: average for weight in grads for average in self._averages_of(weight)}
        mixings = {count: Mixing.of(average, self.before, self._dtype) for count, average in counts.items()}

        def averages(weight: Value, old: Value, new: Value) -> Named:
            return {a.name: mixings[a.count].apply(self.before[a.name], old, new) for a in self._averages_of(weight)}

        def update_weight(weight: Value, g: Value) -> Named:
            group, counter = self._groups[weight], slot(weight.name, "step")
            counted = {counter: self.before[counter] + 1} if counter in self.before else {}
            if not counted and (id(group), g.dtype) not in shared_rules:
                shared_rules[id(group), g.dtype] = rule(group, g.dtype, after[STEP])
            update = rule(group, g.dtype, counted[counter]) if counted else shared_rules[id(group), g.dtype]
            old = self._master_weight(weight)
            state = {kind: self.before[slot(weight.name, kind)] for kind in self.states[weight]}
            g = core.shaped_like(g, weight)
            g = g if scale is None else g * scale.astype(g.dtype)
            exact, moments = apply_rule(group.optimizer, update, old, g, state)
            new = _rounded(exact, weight.dtype)
            slots = {slot(weight.name, kind): moments[kind] for kind in state} | counted | averages(weight, old, exact)
            if _has_master(weight):
                slots[slot(weight.name, MASTER)] = exact
            return {weight.name: new, **slots, _SUM: _checksum(new)}

        def keep_weight(weight: Value) -> Mapping[str, Value]:
            old = self._master_weight(weight)
            return ChainMap(averages(weight, old, old), kept)

        kept, sums = self.before | self.idle | {_SUM: core.full(self._graph, (), 0, FLOAT32)}, []
        for weight, grad in grads.items():
            if slot(weight.name, "step") in self.before:
                # As in PyTorch, a weight that only untaken branches use keeps its value, moments and step count.
                after |= self._or_else(
                    _flag(grad), partial(update_weight, weight, grad.value), partial(keep_weight, weight)
                )
            else:
                after |= update_weight(weight, grad.masked())
            sums.append(after[_SUM])
        return after | {_SUM: core.op("Sum", *sums)}

    def _master_weight(self, weight: Value) -> Value:
        """Returns the float32 master, but the weight itself at the elements that were set since the last update."""
        if not _has_master(weight):
            return weight
        master, wide = self.before[slot(weight.name, MASTER)], weight.astype(FLOAT32)
        # Compared in float32: before an Equal of float16s, onnxruntime skips the rounding.
        return where(master.astype(weight.dtype).astype(FLOAT32) == wide, master, wide)

    def _squared_norm(self, grad: Cotangent) -> Value:
        def squares() -> Sequence[Value]:
            return [core.op("ReduceSumSquare", grad.value, keepdims=0).astype(self._dtype)]

        zero = core.full(self._graph, (), 0, self._dtype)
        return (squares() if grad.reached is None else self._choose(grad.reached, squares, lambda: [zero]))[0]

    def _or_else(
        self, condition: Value, build: Callable[[], Named], otherwise: Callable[[], Mapping[str, Value]]
    ) -> Named:
        """Gives the values of `build` if `condition` holds, or else the values with the same names from `otherwise`."""
        built = cache(build)
        results = self._choose(
            condition, lambda: list(built().values()), lambda: list(map(otherwise().__getitem__, built()))
        )
        return dict(zip(built(), results, strict=True))

    def _choose(
        self, condition: Value, then: Callable[[], Sequence[Value]], otherwise: Callable[[], Sequence[Value]]
    ) -> Sequence[Value]:
        if not self.config.selects:
            return branch(condition, then, otherwise)
        return [where(condition.reshape(()), a, b) for a, b in zip(then(), otherwise(), strict=True)]


def _has_master(weight: Value) -> bool:
    return weight.dtype != at_least_float32(weight.dtype)


def _rounded(exact: Value, dtype: DType) -> Value:
    """By default a Cast to float8 saturates, which would hide an infinite update."""
    return core.op("Cast", exact, to=elem_type(dtype), saturate=0) if dtype.itemsize == 1 else exact.astype(dtype)


def _flag(grad: Cotangent) -> Value:
    return grad.value._graph.constant(np.array(True)) if grad.reached is None else grad.reached


def _checksum(value: Value) -> Value:
    """Sums a new weight or an accumulator. A NaN or an infinity in its gradient makes the sum non-finite."""
    return value.astype(FLOAT32).sum()
