"""What the tests of quantized models share."""

import numpy as np

from builder import Builder


def normal(*shape, seed=0, scale=1.0):
    return (np.random.default_rng([seed, *shape]).standard_normal(shape) * scale).astype("float32")


def integers(*shape, dtype="uint8", low=0, high=100, seed=0):
    return np.random.default_rng([seed, *shape]).integers(low, high, shape).astype(dtype)


def pack(numbers, bits):
    """Packs the last axis into bytes, low bits first."""
    count = 8 // bits
    padded = np.pad(numbers, [(0, 0)] * (numbers.ndim - 1) + [(0, -numbers.shape[-1] % count)])
    return sum(padded[..., place::count] << (bits * place) for place in range(count)).astype("uint8")


def input_gradient(model, x, name="x", **others):
    """The output `y` and the gradient of `x`, for the cotangent `normal(*y.shape, seed=9)`."""
    b, feeds = Builder.from_onnx(model), {name: x, **others}
    y = b.run(b.outputs["y"], feeds)
    (gradient,) = b.grad((b.outputs["y"] * normal(*y.shape, seed=9).astype(y.dtype)).sum(), [b.inputs[name]])
    return y, b.run(gradient, feeds)


def run_unoptimized(model, **feeds):
    """The first output. onnxruntime's optimizer would round the input of a product by a block-quantized weight."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)[0]


def assert_alike(found, expected, least_cosine):
    """Two gradients have nearly one direction and one size."""
    found, expected = found.ravel(), expected.ravel()
    sizes = np.linalg.norm(found), np.linalg.norm(expected)
    assert found @ expected / sizes[0] / sizes[1] > least_cosine
    assert 0.9 < sizes[0] / sizes[1] < 1.1
