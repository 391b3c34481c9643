"""Update rules, as graph nodes. An optimizer holds only its settings, so trainers can share one."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from numbers import Real

from attrs import field, frozen

from builder._ir.array.core import op
from builder._ir.value import Value
from builder._util.errors import BuildError

# Takes a weight, its gradient and its moments. Returns the new weight, followed by the new moments.
UpdateRule = Callable[[Value, Value, Sequence[Value]], Sequence[Value]]


class Optimizer(ABC):
    """The base of all optimizers. Subclasses define `_moments` and `_rule`.

    A rule must be elementwise, since a trainer may pack several weights into one vector and update that.
    """

    lr: float

    @property
    @abstractmethod
    def _moments(self) -> tuple[str, ...]:
        """The names of the arrays that the optimizer keeps for each weight. They start as zeros."""

    @abstractmethod
    def _rule(self, lr: Value, step: Value) -> UpdateRule:
        """Returns the function that updates one weight. `step` is the number of that update, counted from 1."""


@frozen
class SGD(Optimizer):
    """Stochastic gradient descent, with optional momentum.

    Args:
        lr: The learning rate.
        momentum: The factor by which the velocity decays in each update.
        dampening: The share of each gradient after the first that is kept out of the velocity.
        weight_decay: The multiple of the weight that is added to its gradient (an L2 penalty).
        nesterov: Uses Nesterov's momentum. It needs a `momentum` and no `dampening`.

    Raises:
        BuildError: A setting is out of range.

    Example:
        >>> b = Builder()
        >>> w = b.param("w", 1.0)
        >>> loss = Trainer(w * w, optim.SGD(lr=0.1)).step({})
        >>> round(float(b.run(w)), 3)
        0.8
    """

    lr: float = 1e-3
    momentum: float = field(default=0.0, kw_only=True)
    dampening: float = field(default=0.0, kw_only=True)
    weight_decay: float = field(default=0.0, kw_only=True)
    nesterov: bool = field(default=False, kw_only=True)

    def __attrs_post_init__(self) -> None:
        _check_non_negative(
            lr=self.lr, momentum=self.momentum, dampening=self.dampening, weight_decay=self.weight_decay
        )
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
            damped = g * (1 - (step > 1).astype(g.dtype) * self.dampening) if self.dampening else g
            velocity = moments[0] * self.momentum + damped
            return [weight - lr * (g + velocity * self.momentum if self.nesterov else velocity), velocity]

        return update


@frozen
class Adam(Optimizer):
    """Adam: divides the running mean of each gradient by the root of its running mean square.

    Args:
        lr: The learning rate.
        betas: The factors by which the mean and the mean square decay in each update.
        eps: Is added to the divisor.
        weight_decay: The multiple of the weight that is added to its gradient (an L2 penalty).
        amsgrad: Divides by the root of the largest mean square so far.

    Raises:
        BuildError: A setting is out of range.

    Example:
        >>> b = Builder()
        >>> w = b.param("w", 1.0)
        >>> loss = Trainer(w * w, optim.Adam(lr=0.1)).step({})
        >>> round(float(b.run(w)), 3)
        0.9
    """

    lr: float = 1e-3
    betas: tuple[float, float] = field(default=(0.9, 0.999), kw_only=True)
    eps: float = field(default=1e-8, kw_only=True)
    weight_decay: float = field(default=0.0, kw_only=True)
    amsgrad: bool = field(default=False, kw_only=True)

    def __attrs_post_init__(self) -> None:
        _check_non_negative(lr=self.lr, eps=self.eps, weight_decay=self.weight_decay)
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
        rate, eps = lr * root / _bias_correction(first, step.astype(lr.dtype)), root * self.eps

        def update(weight: Value, g: Value, moments: Sequence[Value]) -> Sequence[Value]:
            if self.weight_decay:
                weight, g = self._decay(weight, g, lr)
            mean = moments[0] * first + g * (1 - first)
            squares = [moments[1] * second + g * g * (1 - second)]
            if self.amsgrad:
                squares.append(op("Max", moments[2], squares[0]))
            return [weight - rate * (mean / (squares[-1].sqrt() + eps)), mean, *squares]

        return update

    def _decay(self, weight: Value, g: Value, lr: Value) -> tuple[Value, Value]:
        return weight, g + weight * self.weight_decay


@frozen
class AdamW(Adam):
    """Adam with decoupled weight decay.

    Args:
        weight_decay: Each update first multiplies the weight by `1 - lr * weight_decay`.

    The other arguments are as for `Adam`.

    Raises:
        BuildError: A setting is out of range.

    Example:
        >>> b = Builder()
        >>> w = b.param("w", 1.0)
        >>> loss = Trainer(w * w, optim.AdamW(lr=0.1, weight_decay=0.5)).step({})
        >>> round(float(b.run(w)), 3)
        0.85
    """

    weight_decay: float = field(default=1e-2, kw_only=True)

    def _decay(self, weight: Value, g: Value, lr: Value) -> tuple[Value, Value]:
        return weight * (1 - lr * self.weight_decay), g


@frozen
class RMSprop(Optimizer):
    """Divides each gradient by the root of its running mean square.

    Args:
        lr: The learning rate.
        alpha: The factor by which the mean square decays in each update.
        eps: Is added to the divisor.
        weight_decay: The multiple of the weight that is added to its gradient (an L2 penalty).
        momentum: The factor by which the velocity decays in each update.
        centered: Divides by the root of the running variance instead.

    Raises:
        BuildError: A setting is out of range.

    Example:
        >>> b = Builder()
        >>> w = b.param("w", 1.0)
        >>> loss = Trainer(w * w, optim.RMSprop(lr=0.01)).step({})
        >>> round(float(b.run(w)), 3)
        0.9
    """

    lr: float = 1e-2
    alpha: float = field(default=0.99, kw_only=True)
    eps: float = field(default=1e-8, kw_only=True)
    weight_decay: float = field(default=0.0, kw_only=True)
    momentum: float = field(default=0.0, kw_only=True)
    centered: bool = field(default=False, kw_only=True)

    def __attrs_post_init__(self) -> None:
        _check_non_negative(
            lr=self.lr, alpha=self.alpha, eps=self.eps, weight_decay=self.weight_decay, momentum=self.momentum
        )
        if self.alpha > 1:
            raise BuildError(f"alpha is {self.alpha!r}. Give a number from 0 to 1.")

    @property
    def _moments(self) -> tuple[str, ...]:
        return ("square_avg",) + ("grad_avg",) * bool(self.centered) + ("momentum_buffer",) * bool(self.momentum)

    def _rule(self, lr: Value, step: Value) -> UpdateRule:
        def update(weight: Value, g: Value, moments: Sequence[Value]) -> Sequence[Value]:
            g = g + weight * self.weight_decay if self.weight_decay else g
            variance = moments[0] * self.alpha + g * g * (1 - self.alpha)
            new_moments = [variance]
            if self.centered:
                new_moments.append(moments[1] * self.alpha + g * (1 - self.alpha))
                # Under a steady gradient the difference can round to below 0.
                variance = op("Max", variance - new_moments[1] * new_moments[1], 0)
            direction = g / (variance.sqrt() + self.eps)
            if self.momentum:
                direction = moments[-1] * self.momentum + direction
                new_moments.append(direction)
            return [weight - lr * direction, *new_moments]

        return update


def _bias_correction(beta: float, step: Value) -> Value:
    """Computes 1 - beta ** step through tanh. The direct form loses three of float32's seven digits at beta = 0.999."""
    half = (step * (-math.log(beta) / 2 if beta else 1e4)).tanh()
    return 2 * half / (1 + half)


def _check_non_negative(**settings: object) -> None:
    for name, value in settings.items():
        if not isinstance(value, Real) or not 0 <= float(value) < math.inf:
            raise BuildError(f"{name} is {value!r:.80}. Give a finite number of 0 or more.")
