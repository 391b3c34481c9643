"""Registers the decomposition of a foreign op, which gives the op its types, its gradient and its standard form.

The node itself is run and exported as it was imported. The decomposition's signature says what it covers. Its
positional parameters are the op's inputs, and its keyword-only ones are the attributes, with their defaults:

    @contrib("QuickGelu")
    def quick_gelu(x: Value, *, alpha: float = 1.702) -> Value:
        return x * (x * alpha).sigmoid()

It returns the op's outputs, and raises Unsupported for a case that it does not cover. A node with any other input,
attribute or output is refused for it. It runs for each imported node, so it must not compute on the arrays of weights.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import onnx
from attrs import frozen

from builder._ir.foreign import UNKNOWN, qualified
from builder._ir.node import Node
from builder._ir.value import Value
from builder._ops.decompositions import decomposition
from builder._ops.versions import Unsupported
from builder._util.errors import BuildError
from verify import VerifyError

Function = Callable[..., Value | Sequence[Value | None]]  # None stands for an output that is not covered
AnyFunction = TypeVar("AnyFunction", bound=Function)


@frozen
class ContribOp:
    """A decomposition, with the options of `contrib`."""

    function: Function
    signature: inspect.Signature
    typed_by: int | None
    keep_kernel: bool

    def decompose(self, node: Node) -> Sequence[Value]:
        """The outputs of `node`, computed by standard ops. Raises Unsupported if the node is not covered."""
        inputs, attrs = self._inputs(node), self._attributes(node)
        try:
            results = self.function(*inputs, **attrs)
        except VerifyError as error:
            problem = error.findings[0].message.partition("\n")[0]
            raise Unsupported(f"Its inputs and attributes do not fit together. {problem}") from None
        except BuildError as error:
            raise Unsupported(str(error).removeprefix(f"{node.y._graph.origin()}: ")) from None
        given = dict(enumerate([results] if isinstance(results, Value) else results))
        outputs = []
        for index, y in enumerate(node.outputs):
            if (result := given.get(index)) is None and y.name:
                raise Unsupported(f"Its output {index} is not supported.")
            outputs.append(node.x if result is None else result)  # nothing reads an output without a name
        return outputs

    def _inputs(self, node: Node) -> list[Value | None]:
        ports = [port for port in self.signature.parameters.values() if port.kind is not port.KEYWORD_ONLY]
        if any(x.dtype is UNKNOWN for x in node.operands):
            raise Unsupported("An input has no known dtype. Declare it in the model's value_info.")
        for index, port in enumerate(ports):
            if port.kind is port.VAR_POSITIONAL:
                return list(node.inputs)
            if port.default is port.empty and node.input(index) is None:
                raise Unsupported(f"Its input {port.name} is missing.")
        if extra := [index for index in range(len(ports), len(node.inputs)) if node.inputs[index] is not None]:
            raise Unsupported(f"Its input {extra[0]} is not supported.")
        return list(node.inputs[: len(ports)])

    def _attributes(self, node: Node) -> dict[str, Any]:
        assert node.source
        attrs = {attribute.name: _plain(attribute) for attribute in node.source.attribute}
        covered = {name: port for name, port in self.signature.parameters.items() if port.kind is port.KEYWORD_ONLY}
        if extra := sorted(attrs.keys() - covered.keys()):
            raise Unsupported(f"Its attribute {extra[0]!r:.80} is not supported.")
        if missing := [name for name, port in covered.items() if port.default is port.empty and name not in attrs]:
            raise Unsupported(f"Its attribute {missing[0]} is missing.")
        return attrs


CONTRIB_OPS: dict[str, ContribOp] = {}  # by the qualified name, which is a foreign node's `op`


def contrib(
    *ops: str, domain: str = "com.microsoft", typed_by: int | None = None, keep_kernel: bool = False
) -> Callable[[AnyFunction], AnyFunction]:
    """Registers a function as the decomposition of `ops`.

    Args:
        ops: The names of the ops.
        domain: Their domain.
        typed_by: The input whose dtype the first output has. It gives a type to a node that is not covered.
        keep_kernel: Whether the forward pass of a training step runs the node. Otherwise it runs the decomposition,
            whose intermediate results the backward pass then reads.
    """

    def register(function: AnyFunction) -> AnyFunction:
        entry = ContribOp(function, inspect.signature(function), typed_by, keep_kernel)
        names = [qualified(domain, op) for op in ops]
        decomposition(*names)(entry.decompose)
        CONTRIB_OPS.update(dict.fromkeys(names, entry))
        return function

    return register


def contrib_op(node: Node) -> ContribOp | None:
    """The entry for a node's op. A local function of the same name has none."""
    return None if node.inline else CONTRIB_OPS.get(node.op)


def _plain(attribute: onnx.AttributeProto) -> Any:
    """The value of an attribute, with text as str."""
    if attribute.type == attribute.STRING:
        return attribute.s.decode(errors="replace")
    if attribute.type == attribute.STRINGS:
        return [text.decode(errors="replace") for text in attribute.strings]
    return onnx.helper.get_attribute_value(attribute)
