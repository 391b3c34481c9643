"""log1p and expm1 keep their digits with an onnx that has no ops for them."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from builder import xp
from builder._ir.array import elementwise


@pytest.mark.parametrize(("name", "slope"), [("log1p", lambda x: 1 / (1 + x)), ("expm1", np.exp)])
def test_values_and_gradients(b, monkeypatch, name, slope):
    monkeypatch.setattr(elementwise, "NEWEST_OPSET", 28)
    points = np.float32([0, 1e-30, 3e-7, -1e-5, 0.3, -0.99, 5, 50, np.inf])
    x = b.input("x", "float32", ["N"])
    y = getattr(xp, name)(x)
    assert not {"Log1p", "Expm1"} & {node.op_type for node in b.nodes(y)}
    values, gradient = b.run([y, *b.grad(y, [x])], {"x": points})
    assert_allclose(values, getattr(np, name)(points), rtol=1e-6)
    assert_allclose(gradient, slope(points), rtol=1e-6)
