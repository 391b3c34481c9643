"""Flushes the optimizer's subnormal moments to zero.

Without a gradient, as for a dead unit or a rare word, a moment shrinks until rounding holds it just above zero.
Intel's processors multiply such numbers many times more slowly. onnxruntime's own switch against them would also
change the arithmetic of the user's thread.
"""

import math
from collections.abc import Iterable

import numpy as np

from builder._train.step.graph import StepGraph
from builder._train.step.update import slot
from verify._exports import Array

PERIOD = 100  # updates, by the step counter, so that a resumed run clears when an unbroken one does
_MIN_EPS = 1e-11  # added to an eps this large, the root of a subnormal float32 is lost in rounding


def clearable(step: StepGraph) -> list[str]:
    """Returns the names of the moments in which a subnormal number is as good as zero."""
    return [
        slot(weight.name, kind)
        for weight, group in step.trained.items()
        if group.optimizer._is_built_in  # a user's rule may divide by any of its arrays
        if getattr(group.optimizer, "eps", math.inf) >= _MIN_EPS  # with no eps, no moment is a divisor
        for kind in step.update.states[weight]
    ]


def clear(moments: Iterable[Array]) -> None:
    for moment in moments:
        least = np.finfo(moment.dtype).smallest_normal
        moment[(moment < least) & (moment > -least)] = 0
