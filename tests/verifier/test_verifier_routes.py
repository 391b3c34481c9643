"""A call of the builder and `verify.check` find the same in a node."""

import random
import re
import warnings

import numpy as np
import pytest
from drawn_nodes import MAKERS, draw_node
from hypothesis import given
from hypothesis import strategies as st
from single_nodes import as_model, emit

import verify
from verify import VerifyError
from verify.strategies import invalid_nodes, valid_nodes


def at_the_call(*node):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            emit(*node)
        except VerifyError as error:
            return [(finding.severity, finding.rule) for finding in error.findings]
    return [("warning", re.search(r"\[(\w+\.\w+)\]", str(warning.message))[1]) for warning in caught]


def in_a_model(*node):
    return [(finding.severity, finding.rule) for finding in verify.check(as_model(*node))]


def bent(chance, inputs):
    """Some float inputs become fed ones, with an axis now and then empty or symbolic."""

    def fed(array):
        return tuple(chance.choice([size] * 5 + [0, "N"]) for size in array.shape)

    return [fed(x) if x is not None and x.dtype == np.float32 and chance.random() < 0.8 else x for x in inputs]


@pytest.mark.parametrize("mode", ["edge", "reflect", "wrap"])
@pytest.mark.parametrize("shape", [(0, 4), (0, "N"), (0, 0)])
def test_no_mode_copies_from_an_empty_axis(mode, shape):
    node = ("Pad", 21, [shape, [1, 0, 1, 0]], {"mode": mode}, 1)
    assert at_the_call(*node) == in_a_model(*node) == [("error", "pad.empty")]


@given(valid_nodes() | invalid_nodes() | valid_nodes("Pad"), st.integers(0, 999))
def test_drawn_windows_and_pads(case, seed):
    for trial in range(5):
        inputs = bent(random.Random(seed + trial), case.inputs) if trial else case.inputs
        node = (case.op, case.opset, inputs, case.attrs, case.outputs)
        assert at_the_call(*node) == in_a_model(*node)


def test_drawn_nodes_of_other_ops():
    chance, severities = random.Random(0), set()
    for op in [*MAKERS] * 10:
        opset, inputs, attrs, outputs = draw_node(chance, op)
        node = (op, opset, bent(chance, inputs), attrs, outputs)
        found = at_the_call(*node)
        assert found == in_a_model(*node), node
        severities.add(found[0][0] if found else None)
    assert severities == {None, "warning", "error"}
