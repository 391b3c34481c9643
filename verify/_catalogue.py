"""The catalogue of rules. Each is declared beside its check, and the reference in the manual is made from it."""

from collections.abc import Iterable
from typing import Literal

from attrs import frozen


@frozen
class Rule:
    """One fact that should hold of a node or a model. A finding that cites its `name` says that it does not."""

    name: str
    severity: Literal["error", "warning"]
    ops: tuple[str, ...]  # empty if it holds for every op, or for the model
    statement: str
    since: int
    until: int | None  # the last opset, if later ones are free of it


RULES: dict[str, Rule] = {}


def error(name: str, ops: Iterable[str], statement: str, since: int = 1, until: int | None = None) -> None:
    """Declares what the spec demands."""
    _declare(Rule(name, "error", tuple(ops), statement, since, until))


def warning(name: str, ops: Iterable[str], statement: str, since: int = 1, until: int | None = None) -> None:
    """Declares what a legal node needs to run on onnxruntime, and to give one result everywhere."""
    _declare(Rule(name, "warning", tuple(ops), statement, since, until))


def _declare(rule: Rule) -> None:
    assert rule.name not in RULES, f"{rule.name} is declared twice"
    RULES[rule.name] = rule
