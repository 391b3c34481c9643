"""`check_gradients`."""

import math
import warnings
from collections.abc import Iterable, Iterator, Sequence
from numbers import Integral, Real

import numpy as np
from attrs import frozen

from builder._ir.value import Value
from builder._runtime.feeds import Feeds
from builder._util.errors import BuildError
from builder.testing._differences import Slope
from builder.testing._subject import Position, Subject
from verify._exports import Array, is_float

_MAX_ELEMENTS = 100_000
_BACKWARD_ROUNDINGS = 32  # of the largest gradient: what the backward pass may lose in a sum that cancels
_NOISE_FACTOR = 4  # since a few runs show only a part of the noise
_MAX_ERROR_SHARE = 0.05  # of the largest gradient. A slope with a larger error bound confirms nothing.
_KINK_FACTOR = 16  # Where kinks coincide, the gradient need not lie between the slopes on the two sides.


@frozen
class _Element:
    """One element of one of `xs`."""

    label: str
    index: int
    position: Position
    gradient: float
    tolerance: float
    noise: float
    max_error_bound: float
    first: Slope

    @property
    def first_error(self) -> float:
        error = abs(self.gradient - self.first.value)
        return error if math.isfinite(error) else math.inf


def check_gradients(
    y: Value,
    xs: Iterable[Value] | Value,
    feeds: Feeds | None = None,
    *,
    rtol: float | None = None,
    samples: int | None = None,
    training: bool = False,
) -> None:
    """Compares the gradients of `b.grad` with finite differences. The builder is left as it was.

    Args:
        y: A float value. If it has several elements, their sum with fixed random weights is checked.
        xs: Inputs, params or states, in float32 or float64. Computed values cannot be checked.
        feeds: As for `b.run`.
        rtol: How far an element may be off, as a share of its size, beyond the error of the differences
            themselves. By default 2e-3, or 1e-6 in a float64 graph.
        samples: Checks only this many elements of each of `xs`.
        training: The value of `b.training` in the check.

    Raises:
        AssertionError: A gradient is wrong. The message names the worst element.
        BuildError: The graph has a random op, or no element can be checked. If only some cannot, because they lie at
            a kink or their effect is lost in rounding, there is a RuntimeWarning instead.

    Example:
        >>> from builder.testing import check_gradients
        >>> x = Builder().input("x", "float64", ["N"])
        >>> check_gradients(x.softmax(), [x], {"x": [1.0, 2.0, 3.0]})
    """
    xs = list(xs) if isinstance(xs, Iterable) and not isinstance(xs, Value) else [xs]
    _check_arguments(y, xs, rtol, samples)
    subject = Subject(y, xs, {} if feeds is None else feeds, training)
    count = sum(min(subject.arrays[x.name].size, samples or _MAX_ELEMENTS + 1) for x in xs)
    if count > _MAX_ELEMENTS:
        raise BuildError(f"xs have over {_MAX_ELEMENTS:,} elements, and each takes two runs. Pass samples=100 or so.")
    if rtol is None:
        rtol = 2e-3 if subject.epsilon > np.finfo(np.float64).eps else 1e-6
    with np.errstate(all="ignore"):
        unconfirmed = sorted(_unconfirmed(subject, xs, rtol, samples), key=lambda element: -element.first_error)
        unchecked = [element.label for element in unconfirmed if not _confirm(subject, element)]
    if unchecked:
        message = (
            f"Finite differences cannot check {len(unchecked)} of {count} elements, such as {unchecked[0]}. There "
            "y has a kink or a jump within the step, or changes by little more than its rounding. "
            "Move the feeds off the kink, or use float64."
        )
        if len(unchecked) == count:
            raise BuildError(message)
        warnings.warn(message, RuntimeWarning, stacklevel=2)


