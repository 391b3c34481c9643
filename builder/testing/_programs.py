"""Programs of nested conditionals, and their graphs.

A program is a list of statements, each of which adds values to those in scope. An operand counts back from the
newest of them, and wraps around, so every program is valid and stays so as it shrinks.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal, TypeAlias

import numpy as np
from attrs import frozen

from builder._api.builder import Builder
from builder._api.conditional import Conditional
from builder._ir.value import Value
from verify._exports import Array

# The keys are templates of Python source. `lib` is NumPy or the class Value.
FUNCTIONS: dict[str, Callable[[Any, Any, Any], Any]] = {
    "{0} + {1}": lambda a, b, lib: a + b,
    "{0} * {1}": lambda a, b, lib: a * b,
    "{0}.sin() - {1}": lambda a, b, lib: lib.sin(a) - b,
    "{0} / (1 + {1} * {1})": lambda a, b, lib: a / (1 + b * b),
    "{0}.mean() * {1}.cos()": lambda a, b, lib: a.mean() * lib.cos(b),
    "{0}.ravel()[:1] * 2": lambda a, b, lib: a.ravel()[:1] * 2,
}
_START = {"x": [[0.3, -0.8, 0.5], [-0.2, 0.9, -0.6]], "v": [0.7, -0.4, 0.1], "w": 0.35}


@frozen
class Compute:
    function: str
    left: int
    right: int


@frozen
class Condition:
    source: Literal["data", "feed", "constant", "state"]
    operand: int  # whose sum is compared, for "data"
    holds: bool


@frozen
class Block:
    condition: Condition | None
    body: Sequence[Statement]
    yields: Sequence[int | float]  # operands, and floats for constants


@frozen
class IfStatement:
    blocks: Sequence[Block]
    lazy: bool


Statement: TypeAlias = Compute | IfStatement


@frozen(eq=False, repr=False, kw_only=True)
class GraphCase:
    """A graph that `conditional_graphs` drew. Its repr is the Python that builds it.

    Attributes:
        builder: A new builder that holds the graph.
        xs: Two inputs and a param.
        y: The sum of all elements of `values`.
        values: The results outside any branch.
        expected: What NumPy computes for `values`.
        feeds: An array for each input. No condition is close to changing at these.
    """

    builder: Builder
    xs: tuple[Value, ...]
    y: Value
    values: tuple[Value, ...]
    expected: tuple[Array, ...]
    feeds: dict[str, Array]
    _source: str

    def __repr__(self) -> str:
        return self._source

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """Hypothesis would otherwise print the fields."""
        for line in self._source.splitlines():
            printer.break_()
            printer.text(line)


@frozen
class _Variable:
    name: str
    value: Value
    array: Array


def build(program: Sequence[Statement], opset: int, dtype: str, symbolic: bool) -> GraphCase:
    script = _Script(opset, dtype)
    leaves = [script.leaf(name, np.array(numbers, dtype), symbolic) for name, numbers in _START.items()]
    results = script.run(program, leaves, "")[len(leaves) :]
    script.lines.append(f"y = {' + '.join(f'{result.name}.sum()' for result in results)}")
    script.lines.append(f"feeds = { {name: array.tolist() for name, array in script.feeds.items()} }")
    sums = [result.value.sum() for result in results]
    return GraphCase(
        builder=script.b,
        xs=tuple(leaf.value for leaf in leaves),
        y=sum(sums[1:], sums[0]),
        values=tuple(result.value for result in results),
        expected=tuple(result.array for result in results),
        feeds=script.feeds,
        source="\n".join(script.lines),
    )


class _Script:
    """Runs a program three ways at once: it builds the graph, computes with NumPy, and writes Python source."""

    def __init__(self, opset: int, dtype: str) -> None:
        self.b, self.dtype = Builder(opset=opset), dtype
        self.feeds: dict[str, Array] = {}
        self.lines = [f"b = Builder(opset={opset})"]
        self._numbers = itertools.count()

    def leaf(self, name: str, array: Array, symbolic: bool) -> _Variable:
        if not array.ndim:
            self.lines.append(f"{name} = b.param({name!r}, {array!s}, {self.dtype!r})")
            return _Variable(name, self.b.param(name, array), array)
        shape = [f"{name}{axis}" if symbolic else size for axis, size in enumerate(array.shape)]
        self.feeds[name] = array
        self.lines.append(f"{name} = b.input({name!r}, {self.dtype!r}, {shape})")
        return _Variable(name, self.b.input(name, self.dtype, shape), array)

    def run(self, program: Sequence[Statement], outer: Sequence[_Variable], indent: str) -> list[_Variable]:
        scope = list(outer)
        for statement in program:
            if isinstance(statement, Compute):
                scope.append(self._compute(statement, scope, indent))
            else:
                scope += self._choose(statement, scope, indent)
        return scope

    def _fresh(self, stem: str) -> str:
        return f"{stem}{next(self._numbers)}"

    def _pick(self, scope: Sequence[_Variable], operand: int | float) -> _Variable:
        if isinstance(operand, int):
            return scope[-1 - operand % len(scope)]
        array = np.array(operand, self.dtype)
        return _Variable(f"b.constant({operand}, {self.dtype!r})", self.b.constant(array), array)

    def _compute(self, statement: Compute, scope: Sequence[_Variable], indent: str) -> _Variable:
        a, b = self._pick(scope, statement.left), self._pick(scope, statement.right)
        name, function = self._fresh("t"), FUNCTIONS[statement.function]
        self.lines.append(f"{indent}{name} = {statement.function.format(a.name, b.name)}")
        return _Variable(name, function(a.value, b.value, Value), np.asarray(function(a.array, b.array, np)))

    def _choose(self, choice: IfStatement, scope: Sequence[_Variable], indent: str) -> list[_Variable]:
        name = self._fresh("cond")
        cond: Conditional | None = None
        taken: list[_Variable] = []
        for block in choice.blocks:
            if block.condition is None:
                assert cond
                opening, opened = f"{name}.else_()", cond.else_()
            else:
                source, test = self._test(block.condition, scope)
                if cond is None:
                    opening, opened = f"b.if_({source}) as {name}", self.b.if_(test())
                else:
                    opening = f"{name}.elif_({'lambda: ' * choice.lazy}{source})"
                    opened = cond.elif_(test if choice.lazy else test())
            self.lines.append(f"{indent}with {opening}:")
            with opened as cond:
                inner = self.run(block.body, scope, indent + "    ")
                results = [self._pick(inner, operand) for operand in block.yields]
                cond.yield_(*(result.value for result in results))
            self.lines.append(f"{indent}    {name}.yield_({', '.join(result.name for result in results)})")
            if not taken and (block.condition is None or block.condition.holds):
                taken = results
        assert cond
        merged = [_Variable(self._fresh("t"), v, t.array) for v, t in zip(cond.results(), taken, strict=True)]
        self.lines.append(f"{indent}[{', '.join(result.name for result in merged)}] = {name}.results()")
        return merged

    def _test(self, condition: Condition, scope: Sequence[_Variable]) -> tuple[str, Callable[[], Value]]:
        """The source of a condition, and a function that builds it."""
        b, holds = self.b, condition.holds
        if condition.source == "constant":
            return f"b.constant({holds})", partial(b.constant, holds)
        if condition.source == "data":
            # The threshold is set after the fact, well away from the sum: a jump has no derivative.
            operand = self._pick(scope, condition.operand)
            total = float(operand.array.sum())
            threshold = round(total + (-1 if holds else 1) * (1 + abs(total) / 2), 1)
            return f"{operand.name}.sum() > {threshold}", lambda: operand.value.sum() > threshold
        name = self._fresh(condition.source)
        if condition.source == "state":  # which an export freezes
            return f"b.state({name!r}, {float(holds)}) > 0.5", lambda: b.state(name, float(holds)) > 0.5
        self.feeds[name] = np.array(holds)
        return f"b.input({name!r}, 'bool', [])", partial(b.input, name, "bool", [])
