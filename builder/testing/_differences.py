"""The slope of a function along one element, by finite differences, with a bound on its error.

No single step serves: a wide one meets curvature and kinks, and a narrow one meets rounding. So where the first
does not confirm a gradient, a ladder of steps is tried, and each is trusted as far as its neighbours agree with it.
"""

from collections.abc import Callable

import numpy as np
from attrs import frozen

from verify._exports import Array

_RATIO = 4  # of each step to the next
_MOST_STEPS = 32
_MOST_ROUNDINGS = 1000  # a doubt beyond this many comes from the function's shape


@frozen
class Slope:
    value: float
    doubt: float  # a bound on its error
    step: float
    kinked: bool = False  # whether the jump between the slopes on the two sides dwarfs the other errors
    settled: bool = True  # false if it is all doubt, like a slope measured across a whole wave

    def allows(self, gradient: float, tolerance: float) -> bool:
        return abs(gradient - self.value) <= tolerance + self.doubt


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
    def _usual_step(self) -> float:
        return self._unit * float(2 ** np.round(np.log2(self.epsilon) / 3))

    def first_slope(self) -> Slope:
        """By the usual step. Its doubt counts only the rounding of the result."""
        value, _, rounding = self._difference(self._usual_step)
        return Slope(value, rounding, self._usual_step)

    def slopes(self) -> list[Slope]:
        """The most trustworthy slope, then any other that the function has at another scale, as a staircase does."""
        distinct: list[Slope] = []
        for slope in sorted(self._ladder(), key=lambda slope: (not slope.settled, slope.doubt)):
            if not distinct or (slope.settled and not any(slope.allows(other.value, 0) for other in distinct)):
                distinct.append(slope)
        return distinct

    def _ladder(self) -> list[Slope]:
        narrowest = _RATIO * self.epsilon * (abs(float(self.point)) or 1)
        steps = [step for k in range(_MOST_STEPS) if (step := self._unit * _RATIO ** (1 - k)) >= narrowest]
        values, bends, roundings = np.array([self._difference(step) for step in steps]).T
        drifts = np.abs(np.diff(values))
        values, roundings = values[1:-1], roundings[1:-1]
        smooth = 2 * np.maximum(drifts[:-1], drifts[1:]) + 2 * roundings
        # Curvature bends a line in proportion to the step. What is left is a kink.
        kinks = np.abs(_RATIO * bends[1:-1] - bends[:-2]) / (_RATIO - 1)
        doubts = smooth + 2 * kinks
        settled = doubts <= np.maximum(np.abs(values) / 2, _MOST_ROUNDINGS * roundings)
        slopes = map(Slope, values, doubts, steps[1:], kinks > smooth, settled)
        return [slope for slope in slopes if np.isfinite(slope.doubt)]

    def _difference(self, step: float) -> tuple[float, float, float]:
        """The mean of the slopes on the two sides, half their gap, and how far rounding can move them."""
        ends = [self.point + side * step for side in (1, -1)]
        # Term by term, so that those which do not change add no rounding.
        changes = [self.terms(end) - self.terms_at_point for end in ends]
        right, left = (float(c.sum() / (float(end) - float(self.point))) for c, end in zip(changes, ends, strict=True))
        changed = (changes[0] != 0) | (changes[1] != 0)
        sizes = np.abs(self.terms_at_point) + np.abs(changes[0]) + np.abs(changes[1])
        # A term that seems unchanged may hide a change below its rounding.
        rounding = self.epsilon * max(float(np.linalg.norm(sizes[changed])), sizes.max(initial=0)) / step
        lost = not changed.any() and step < self._usual_step / _RATIO**2  # perhaps in a sum with a larger number
        return (right + left) / 2, (right - left) / 2, np.inf if lost else rounding