def _check_arguments(y: Value, xs: Sequence[Value], rtol: float | None, samples: int | None) -> None:
    if not isinstance(y, Value) or not xs:
        raise BuildError("check_gradients takes a Value, a list of one or more inputs or params, and the feeds.")
    for value in (y, *xs):
        y._graph.check_own(value)
        if not is_float(value.dtype) or value._type.containers:
            raise BuildError(f"{value.name!r} is {value._type}, but only float tensors have gradients. Leave it out.")
    for x in xs:
        if x._kind not in ("input", "param", "state"):
            raise BuildError(
                f"{x.name!r}, made at {x._origin}, is no input, param or state, so finite differences cannot move it. "
                "Check those that it is computed from, or feed it as an input."
            )
    if rtol is not None and not (isinstance(rtol, Real) and 0 <= rtol < 1):
        raise BuildError(f"rtol is {rtol!r}. Give a number from 0 to below 1.")
    if samples is not None and (not isinstance(samples, Integral) or samples < 1):
        raise BuildError(f"samples is {samples!r}. Give an int of 1 or more, or None for every element.")


def _unconfirmed(subject: Subject, xs: Sequence[Value], rtol: float, samples: int | None) -> Iterator[_Element]:
    """Yields the elements whose gradient the difference at the default step does not confirm."""
    gradients = subject.gradients()
    largest = max(_scale(gradient) for gradient, _ in gradients)
    for index, (x, (gradient, noise)) in enumerate(zip(xs, gradients, strict=True)):
        if gradient.shape != (shape := subject.arrays[x.name].shape):
            raise AssertionError(
                f"The gradient for {x.name!r} has the shape {list(gradient.shape)}, not {list(shape)}."
            )
        scale = _scale(gradient)
        # A gradient that cancels, like that of a bias before a batch norm, has no scale of its own.
        cancels = not (np.abs(gradient) > _NOISE_FACTOR * noise).any()
        max_error_bound = _MAX_ERROR_SHARE * (max(largest, 1) if cancels else scale)
        for position in _positions(gradient, samples):
            own = float(gradient[position])
            tolerance = (rtol * abs(own) if math.isfinite(own) else 0) + _BACKWARD_ROUNDINGS * subject.epsilon * scale
            first = subject.line(index, position).first_slope()
            if not (first.allows(own, tolerance) and first.error_bound <= rtol * scale):
                label = f"{x.name}{list(position) if position else ''}"
                yield _Element(
                    label,
                    index,
                    position,
                    own,
                    tolerance,
                    _NOISE_FACTOR * float(noise[position]),
                    max_error_bound,
                    first,
                )


def _scale(gradient: Array) -> float:
    return float(np.abs(gradient[np.isfinite(gradient)]).max(initial=0))


def _positions(gradient: Array, samples: int | None) -> Iterable[Position]:
    if samples is None or samples >= gradient.size:
        return np.ndindex(gradient.shape)
    # The largest sets the scale for the others, so it must be among those checked. A NaN counts as largest.
    drawn = np.random.default_rng(0).choice(gradient.size, samples, replace=False).tolist()
    chosen = list(dict.fromkeys([int(np.abs(gradient).argmax()), *drawn]))[:samples]
    return (tuple(map(int, np.unravel_index(index, gradient.shape))) for index in chosen)


def _confirm(subject: Subject, element: _Element) -> bool:
    """Returns whether differences at other steps confirm the element's gradient. Raises if they refute it."""
    line = subject.line(element.index, element.position)
    slopes, gradient, tolerance = line.slopes(), element.gradient, element.tolerance + element.noise
    if met := next((slope for slope in slopes if slope.allows(gradient, tolerance)), None):
        error_bound = met.error_bound + min(element.noise, abs(gradient - met.value))
        return error_bound <= (
            min(element.max_error_bound, element.tolerance) if met.at_kink else element.max_error_bound
        )
    if not slopes or not (best := slopes[0]).converged:
        return False
    if best.allows(gradient, tolerance + _KINK_FACTOR * subject.roughness(element.index, element.position, best.step)):
        return False
    raise AssertionError(
        f"The gradient of {subject.label} is wrong. The worst element is {element.label} = {line.point!s}: "
        f"b.grad gives {gradient:.7g}, but finite differences give {best.value:.7g} +/- {best.error_bound:.1g}."
    )
