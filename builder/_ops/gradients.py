"""The table of gradient rules.

A rule gets a node of opset 21 or later and its output's cotangent. It builds its result from ordinary
ops, so that it can be differentiated in turn, and raises Unsupported for a node that it cannot get right.
"""

from collections.abc import Callable, Sequence
from typing import TypeVar

from builder._ir.node import Node
from builder._ir.value import Value

InputRule = Callable[[Node, Value], Value | None]
AnyInputRule = TypeVar("AnyInputRule", bound=InputRule)
JointRule = Callable[[Node, list[Value | None]], Sequence[Value | None]]

INPUT_RULES: dict[str, dict[int, InputRule]] = {}
JOINT_RULES: dict[str, JointRule] = {}


# Ops with float outputs and no rule, each with the reason. That separates "zero" and "refused" from "forgotten".
ZERO: dict[str, str] = {}
REFUSED: dict[str, str] = {}
PIECEWISE_CONSTANT = "It is piecewise constant."
ONLY_SHAPE = "It reads only its input's shape."
NO_FLOAT_INPUT = "It has no float input."
# Ops whose integer results are quantized numbers, which pass a gradient back as if they were not rounded.
STRAIGHT_THROUGH: set[str] = set()
# For an op that has a gradient: the cases that it refuses or treats specially, for docs/gradient-table.md.
REMARKS: dict[str, str] = {}


def gradient(*ops: str, of: int = 0) -> Callable[[AnyInputRule], AnyInputRule]:
    """Registers the gradient rule for the input `of`. One rule per input means no unneeded gradient is built."""

    def register(rule: AnyInputRule) -> AnyInputRule:
        for op in ops:
            assert of not in INPUT_RULES.setdefault(op, {}), f"two gradient rules for input {of} of {op}"
            INPUT_RULES[op][of] = rule
        return rule

    return register


def joint_gradient(*ops: str) -> Callable[[JointRule], JointRule]:
    """Registers a gradient rule that gets the cotangents of all outputs, and gives those of all inputs."""

    def register(rule: JointRule) -> JointRule:
        JOINT_RULES.update(dict.fromkeys(ops, rule))
        return rule

    return register
