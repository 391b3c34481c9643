"""An assertion in the graph fails a run, whatever the shape of the value behind it."""

import numpy as np
import pytest

from builder import FeedError
from builder._ops.assertions import runtime_assert


@pytest.mark.parametrize("shape", [(), (1,), (0,), (2, 3)])
def test_an_assertion_guards_any_shape(b, shape):
    y = runtime_assert(b.input("wrong", "bool", []), "it is wrong.", b.input("x", "float32", [n or "N" for n in shape]))
    assert b.run(y + 1, {"wrong": False, "x": np.ones(shape)}).shape == shape
    with pytest.raises(FeedError, match="it is wrong"):
        b.run(y + 1, {"wrong": True, "x": np.ones(shape)})
