"""For your own tests: a check of gradients, and a Hypothesis strategy for graphs with conditionals."""

from __future__ import annotations

from typing import TYPE_CHECKING

from numpy.typing import DTypeLike

from builder._ir.literals import to_dtype
from builder._util.arguments import check_opset
from builder._util.errors import BuildError
from builder.testing._gradients import check_gradients
from builder.testing._programs import GraphCase

if TYPE_CHECKING:
    from hypothesis.strategies import SearchStrategy

__all__ = ["GraphCase", "check_gradients", "conditional_graphs"]

_MAX_DEPTH = 8


def conditional_graphs(
    *, opset: int = 21, dtype: DTypeLike = "float64", max_depth: int = 3
) -> SearchStrategy[GraphCase]:
    """Returns a Hypothesis strategy for graphs of smooth functions and nested conditionals, each in a new builder.

    It needs Hypothesis, which the extra `testing` installs.

    Args:
        opset: The opset of the builders, from 11.
        dtype: float32 or float64.
        max_depth: How deep conditionals nest, from 1 to 8.

    Raises:
        BuildError: An argument is out of range.

    Example:
        >>> from hypothesis import given, settings
        >>> from builder.testing import conditional_graphs
        >>> @settings(max_examples=2, deadline=None)
        ... @given(conditional_graphs(max_depth=1))
        ... def test_exports(case):
        ...     case.builder.to_onnx({"y": case.y})
        >>> test_exports()
    """
    from builder.testing._strategies import graphs

    if check_opset(opset) < 11:
        raise BuildError(f"At opset {opset} the branches of an If cannot differ in shape. Use opset 11 or later.")
    if (name := to_dtype(dtype).name) not in ("float32", "float64"):
        raise BuildError(f"dtype is {name}. Give float32 or float64.")
    if max_depth not in range(1, _MAX_DEPTH + 1):
        raise BuildError(f"max_depth is {max_depth!r}. Give an int from 1 to {_MAX_DEPTH}.")
    return graphs(opset, name, max_depth)
