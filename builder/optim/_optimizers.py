"""Update rules, as graph nodes. An optimizer holds only its settings, so trainers can share one."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from numbers import Real

from attrs import field, frozen

from builder._ir.array.core import op
from builder._ir.value import Value
from builder._util.errors import BuildError

# From a weight, its gradient and its moments to the new weight and the new moments.
UpdateRule = Callable[[Value, Value, Sequence[Value]], Sequence[Value]]


class Optimizer(ABC):
    lr: float

    @property
    @abstractmethod
    def _moments(self) -> tuple[str, ...]:
        """The names of the arrays that it keeps for each weight. They start as zeros."""

    @abstractmethod
    def _rule(self, lr: Value, step: Value) -> UpdateRule:
        """The rule for the weights that are at their `step`-th update, counted from 1."""


@frozen
class SGD(Optimizer):
    """Stochastic gradient descent, with optional momentum."""

    lr: float = 1e-3
    momentum: float = field(default=0.0, kw_only=True)
    dampening: float = field(default=0.0, kw_only=True)
    weight_decay: float = field(default=0.0, kw_only=True)
    nesterov: bool = field(default=False, kw_only=True)

    def __attrs_post_init__(self) -> None:
        _check(lr=self.lr, momentum=self.momentum, dampening=self.dampening, weight_decay=self.weight_decay)
        if self.nesterov and (not self.momentum or self.dampening):
            raise BuildError("nesterov=True needs a momentum above 0, and no dampening.")

    @property
    def _moments(self) -> tuple[str, ...]:
        return ("momentum_buffer",) if self.momentum else ()

    def _rule(self, lr: Value, step: Value) -> UpdateRule:
        def update(weight: Value, g: Value, moments: Sequence[Value]) -> Sequence[Value]:
            g = g + weight * self.weight_decay if self.weight_decay else g
            if not self.momentum:
                return [weight - lr * g]
            # The first gradient enters undamped.
            fresh = g * (1 - (step > 1).astype(g.dtype) * self.dampening) if self.dampening else g
            velocity = moments[0] * self.momentum + fresh
            return [weight - lr * (g + velocity * self.momentum if self.nesterov else velocity), velocity]

        return update


@frozen
class Adam(Optimizer):
    """Adam. `weight_decay` adds to the gradient."""

    lr: float = 1e-3
    betas: tuple[float, float] = field(default=(0.9, 0.999), kw_only=True)
    eps: float = field(default=1e-8, kw_only=True)
    weight_decay: float = field(default=0.0, kw_only=True)
    amsgrad: bool = field(default=False, kw_only=True)

    def __attrs_post_init__(self) -> None:
        _check(lr=self.lr, eps=self.eps, weight_decay=self.weight_decay)
        betas = self.betas if isinstance(self.betas, Sequence) else ()
        if len(betas) != 2 or not all(isinstance(beta, Real) and 0 <= beta < 1 for beta in betas):
            raise BuildError(f"betas is {self.betas!r}. Give two numbers of at least 0 and below 1.")

    @property
    def _moments(self) -> tuple[str, ...]:
        return ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")[: 3 if self.amsgrad else 2]

    def _rule(self, lr: Value, step: Value) -> UpdateRule:
        first, second = self.betas
        # Both bias corrections move into two scalars, which saves passes over the weights.
        root = _bias_correction(second, step.astype(lr.dtype)).sqrt()
        rate, floor = lr * root / _bias_correction(first, step.astype(lr.dtype)), root * self.eps

        def update(weight: Value, g: Value, moments: Sequence[Value]) -> Sequence[Value]:
            if self.weight_decay:
                weight, g = self._decay(weight, g, lr)
            mean = moments[0] * first + g * (1 - first)
            squares = [moments[1] * second + g * g * (1 - second)]
            if self.amsgrad:
                squares.append(op("Max", moments[2], squares[0]))
            return [weight - rate * (mean / (squares[-1].sqrt() + floor)), mean, *squares]

        return update

    def _decay(self, weight: Value, g: Value, lr: Value) -> tuple[Value, Value]:
        return weight, g + weight * self.weight_decay


@frozen
class AdamW(Adam):
    """Adam whose `weight_decay` shrinks the weight directly."""

    weight_decay: float = field(default=1e-2, kw_only=True)

    def _decay(self, weight: Value, g: Value, lr: Value) -> tuple[Value, Value]:
        return weight * (1 - lr * self.weight_decay), g


@frozen
class RMSprop(Optimizer):
    """Divides each gradient by the root of its running mean square, or with `centered` of its variance."""

    lr: float = 1e-2
    alpha: float = field(default=0.99, kw_only=True)
    eps: float = field(default=1e-8, kw_only=True)
    weight_decay: float = field(default=0.0, kw_only=True)
    momentum: float = field(default=0.0, kw_only=True)
    centered: bool = field(default=False, kw_only=True)

    def __attrs_post_init__(self) -> None:
        _check(lr=self.lr, alpha=self.alpha, eps=self.eps, weight_decay=self.weight_decay, momentum=self.momentum)
        if self.alpha > 1:
            raise BuildError(f"alpha is {self.alpha!r}. Give a number from 0 to 1.")

    @property
    def _moments(self) -> tuple[str, ...]:
        return ("square_avg",) + ("grad_avg",) * bool(self.centered) + ("momentum_buffer",) * bool(self.momentum)

    def _rule(self, lr: Value, step: Value) -> UpdateRule:
        def update(weight: Value, g: Value, moments: Sequence[Value]) -> Sequence[Value]:
            g = g + weight * self.weight_decay if self.weight_decay else g
            spread = moments[0] * self.alpha + g * g * (1 - self.alpha)
            kept = [spread]
            if self.centered:
                kept.append(moments[1] * self.alpha + g * (1 - self.alpha))
                # Under a steady gradient the difference can round to below 0.
                spread = op("Max", spread - kept[1] * kept[1], 0)
            move = g / (spread.sqrt() + self.eps)
            if self.momentum:
                move = moments[-1] * self.momentum + move
                kept.append(move)
            return [weight - lr * move, *kept]

        return update


def _bias_correction(beta: float, step: Value) -> Value:
    """1 - beta ** step. Written so, it would lose three of float32's seven digits at beta = 0.999."""
    half = (step * (-math.log(beta) / 2 if beta else 1e4)).tanh()
    return 2 * half / (1 + half)


def _check(**settings: object) -> None:
    for name, value in settings.items():
        if not isinstance(value, Real) or not 0 <= float(value) < math.inf:
            raise BuildError(f"{name} is {value!r:.80}. Give a finite number of 0 or more.")
