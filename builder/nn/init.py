"""Initializers, for a layer's `weight_init=` and `bias_init=`, and for `Module.param`.

An initializer is any function `(rng, shape) -> array`, where `rng` is a NumPy generator that the builder's seed and the
weight's name fix. A number or an array serves too. The formulas are those of `torch.nn.init`.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Literal, TypeAlias

import numpy as np
from attrs import field, frozen
from numpy.typing import ArrayLike

from builder._runtime.feeds import as_array
from builder._util.errors import BuildError
from builder._util.origin import user_line
from verify._exports import Array

__all__ = [
    "kaiming_normal",
    "kaiming_uniform",
    "normal",
    "orthogonal",
    "trunc_normal",
    "uniform",
    "xavier_normal",
    "xavier_uniform",
]

Shape: TypeAlias = tuple[int, ...]
Initializer: TypeAlias = "Callable[[np.random.Generator, Shape], ArrayLike]"
Init: TypeAlias = "Initializer | ArrayLike"
Mode: TypeAlias = Literal["fan_in", "fan_out"]


@frozen(repr=False)
class _Named:
    text: str
    draw: Initializer = field(eq=False)

    def __call__(self, rng: np.random.Generator, shape: Shape) -> ArrayLike:
        return self.draw(rng, shape)

    def __repr__(self) -> str:
        return self.text


def normal(*, mean: float = 0.0, std: float = 1.0) -> Initializer:
    """Draws from a normal distribution.

    Example:
        >>> nn.Linear(8, weight_init=nn.init.normal(std=0.02), bias_init=0)
        Linear(out_features=8, weight_init=normal(mean=0.0, std=0.02), bias_init=0)
    """
    _require(std >= 0, f"std is {std}. Give 0 or more")
    return _Named(f"normal({mean=}, {std=})", lambda rng, shape: rng.normal(mean, std, shape))


def uniform(a: float = 0.0, b: float = 1.0) -> Initializer:
    """Draws uniformly between `a` and `b`."""
    _require(a <= b, f"the bounds are {a} and {b}. Give the lower one first")
    return _Named(f"uniform({a}, {b})", lambda rng, shape: rng.uniform(a, b, shape))


def trunc_normal(*, mean: float = 0.0, std: float = 1.0, a: float = -2.0, b: float = 2.0) -> Initializer:
    """Draws from the part of a normal distribution between the numbers `a` and `b`."""
    _require(std > 0, f"std is {std}. Give more than 0")
    share = (math.erf((b - mean) / std / 2**0.5) - math.erf((a - mean) / std / 2**0.5)) / 2
    _require(share > 1e-3, f"the distribution has next to nothing between {a=} and {b=}. Move them nearer to the mean")

    def draw(rng: np.random.Generator, shape: Shape) -> Array:
        numbers, outside = np.empty(math.prod(shape)), np.arange(math.prod(shape))
        while outside.size:
            numbers[outside] = drawn = rng.normal(mean, std, outside.size)
            outside = outside[(drawn < a) | (drawn > b)]
        return numbers.reshape(shape)

    return _Named(f"trunc_normal({mean=}, {std=}, {a=}, {b=})", draw)


def xavier_uniform(gain: float = 1.0) -> Initializer:
    """Draws uniformly, with the standard deviation `gain * sqrt(2 / (fan_in + fan_out))`."""
    return _variance_scaling(f"xavier_uniform({gain=})", gain, ["fan_in", "fan_out"], is_normal=False)


def xavier_normal(gain: float = 1.0) -> Initializer:
    """Like `xavier_uniform`, from a normal distribution."""
    return _variance_scaling(f"xavier_normal({gain=})", gain, ["fan_in", "fan_out"], is_normal=True)


def kaiming_uniform(a: float = 0.0, mode: Mode = "fan_in") -> Initializer:
    """Draws uniformly, with the standard deviation `sqrt(2 / (1 + a**2) / fan)`, for a leaky ReLU of slope `a`."""
    return _variance_scaling(f"kaiming_uniform({a=}, {mode=})", (2 / (1 + a * a)) ** 0.5, [mode], is_normal=False)


def kaiming_normal(a: float = 0.0, mode: Mode = "fan_in") -> Initializer:
    """Like `kaiming_uniform`, from a normal distribution."""
    return _variance_scaling(f"kaiming_normal({a=}, {mode=})", (2 / (1 + a * a)) ** 0.5, [mode], is_normal=True)


def orthogonal(gain: float = 1.0) -> Initializer:
    """Draws a matrix of orthonormal rows or columns, times `gain`. The axes after the first count as one."""

    def draw(rng: np.random.Generator, shape: Shape) -> Array:
        _check_matrix("orthogonal", shape)
        rows, columns = shape[0], math.prod(shape[1:])
        q, r = np.linalg.qr(rng.standard_normal((max(rows, columns), min(rows, columns))))
        q = q * np.sign(np.diag(r))  # which makes every such matrix equally likely
        return np.reshape(gain * (q.T if rows < columns else q), shape)

    return _Named(f"orthogonal({gain=})", draw)


def _variance_scaling(text: str, gain: float, modes: list[Mode], is_normal: bool) -> Initializer:
    _require(set(modes) <= {"fan_in", "fan_out"}, f"mode is {modes[0]!r}. Choose 'fan_in' or 'fan_out'")

    def draw(rng: np.random.Generator, shape: Shape) -> Array:
        _check_matrix(text, shape)
        fan = np.mean([shape[mode == "fan_in"] for mode in modes]) * math.prod(shape[2:])
        unit = rng.standard_normal(shape) if is_normal else rng.uniform(-(3**0.5), 3**0.5, shape)
        return unit * (gain / math.sqrt(fan))

    return _Named(text, draw)


def _check_matrix(text: str, shape: Shape) -> None:
    _require(len(shape) > 1, f"{text} needs two axes or more, not the shape {list(shape)}. Use another initializer")


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise BuildError(f"{user_line()}: {problem}.")


def _initial_array(what: str, init: Init, rng: np.random.Generator, shape: Shape) -> Array:
    """The elements that `init` gives for a weight of `shape`."""
    name = getattr(init, "__name__", "")
    _require(globals().get(name) is not init, f"{what} got the function nn.init.{name}. Call it: nn.init.{name}()")
    array = as_array(what, init(rng, shape) if callable(init) else init)
    _require(array.dtype.kind not in "OUSc", f"{what} starts as {array!r:.80}. Give numbers, or one of nn.init")
    _require(array.shape in (shape, ()), f"{what} starts with the shape {list(array.shape)}. Give it {list(shape)}")
    return np.broadcast_to(array, shape)


if not TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name):
        example = f"nn.init.{name[:-1]}()" if name[:-1] in __all__ else "0"
        raise AttributeError(f"nn.init has no {name!r}. Give a layer its initializer, as in weight_init={example}.")
