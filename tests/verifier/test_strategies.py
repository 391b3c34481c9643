"""The strategies themselves. What their nodes do is tested in test_window_properties.py."""

import numpy as np
import pytest
from hypothesis import Phase, find, given, settings
from hypothesis import strategies as st

import verify
from builder import Builder
from verify import strategies
from verify._strategies.invalid import BREAKERS
from verify.strategies import invalid_nodes, valid_nodes


def smallest(cases, holds):
    return find(cases, holds, settings=settings(phases=[Phase.generate, Phase.shrink], max_examples=500))


@given(valid_nodes(["Pad", "MaxPool"], opset=np.array([2, 19])))
def test_ops_and_opsets_are_those_asked_for(case):
    assert (case.op in ("Pad", "MaxPool"), case.opset in (2, 19), case.rule) == (True, True, None)


@pytest.mark.slow
@pytest.mark.parametrize("rule", BREAKERS)
def test_each_rule_is_broken_on_request(rule):
    @settings(max_examples=settings().max_examples // 8)
    @given(invalid_nodes(rule=rule))
    def check(case):
        assert [found.rule for found in verify.check(case.to_model()) if found.severity == "error"] == [rule]

    check()


def test_no_draw_is_rejected():
    started, finished = [], []

    @given(st.data())
    def draw(data):
        started.append(None)
        finished.append(data.draw(valid_nodes() | invalid_nodes()))

    draw()
    # Hypothesis itself abandons a few draws, when it varies an earlier one and runs out of choices.
    assert len(finished) >= 0.7 * len(started)


@pytest.mark.slow
def test_a_counterexample_shrinks_to_what_it_needs():
    case = smallest(valid_nodes("Conv", opset=21), lambda case: "group" in case.attrs)
    assert repr(case) == (
        "NodeCase(op='Conv', opset=21, inputs=[<float32 [1, 2, 1]>, <float32 [2, 1, 1]>], attrs={'group': 2}, "
        "outputs=1, rule=None)"
    )


def test_a_case_needs_a_builder_of_its_opset():
    with pytest.raises(ValueError, match="opset 21, but the case 11"):
        smallest(valid_nodes("Pad", opset=11), lambda _: True).emit(Builder())


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"op": "conv"}, "Did you mean Conv"),
        ({"op": 3}, "Choose from: Conv"),
        ({"op": []}, "op is empty"),
        ({"opset": "11"}, "no opset '11'"),
        ({"opset": [11, 0]}, "no opset 0"),
        ({"op": "Col2Im", "opset": 11}, "opset 18 or later"),
        ({"op": "Conv", "rule": "pad.mode"}, "Choose one of: conv.bias"),
    ],
)
def test_bad_options_are_refused_at_once(options, words):
    with pytest.raises(ValueError, match=words):
        invalid_nodes(**options)


def test_the_public_names():
    assert strategies.__all__ == ["NodeCase", "invalid_nodes", "valid_nodes"]
