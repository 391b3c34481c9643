"""Hypothesis strategies for convolutions, pools and Pad. They need `pip install hypothesis`."""

from collections.abc import Iterable
from typing import Any

from hypothesis import strategies as st

from verify._attributes import suggestion
from verify._schemas import NEWEST_OPSET, find_schema
from verify._site import opsets_where
from verify._strategies.case import NodeCase
from verify._strategies.invalid import draw_invalid, rules_for
from verify._strategies.valid import DRAWERS, draw_valid

__all__ = ["NodeCase", "invalid_nodes", "valid_nodes"]


def valid_nodes(
    op: str | Iterable[str] | None = None, *, opset: int | Iterable[int] | None = None
) -> st.SearchStrategy[NodeCase]:
    """Small nodes that the spec allows, and that run wherever onnxruntime has their op.

    Args:
        op: One op or several. The default is every convolution and pool, Col2Im and Pad.
        opset: One opset or several. The default is every opset that has the op.

    Returns:
        A Hypothesis strategy of `NodeCase`s.

    Raises:
        ValueError: An op has no strategy, or is in none of the opsets.
    """
    return _valid(_opsets_by_op(op, opset))


def invalid_nodes(
    op: str | Iterable[str] | None = None, *, opset: int | Iterable[int] | None = None, rule: str | None = None
) -> st.SearchStrategy[NodeCase]:
    """Nodes that the spec forbids, each with the `rule` that it breaks.

    Args:
        op: One op or several, as for `valid_nodes`.
        opset: One opset or several, as for `valid_nodes`.
        rule: The identifier of the one rule to break, such as "conv.channels". The default is any.

    Returns:
        A Hypothesis strategy of `NodeCase`s.

    Raises:
        ValueError: An op has no strategy or is in none of the opsets, or no such node is drawn to break `rule`.
    """
    breakable: dict[tuple[str, str], list[int]] = {}
    for name, opsets in _opsets_by_op(op, opset).items():
        for version in opsets:
            for each in rules_for(name, version):
                breakable.setdefault((name, each), []).append(version)
    chosen = {key: opsets for key, opsets in breakable.items() if rule in (None, key[1])}
    if not chosen:
        rules = ", ".join(sorted({each for _, each in breakable}))
        raise ValueError(f"No node of these ops and opsets is drawn to break {rule!r}. Choose one of: {rules}.")
    return _invalid(chosen)


@st.composite
def _valid(draw: st.DrawFn, opsets: dict[str, list[int]]) -> NodeCase:
    op = draw(st.sampled_from(list(opsets)))
    return draw_valid(draw, op, draw(st.sampled_from(opsets[op])))


@st.composite
def _invalid(draw: st.DrawFn, opsets: dict[tuple[str, str], list[int]]) -> NodeCase:
    op, rule = draw(st.sampled_from(list(opsets)))
    return draw_invalid(draw, op, draw(st.sampled_from(opsets[op, rule])), rule)


def _opsets_by_op(op: str | Iterable[str] | None, opset: int | Iterable[int] | None) -> dict[str, list[int]]:
    every = range(1, NEWEST_OPSET + 1)
    ops, opsets = _listed("op", op, DRAWERS), _listed("opset", opset, every)
    for version in opsets:
        if version not in every:
            raise ValueError(f"There is no opset {version!r}. Give ints from 1 to {NEWEST_OPSET}.")
    for name in ops:
        if name not in DRAWERS:
            hint = suggestion(str(name), DRAWERS) or f"Choose from: {', '.join(DRAWERS)}."
            raise ValueError(f"There is no strategy for {name!r}. {hint}")
    found = {name: [int(version) for version in opsets if find_schema(name, int(version))] for name in ops}
    for name in ops:
        if op is not None and not found[name]:
            raise ValueError(f"{name} is not in opset {max(opsets)}. Use {opsets_where(name, lambda _: True)}.")
    return {name: versions for name, versions in found.items() if versions}


def _listed(name: str, given: Any, default: Iterable[Any]) -> list[Any]:
    if given is None:
        return list(default)
    items = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not items:
        raise ValueError(f"{name} is empty. Give one or more, or None for all.")
    return items
