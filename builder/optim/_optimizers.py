"""The built-in optimizers."""

import math
from collections.abc import Mapping, Sequence
from numbers import Real

from attrs import field, frozen
from numpy.typing import ArrayLike

from builder._ir.array.core import op
from builder._ir.value import Value
from builder._util.errors import BuildError
from builder.optim._base import Optimizer, State, UpdateRule
from verify._exports import Array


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

    elementwise = True

    lr: float = 1e-3
    momentum: float = field(default=0.0, kw_only=True)
    dampening: float = field(default=0.0, kw_only=True)
    weight_decay: float = field(default=0.0, kw_only=True)
    nesterov: bool = field(default=False, kw_only=True)

    def __attrs_post_init__(self) -> None:
        check_non_negative(lr=self.lr, momentum=self.momentum, dampening=self.dampening, weight_decay=self.weight_decay)
        if self.nesterov and (not self.momentum or self.dampening):
            raise BuildError("nesterov=True needs a momentum above 0, and no dampening.")

    def init_state(self, weight: Array) -> Mapping[str, ArrayLike]:
        """Returns zeros for `momentum_buffer`, if there is a momentum."""
        return {"momentum_buffer": 0} if self.momentum else {}

    def update(self, weight: Value, grad: Value, state: State, lr: Value, step: Value) -> tuple[Value, State]:
        """Returns the new weight and velocity."""
        g = grad + weight * self.weight_decay if self.weight_decay else grad
        if not self.momentum:
            return weight - lr * g, {}
        # The first gradient enters undamped.
        damped = g * (1 - (step > 1).astype(g.dtype) * self.dampening) if self.dampening else g
        velocity = state["momentum_buffer"] * self.momentum + damped
        direction = g + velocity * self.momentum if self.nesterov else velocity
        return weight - lr * direction, {"momentum_buffer": velocity}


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

    elementwise = True

    lr: float = 1e-3
    betas: tuple[float, float] = field(default=(0.9, 0.999), kw_only=True)
    eps: float = field(default=1e-8, kw_only=True)
    weight_decay: float = field(default=0.0, kw_only=True)
    amsgrad: bool = field(default=False, kw_only=True)

    def __attrs_post_init__(self) -> None:
        check_non_negative(lr=self.lr, eps=self.eps, weight_decay=self.weight_decay)
        betas = self.betas if isinstance(self.betas, Sequence) else ()
        if len(betas) != 2 or not all(isinstance(beta, Real) and 0 <= beta < 1 for beta in betas):
            raise BuildError(f"betas is {self.betas!r}. Give two numbers of at least 0 and below 1.")

    def init_state(self, weight: Array) -> Mapping[str, ArrayLike]:
        """Returns zeros for `exp_avg` and `exp_avg_sq`, and with `amsgrad` for `max_exp_avg_sq`."""
        return dict.fromkeys(["exp_avg", "exp_avg_sq", "max_exp_avg_sq"][: 3 if self.amsgrad else 2], 0)

    def update(self, weight: Value, grad: Value, state: State, lr: Value, step: Value) -> tuple[Value, State]:
        """Returns the new weight and moments."""
        return self._corrected_rule(lr, step)(weight, grad, state)

    def _rule(self, lr: Value, step: Value) -> UpdateRule:
        return self._corrected_rule(lr, step) if self._is_built_in else super()._rule(lr, step)

    def _corrected_rule(self, lr: Value, step: Value) -> UpdateRule:
        first, second = self.betas
        # Both bias corrections move into two scalars, which saves passes over the weights.
        root = _bias_correction(second, step).sqrt()
        rate, eps = lr * root / _bias_correction(first, step), root * self.eps

        def update(weight: Value, g: Value, state: State) -> tuple[Value, State]:
            if self.weight_decay:
                weight, g = self._decay(weight, g, lr)
            mean = state["exp_avg"] * first + g * (1 - first)
            square = state["exp_avg_sq"] * second + g * g * (1 - second)
            after = {"exp_avg": mean, "exp_avg_sq": square}
            if self.amsgrad:
                square = after["max_exp_avg_sq"] = op("Max", state["max_exp_avg_sq"], square)
            return weight - rate * (mean / (square.sqrt() + eps)), after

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

    elementwise = True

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

    elementwise = True

    lr: float = 1e-2
    alpha: float = field(default=0.99, kw_only=True)
    eps: float = field(default=1e-8, kw_only=True)
    weight_decay: float = field(default=0.0, kw_only=True)
    momentum: float = field(default=0.0, kw_only=True)
    centered: bool = field(default=False, kw_only=True)

    def __attrs_post_init__(self) -> None:
        check_non_negative(
            lr=self.lr, alpha=self.alpha, eps=self.eps, weight_decay=self.weight_decay, momentum=self.momentum
        )
        if self.alpha > 1:
            raise BuildError(f"alpha is {self.alpha!r}. Give a number from 0 to 1.")

    def init_state(self, weight: Array) -> Mapping[str, ArrayLike]:
        """Returns zeros for `square_avg`, and for `grad_avg` and `momentum_buffer` if the options need them."""
        kinds = ["square_avg", *["grad_avg"] * bool(self.centered), *["momentum_buffer"] * bool(self.momentum)]
        return dict.fromkeys(kinds, 0)

    def update(self, weight: Value, grad: Value, state: State, lr: Value, step: Value) -> tuple[Value, State]:
        """Returns the new weight and moments."""
        g = grad + weight * self.weight_decay if self.weight_decay else grad
        variance = state["square_avg"] * self.alpha + g * g * (1 - self.alpha)
        after = {"square_avg": variance}
        if self.centered:
            mean = after["grad_avg"] = state["grad_avg"] * self.alpha + g * (1 - self.alpha)
            variance = op("Max", variance - mean * mean, 0)  # under a steady gradient it can round to below 0
        direction = g / (variance.sqrt() + self.eps)
        if self.momentum:
            direction = after["momentum_buffer"] = state["momentum_buffer"] * self.momentum + direction
        return weight - lr * direction, after


def _bias_correction(beta: float, step: Value) -> Value:
    """Computes 1 - beta ** step through tanh. The direct form loses three of float32's seven digits at beta = 0.999."""
    half = (step * (-math.log(beta) / 2 if beta else 1e4)).tanh()
    return 2 * half / (1 + half)


def check_non_negative(**settings: object) -> None:
    for name, value in settings.items():
        if not isinstance(value, Real) or not 0 <= float(value) < math.inf:
            raise BuildError(f"{name} is {value!r:.80}. Give a finite number of 0 or more.")
