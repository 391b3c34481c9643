"""The trainer's moving average, as weights to evaluate or export."""

from builder._train.state import State
from builder._train.step.averages import EMA, EMA_STEP
from builder._train.step.update import slot
from builder._util.errors import BuildError
from verify._exports import Array


def averaged_weights(state: State) -> dict[str, Array]:
    """Returns the builder's arrays, with the average in place of each that has one. They are not copied."""
    weights, own = state.graph.weights.arrays, state.optimizer_arrays
    if EMA_STEP not in own:
        raise BuildError("This trainer keeps no moving average. Make it with one, as in Trainer(..., ema=0.999).")
    names = [name for name in weights if slot(name, EMA) in own] if own[EMA_STEP] else []
    return weights | {name: own[slot(name, EMA)].astype(weights[name].dtype, copy=False) for name in names}
