"""Each op under vmap, against a Python loop over the rows."""

import os

import numpy as np
import pytest
from algebra_cases import DRAWS
from hypothesis import given, settings
from hypothesis import strategies as st
from row_loops import check_vmap
from spatial_nodes import CASES

pytestmark = pytest.mark.filterwarnings("ignore::verify.PortabilityWarning")

THOROUGH = int(os.environ.get("SEEDS", 0))


def check_node(op, opset, inputs, attrs, outputs, data, seed):
    """Maps some of the inputs at the positions `data`. The other inputs are shared."""
    rng = np.random.default_rng(seed)
    mapped = [at for at in data if rng.random() < 0.6] or data[:1]
    arrays = [np.stack([inputs[at], inputs[at] * 0.9]) if at in mapped else inputs[at] for at in data]
    attrs = {name: value for name, value in attrs.items() if value is not None}

    def node(b, *xs):
        given = dict(zip(data, xs, strict=True))
        return b.emit(op, [given.get(at, x) for at, x in enumerate(inputs)], attrs, outputs)

    axes = tuple(0 if at in mapped else None for at in data)
    check_vmap(node, *arrays, in_axes=axes, loops=None, opset=opset, symbolic=seed % 2)


@pytest.mark.parametrize("seed", range(THOROUGH or 1))
@pytest.mark.parametrize("op", [op for op in DRAWS if op not in ("SwiGLU", "Range", "Unique")])
def test_drawn_nodes(op, seed):
    case = DRAWS[op](seed)
    inputs = [x if x is None else np.asarray(x) for x in case.inputs]
    data = [at for at, x in enumerate(inputs) if x is not None and x.dtype.kind == "f"]
    check_node(op, case.opset, inputs, case.attrs, case.outputs, data, seed)


@pytest.mark.parametrize("op", [op for op in CASES if op != "CausalConvWithState"])
@settings(max_examples=THOROUGH or 2, phases=["generate"])
@given(data=st.data(), seed=st.integers(0, 99))
def test_drawn_spatial_nodes(op, data, seed):
    case = data.draw(CASES[op])
    mapped = [at for at, (name, x) in enumerate(case.inputs.items()) if name[0] == "x" and x is not None]
    check_node(case.op, case.opset, list(case.inputs.values()), case.attrs, case.outputs, mapped, seed)
