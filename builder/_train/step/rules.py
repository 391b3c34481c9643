"""Checks what an optimizer's two methods return, and whether its rule may be applied to packed weights."""

from collections.abc import Mapping

import numpy as np

from builder._ir.array import core
from builder._ir.value import Value
from builder._ir.walk import Live
from builder._ops import traits
from builder._util.errors import BuildError
from builder.optim._base import Optimizer, State, UpdateRule
from verify._exports import Array, Type, at_least_float32, shapes_differ

_RESERVED = ("ema", "grad", "master", "pending", "reached", "step")  # the trainer's own kinds of slots
_ELEMENTWISE = traits.UNARY | traits.BROADCASTING | {"Cast", "CastLike", "Identity", "IsInf", "IsNaN", "Not"}


def initial_state(optimizer: Optimizer, weight: Array) -> dict[str, Array]:
    """Returns the first state of one weight. An array of zeros, or of one given number, is a view of that number."""
    wide = weight.astype(at_least_float32(weight.dtype), copy=False).view()
    wide.flags.writeable = False
    given, method = optimizer.init_state(wide), f"{type(optimizer).__name__}.init_state"
    if not isinstance(given, Mapping):
        raise BuildError(f'{method} returned {given!r:.80}. Return a dict, such as {{"exp_avg": 0}}.')
    state = {}
    for kind, start in given.items():
        if not (isinstance(kind, str) and kind.isidentifier()) or kind in _RESERVED:
            raise BuildError(
                f"{method} returned the name {kind!r:.40}. Give an identifier other than {list(_RESERVED)}. "
                "The trainer counts the steps, and passes that number to `update`."
            )
        array = np.asarray(start)
        if array.dtype.kind not in "biuf":
            raise BuildError(f"{method} returned {start!r:.80} for {kind!r}. Give a number or a NumPy array.")
        is_number = type(start) in (int, float)
        dtype = wide.dtype if is_number or array.dtype.kind == "f" else array.dtype
        filled = array.astype(dtype) if array.any() else np.zeros((), dtype)
        state[kind] = np.broadcast_to(filled, wide.shape if is_number else array.shape)
    return state


def apply_rule(optimizer: Optimizer, rule: UpdateRule, weight: Value, grad: Value, state: State) -> tuple[Value, State]:
    """Returns the new weight and the new state. It checks a user's rule, and makes a NaN in `grad` fail the step."""
    results = rule(weight, grad, dict(state))
    if optimizer._is_built_in:
        return results
    method = f"{type(optimizer).__name__}.update"
    if not (isinstance(results, tuple | list) and len(results) == 2 and isinstance(results[1], Mapping)):
        raise BuildError(f"{method} returned {results!r:.80}. Return the new weight, and a dict of the new state.")
    if results[1].keys() != state.keys():
        raise BuildError(f"{method} returned the state {list(results[1])}. Return that of init_state: {list(state)}.")

    def checked(what: str, new: Value, old: Value) -> Value:
        if not isinstance(new, Value) or new.dtype != old.dtype or shapes_differ(new._type.shape, old._type.shape):
            found = new._type if isinstance(new, Value) else f"{new!r:.80}"
            raise BuildError(f"{method} returned {found} for {what}. Return a value of {old._type}.")
        return old._graph.read(new)

    # The step checks only the new weights, and a rule such as a sign or a clip can hide a NaN or an infinity.
    new = checked("a weight", results[0], weight) + (grad - grad).sum()
    return new, {kind: checked(repr(kind), results[1][kind], old) for kind, old in state.items()}


def may_pack(optimizer: Optimizer, weight: Value, state: Mapping[str, Array]) -> bool:
    """Whether the rule gives the same numbers on a block that holds `weight`. A user's claim of that is checked."""
    if not optimizer.elementwise or optimizer._is_built_in:
        return optimizer.elementwise
    shape = core.fixed_shape(weight) or ()
    if any(array.shape != shape for array in state.values()):
        return False
    # A rule may look at the shape in Python, as to spare the vectors from decay.
    traces = [_trace(optimizer, weight, state, sizes) for sizes in (shape, (7,), (2**20,), (2**10, 2**9))]
    return traces[0] is not None and all(trace == traces[0] for trace in traces)


def _trace(optimizer: Optimizer, like: Value, state: Mapping[str, Array], shape: tuple[int, ...]) -> object:
    """Describes the nodes of the rule for a weight of `shape`. None unless all that read the weight are elementwise."""
    graph, dtype = like._graph, at_least_float32(like.dtype)
    arrays = {kind: Value(graph, kind, Type(array.dtype, shape), "stored") for kind, array in state.items()}
    weight, grad = (Value(graph, name, Type(dtype, shape), "stored") for name in ("<weight>", "<grad>"))
    lr, step = (Value(graph, name, Type(dtype, ()), "stored") for name in ("<lr>", "<step>"))
    try:
        new, after = optimizer.update(weight, grad, dict(arrays), lr, step)
    except (ValueError, IndexError):  # it needs the real shape
        return None
    live = Live([new, *after.values()])
    if any(node.op not in _ELEMENTWISE for node in live.nodes):
        return None
    if any(leaf._array is not None and leaf.shape != () for leaf in live.leaves):
        return None
    place = {value: index for index, value in enumerate(live.values)}
    return [
        [(leaf.name, None if leaf._array is None else leaf._array.tobytes()) for leaf in live.leaves],
        [(node.op, node.attrs, [place[x] for x in node.operands]) for node in live.nodes],
    ]
