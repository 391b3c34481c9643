"""Loop, whose carried values may change their shapes from iteration to iteration."""

from attrs import evolve
from onnx import GraphProto

from verify._catalogue import error, warning
from verify._rules.control.common import (
    Bodies,
    Types,
    check_ports,
    check_single,
    check_state,
    check_state_outputs,
    shapeless,
    stacked,
)
from verify._site import Site
from verify._sizes import Size, unknown
from verify._types import BOOL, INT64, Type

error("loop.scalar", ["Loop"], "M, cond and the condition that the body gives have one element each.")
error("loop.condition", ["Loop"], "The body's first output is a bool.")
warning("loop.ignored_condition", ["Loop"], "A Loop without cond has an M, and a body whose condition stays true.")
warning("loop.runtime", ["Loop"], "The body declares the shapes of its first two inputs.")

# A loop's body is walked up to three times, so only the outer loops of a nest follow their carried shapes.
_DEEPEST_FOLLOWED_LOOP = 3


def check_loop(site: Site, bodies: Bodies) -> Types:
    initial = [type_ and evolve(type_, contents=None) for type_ in site.inputs[2:]]
    count, body = len(initial), site.attr("body")
    check_single(site, "loop.scalar", "M", site.input(0))
    check_single(site, "loop.scalar", "cond", site.input(1))
    passed = f"the trip number, the condition and {count} carried"
    check_ports(site, "body", 2 + count, passed, 1 + site.outputs, "the condition, then each output of the Loop")
    check_state_outputs(site, count)
    # onnxruntime gives these two the rank that the body declares.
    counter, going = ((1,) if info.type.tensor_type.shape.dim else () for info in body.input[:2])
    reached = all(value is None or value > 0 for value in map(bodies.computed, (0, 1)))

    states = initial if bodies.loops_around < _DEEPEST_FOLLOWED_LOOP else [shapeless(type_) for type_ in initial]
    widened: set[Size] = set()
    for attempt in range(3):
        inputs = [Type(INT64, counter), Type(BOOL, going, (True,)), *states]
        condition, *results = bodies.walk("body", inputs, reached=reached, loop=True)
        for index, (state, result) in enumerate(zip(states, results, strict=False)):
            check_state(site, index, state, result)
        wider = [_widen(state, result, widened) for state, result in zip(states, results, strict=False)]
        if wider == states:
            break
        states = [shapeless(type_) for type_ in wider] if attempt else wider

    endless = _check_condition(site, body, condition)
    (limit,) = site.numbers(0) or (0,)
    starts = site.input(1) is None or site.numbers(1) == (True,)
    trips = limit if endless and starts and limit > 0 else unknown()
    finals = [
        evolve(state, containers=result.containers) if state and result else state or shapeless(result)
        for state, result in zip(states, results, strict=False)
    ]
    return finals + [stacked(site, result, 0, trips) for result in results[count:]]


def _check_condition(site: Site, body: GraphProto, condition: Type | None) -> bool:
    """Whether the body is known never to stop the loop."""
    if condition and condition.kind != "tensor(bool)":
        site.fail("loop.condition", f"The first output of body is {condition.label}.", "Give a bool condition first.")
    check_single(site, "loop.scalar", "The condition that body gives", condition)
    endless = condition is not None and condition.numbers == (True,)
    if site.input(1) is None and not (endless and site.input(0)):
        problem = "cond is omitted, so the spec ignores the condition that body gives, while onnxruntime obeys it."
        site.warn("loop.ignored_condition", problem, "Pass a true cond, or give M and keep the condition true.")
    if not all(info.type.tensor_type.HasField("shape") for info in body.input[:2]):
        problem = "body declares no shape for the trip number or the condition, which onnxruntime needs."
        site.warn("loop.runtime", problem, "Declare its first two inputs as int64 and bool scalars.")
    return endless


def _widen(state: Type | None, result: Type | None, widened: set[Size]) -> Type | None:
    """The type of a carried value on any iteration. `widened` holds the sizes that already stand for all iterations."""
    if not state or not result or state.shape is None or result.shape is None or len(state.shape) != len(result.shape):
        return shapeless(state)
    shape = tuple(a if a == b or a in widened else unknown() for a, b in zip(state.shape, result.shape, strict=True))
    widened.update(set(shape) - set(state.shape))
    return evolve(state, shape=shape)
