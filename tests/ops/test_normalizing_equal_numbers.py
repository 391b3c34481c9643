"""Equal numbers are normalized to exactly 0, so that a Relu after them passes no gradient."""

import numpy as np
import pytest
from helpers import run_model

from builder import Trainer, nn, optim


@pytest.mark.parametrize("width", [7, 100, 768])
@pytest.mark.parametrize("layer", [nn.LayerNorm, lambda: nn.GroupNorm(3)])
def test_in_a_run_an_export_and_a_step(b, layer, width):
    rows = np.float32([0.1, -13.7, 640.3])[:, None] * np.ones((2, 3, width), "float32")
    y = layer()(b.input("x", "float32", ["N", 3, width]))
    feeds, before = {"x": rows}, b.get_weights()
    assert not b.run(y, feeds).any()
    assert not run_model(b.to_onnx({"y": y}, opset=13), feeds)["y"].any()
    assert Trainer(y.relu().sum(), optim.SGD(1)).step(feeds) == 0
    np.testing.assert_equal(b.get_weights(), before)
