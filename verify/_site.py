"""The node that is being verified, as the checks see it."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from attrs import Factory, define

from verify._findings import Finding, VerifyError
from verify._schemas import NEWEST_OPSET, Schema, find_schema
from verify._sizes import Shape
from verify._types import Type


@define
class Site:
    """One use of an op: its schema, input types and attributes. A check reports through `fail` and `warn`."""

    schema: Schema
    opset: int
    path: str
    inputs: Sequence[Type | None]
    attrs: dict[str, Any]
    outputs: int
    warnings: list[Finding] = Factory(list)

    @property
    def op(self) -> str:
        return self.schema.op

    def attr(self, name: str, default: Any = None) -> Any:
        """The attribute as given, else its default in the schema, else `default`."""
        value = self.schema.attribute(self.attrs, name)
        return default if value is None else value

    def input(self, index: int) -> Type | None:
        return self.inputs[index] if index < len(self.inputs) else None

    def shape(self, index: int) -> Shape | None:
        type_ = self.input(index)
        return type_.shape if type_ else None

    def contents(self, index: int) -> tuple[Any, ...] | None:
        type_ = self.input(index)
        return type_.contents if type_ else None

    def numbers(self, index: int) -> tuple[Any, ...] | None:
        type_ = self.input(index)
        return type_.numbers if type_ else None

    def name(self, index: int) -> str:
        """The ONNX name of an input."""
        port = self.schema.input(index)
        return f"{port.name}[{index - len(self.schema.inputs) + 1}]" if port.variadic else port.name

    def versions(self) -> list[Schema]:
        """This op's schema at each opset that has it."""
        return [schema for opset in range(1, NEWEST_OPSET + 1) if (schema := find_schema(self.op, opset))]

    def opsets_where(self, holds: Callable[[Schema], bool]) -> str | None:
        return opsets_where(self.op, holds)

    def fail(self, rule: str, problem: str, fix: str) -> NoReturn:
        """Raises the VerifyError for a broken `rule`."""
        refuse(self.path, rule, problem, fix)

    def warn(self, rule: str, problem: str, fix: str) -> None:
        """Records a warning, at most once for each `rule`."""
        if all(finding.rule != rule for finding in self.warnings):
            self.warnings.append(Finding("warning", rule, self.path, f"{problem}\n{fix}"))


def refuse(path: str, rule: str, problem: str, fix: str) -> NoReturn:
    message = f"{problem}\n{fix}"
    raise VerifyError(message, [Finding("error", rule, path, message)])


def opsets_where(op: str, holds: Callable[[Schema], bool]) -> str | None:
    """The opsets whose version of `op` has some feature, in words."""
    found = [v for v in range(1, NEWEST_OPSET + 1) if (schema := find_schema(op, v)) and holds(schema)]
    if not found:
        return None
    if found[-1] == NEWEST_OPSET:
        return f"opset {found[0]} or later"
    return f"opset {found[0]}" if len(found) == 1 else f"opsets {found[0]} to {found[-1]}"
