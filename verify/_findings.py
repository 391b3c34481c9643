"""What a verifier reports."""

from collections.abc import Iterable
from textwrap import indent
from typing import Literal

from attrs import frozen


@frozen
class Finding:
    """One fault of one node.

    An error is a node that the spec forbids at its opset. A warning is a legal node that onnxruntime
    refuses, or on which implementations disagree.

    Attributes:
        severity: "error" or "warning".
        rule: The identifier of the broken rule, such as "conv.channels". docs/rules.md lists them all.
        node: Where the fault is: the node's path through subgraphs and calls, or a place such as "input x".
        message: What is wrong, and on the next line how to fix it.
    """

    severity: Literal["error", "warning"]
    rule: str
    node: str
    message: str


class VerifyError(ValueError):
    """A node that the ONNX spec forbids. `findings` lists what is wrong with it."""

    def __init__(self, message: str, findings: Iterable[Finding] = ()) -> None:
        super().__init__(message)
        self.findings = list(findings)


class ModelFileError(ValueError):
    """A model's file, or one of its data files, cannot be read. The message is one line."""


class PortabilityWarning(UserWarning):
    """A legal node that onnxruntime refuses, or on which implementations disagree."""


def report(heading: str, finding: Finding) -> str:
    return f"{heading} [{finding.rule}]\n{indent(finding.message, '  ')}"
