"""Registers the decomposition of a foreign op, which gives the op its types, its gradient and its standard form.

The node itself is run and exported as it was imported. The decomposition's signature says what it covers. Its
positional parameters are the op's inputs, and its keyword-only ones are the attributes, with their defaults:

    @contrib("QuickGelu")
    def quick_gelu(x: Value, *, alpha: float = 1.702) -> Value:
        return x * (x * alpha).sigmoid()

An optional input is annotated `Value | None`. The function returns the op's outputs, and raises Unsupported for a case
that it does not cover. A node with any other input, attribute or output is refused for it. It runs whenever a node is
imported, so it must not compute on the arrays of weights.
"""

from collections.abc import Callable, Sequence
from inspect import Parameter, Signature, signature
from types import NoneType
from typing import Any, TypeVar, get_args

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
    signature: Signature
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
        except (ArithmeticError, IndexError, TypeError, ValueError) as error:  # nothing has checked the attributes
            raise Unsupported(f"Its inputs and attributes do not fit together: {error}.") from error
        given = dict(enumerate([results] if isinstance(results, Value) else results))
        outputs = []
        for index, y in enumerate(node.outputs):
            if (result := given.get(index)) is None and y.name:
                raise Unsupported(f"Its output {index} is not supported.")
            outputs.append(node.x if result is None else result)  # nothing reads an output without a name
        return outputs

    def _inputs(self, node: Node) -> list[Value | None]:
        if any(x.dtype is UNKNOWN for x in node.operands):
            raise Unsupported("An input has no known dtype. Declare it in the model's value_info.")
        ports = self._parameters(Parameter.POSITIONAL_OR_KEYWORD)
        for index, port in enumerate(ports):
            if node.input(index) is None and NoneType not in get_args(port.annotation):
                raise Unsupported(f"Its input {index}, {port.name}, is missing.")
        inputs, rest = [node.input(index) for index in range(len(ports))], node.inputs[len(ports) :]
        if self._parameters(Parameter.VAR_POSITIONAL):
            return [*inputs, *rest]
        if extra := [index for index, x in enumerate(rest, len(ports)) if x is not None]:
            raise Unsupported(f"Its input {extra[0]} is not supported.")
        return inputs

    def _attributes(self, node: Node) -> dict[str, Any]:
        assert node.source
        attrs = {attribute.name: _plain(attribute) for attribute in node.source.attribute}
        covered = self._parameters(Parameter.KEYWORD_ONLY)
        extra = attrs.keys() - {port.name for port in covered}
        if extra and not self._parameters(Parameter.VAR_KEYWORD):
            raise Unsupported(f"Its attribute {min(extra)!r:.80} is not supported.")
        if missing := [port.name for port in covered if port.default is port.empty and port.name not in attrs]:
            raise Unsupported(f"Its attribute {missing[0]} is missing.")
        return attrs

    def _parameters(self, kind: object) -> list[Parameter]:
        return [parameter for parameter in self.signature.parameters.values() if parameter.kind is kind]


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
        entry = ContribOp(function, signature(function, eval_str=True), typed_by, keep_kernel)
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
