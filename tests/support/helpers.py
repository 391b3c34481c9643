"""Independent judges: plain onnxruntime and finite differences."""

import sys
from pathlib import Path
from unittest import mock

import numpy as np
import onnxruntime
from numpy.testing import assert_allclose

ROOT = Path(__file__).parents[2]


def run_model(model, feeds, threads=1):
    """The model's outputs by name, on stock onnxruntime."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    needed = {value.name: np.asarray(feeds[value.name]) for value in session.get_inputs()}
    return dict(zip((value.name for value in session.get_outputs()), session.run(None, needed), strict=True))


def all_nodes(graph):
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from all_nodes(attribute.g)


def op_types(model):
    return [node.op_type for node in all_nodes(model.graph)]


def choose(b, condition, then, otherwise):
    with b.if_(condition) as cond:
        cond.yield_(then())
    with cond.else_():
        cond.yield_(otherwise())
    return cond.result()


def here(offset=0):
    """The caller's line, as errors name it."""
    frame = sys._getframe(1)
    return f"{frame.f_globals['__name__']}.py:{frame.f_lineno + offset}"


def sample(*shape, dtype="float64", seed=0):
    """Distinct numbers in (-1, 1), evenly spaced and away from 0, so that no kink or tie is near."""
    count = int(np.prod(shape))
    rng = np.random.default_rng([seed, count])
    spaced = (np.arange(count) - count // 2 + rng.uniform(0.3, 0.7)) * 2 / (count + 2)
    return rng.permutation(spaced).reshape(shape).astype(dtype)


def declare(b, feeds, symbolic=False):
    """An input for each feed. Symbolic ones have a name of their own for every axis."""
    return [
        b.input(name, a.dtype, [f"{name}{axis}" for axis in range(a.ndim)] if symbolic else a.shape)
        for name, a in feeds.items()
    ]


def assert_shape_fits(value, array):
    assert value.dtype == array.dtype
    if value.shape is not None:
        assert len(value.shape) == array.ndim
        assert all(not isinstance(own, int) or own == real for own, real in zip(value.shape, array.shape, strict=True))


def finite_differences(b, y, feeds, name, step):
    """The gradient of the scalar `y` for the feed `name`."""
    point = feeds[name]
    result = np.zeros(point.shape)
    for position in np.ndindex(point.shape):
        moved = [point.copy(), point.copy()]
        moved[0][position] += step
        moved[1][position] -= step
        up, down = (float(b.run(y, {**feeds, name: array})) for array in moved)
        result[position] = (up - down) / float(moved[0][position] - moved[1][position])
    return result


def _without_spinning(options=onnxruntime.SessionOptions):
    """On graphs this small, idle worker threads would spin away most of a test's CPU time."""
    made = options()
    made.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return made


@mock.patch.object(onnxruntime, "SessionOptions", _without_spinning)
def check_derivatives(b, y, xs, feeds, order=2, opsets=(), step=None):
    """Compares the gradients of `y` with finite differences, then those of the gradients, and so on.

    Each gradient must also be the same in an export to each of `opsets`.
    """
    exact = all(x.dtype == np.float64 for x in xs)
    step, tolerance = step or (1e-6 if exact else 2e-3), 1e-5 if exact else 5e-3
    ys, found = [y], [b.run(y, feeds)]
    for level in range(order):
        # Squares make the cotangent vary with the inputs, so that the next level tests every rule's own rule.
        total = 0
        for y, array in zip(ys, found, strict=True):
            flat = y.astype("float64").ravel()
            total = total + (flat * (1 + flat / 4) * sample(array.size, seed=level)).sum()
        ys = b.grad(total, xs)
        found = b.run(ys, feeds)
        for x, gradient, array in zip(xs, ys, found, strict=True):
            assert gradient.shape == x.shape
            assert (array.dtype, array.shape) == (x.dtype, feeds[x.name].shape)
            expected = finite_differences(b, total, feeds, x.name, step)
            scale = max(1, np.abs(expected).max(initial=0), 0 if exact else abs(b.run(total, feeds)) / 10)
            assert_allclose(array, expected, rtol=0, atol=tolerance * scale, err_msg=f"order {level + 1} of {x.name}")
        for opset in opsets:
            model = b.to_onnx({f"d{x.name}": gradient for x, gradient in zip(xs, ys, strict=True)}, opset=opset)
            for exported, array in zip(run_model(model, feeds).values(), found, strict=True):
                assert_allclose(exported, array, rtol=1e-4, atol=1e-5, strict=True, err_msg=f"opset {opset}")
