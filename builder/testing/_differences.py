"""The slope of a function along one element, by finite differences, with a bound on its error.

No single step size is right: a wide step suffers from curvature and kinks, and a narrow one from rounding. So where the
default step does not confirm a gradient, a geometric series of steps is tried. The error of each estimate is bounded
by how far the estimates of the neighbouring steps differ from it.
"""

from collections.abc import Callable

import numpy as np
from attrs import frozen

from verify._exports import Array

_RATIO = 4  # of each step to the next
_MAX_STEPS = 32
_MAX_ROUNDINGS = 1000  # an error above this many rounding errors comes from the function's shape


@frozen
class Slope:
    """A finite-difference estimate of a derivative."""

    value: float
    error_bound: float
    step: float
    at_kink: bool = False  # whether the jump between the slopes on the two sides dwarfs the other errors
    converged: bool = True  # false if the error swamps the value, as for a step across a whole wave

    def allows(self, gradient: float, tolerance: float) -> bool:
        return abs(gradient - self.value) <= tolerance + self.error_bound


@frozen
class Line:
    """A function of one element. `terms` gives the summands of its value, all NaN where it has none."""

    terms: Callable[[np.floating], Array]
    point: np.floating
    terms_at_point: Array
    epsilon: float  # of the coarsest dtype on the way

    @property
    def _unit(self) -> float:
        # A power of two, so that most steps are exact.
        return float(2 ** np.round(np.log2(max(1.0, abs(float(self.point))))))

    @property
    def _default_step(self) -> float:
        return self._unit * float(2 ** np.round(np.log2(self.epsilon) / 3))

    def first_slope(self) -> Slope:
        """Estimates the slope with the default step. Its error bound counts only the rounding of the result."""
        value, _, rounding = self._difference(self._default_step)
        return Slope(value, rounding, self._default_step)

    def slopes(self) -> list[Slope]:
        """Returns the best estimate, then any other slope that the function has at another scale, as stairs do."""
        distinct: list[Slope] = []
        for slope in sorted(self._slopes_by_step(), key=lambda slope: (not slope.converged, slope.error_bound)):
            if not distinct or (slope.converged and not any(slope.allows(other.value, 0) for other in distinct)):
                distinct.append(slope)
        return distinct

    def _slopes_by_step(self) -> list[Slope]:
        narrowest = _RATIO * self.epsilon * (abs(float(self.point)) or 1)
        steps = [step for k in range(_MAX_STEPS) if (step := self._unit * _RATIO ** (1 - k)) >= narrowest]
        values, bends, roundings = np.array([self._difference(step) for step in steps]).T
        drifts = np.abs(np.diff(values))
        values, roundings = values[1:-1], roundings[1:-1]
        smooth = 2 * np.maximum(drifts[:-1], drifts[1:]) + 2 * roundings
        # Curvature bends a line in proportion to the step. What is left is a kink.
        kinks = np.abs(_RATIO * bends[1:-1] - bends[:-2]) / (_RATIO - 1)
        error_bounds = smooth + 2 * kinks
        converged = error_bounds <= np.maximum(np.abs(values) / 2, _MAX_ROUNDINGS * roundings)
        slopes = map(Slope, values, error_bounds, steps[1:], kinks > smooth, converged)
        return [slope for slope in slopes if np.isfinite(slope.error_bound)]

    def _difference(self, step: float) -> tuple[float, float, float]:
        """Returns the mean of the left and right slopes, half their difference, and their rounding error."""
        ends = [self.point + side * step for side in (1, -1)]
        # Term by term, so that those which do not change add no rounding.
        changes = [self.terms(end) - self.terms_at_point for end in ends]
        right, left = (float(c.sum() / (float(end) - float(self.point))) for c, end in zip(changes, ends, strict=True))
        changed = (changes[0] != 0) | (changes[1] != 0)
        sizes = np.abs(self.terms_at_point) + np.abs(changes[0]) + np.abs(changes[1])
        # A term that seems unchanged may hide a change below its rounding.
        rounding = self.epsilon * max(float(np.linalg.norm(sizes[changed])), sizes.max(initial=0)) / step
        lost = not changed.any() and step < self._default_step / _RATIO**2  # perhaps in a sum with a larger number
        return (right + left) / 2, (right - left) / 2, np.inf if lost else rounding
