"""Valid nodes on which onnx's inference fails. Runtimes that run it refuse them, or fold a Shape to its false sizes."""

from builder._ir.array.core import op
from builder._ir.node import Node
from builder._ir.value import Value
from builder._ops.decompositions import decompose
from builder._ops.versions import Rewritten
from builder._ops.workarounds.registry import emit_again, workaround


@workaround("MeanVarianceNormalization")
def _default_axes(node: Node) -> Rewritten:
    """The function body is expanded without the defaults of the attributes."""
    return None if "axes" in node.attrs else emit_again(node, node.inputs, axes=node.attr("axes"))


@workaround("Attention")
def _open_sizes(node: Node) -> Rewritten:
    """An open size counts as 0 in the number of keys that the scores have, and in the width of a result of rank 3."""
    values, keys = node.operands[2], [x for x in (node.input(1), node.input(4)) if x is not None]
    if len(node.outputs) > 3 and not all(_is_declared(x, -2) for x in keys):
        return decompose(node)
    if values.shape is None or values.ndim != 3 or _is_declared(values, -1):
        return None
    if not isinstance(width := values.shape[-1], int) or not width:
        return decompose(node)
    return emit_again(node, [*node.inputs[:2], op("Reshape", values, [0, 0, width]), *node.inputs[3:]])


def _is_declared(x: Value, axis: int) -> bool:
    """Whether the file itself will state this size. onnx infers fewer sizes than we do."""
    return x._node is None and x.shape is not None and isinstance(x.shape[axis], int)


@workaround("Einsum")
def _stretched_letter(node: Node) -> Rewritten:
    """A letter takes the size of its first axis, even a 1 that a later operand stretches. Such an axis is dropped."""
    left, arrow, output = node.attr("equation").replace(" ", "").partition("->")
    if not arrow:  # a letter that two operands share is then summed over
        return None
    terms, operands = left.split(","), node.operands
    for letter in filter(str.isalpha, output):
        places = [(index, _axis(term, letter)) for index, term in enumerate(terms) if letter in term]
        ones = [(index, axis) for index, axis in places if (shape := operands[index].shape) and shape[axis] == 1]
        for index, _ in ones if places[0] in ones and len(ones) < len(places) else ():
            while letter in terms[index]:
                operands[index] = op("Squeeze", operands[index], [_axis(terms[index], letter)])
                terms[index] = terms[index].replace(letter, "", 1)
    return None if terms == left.split(",") else emit_again(node, operands, equation=f"{','.join(terms)}->{output}")


def _axis(term: str, letter: str) -> int:
    """The first axis with this letter. One after an ellipsis counts from the end."""
    position = term.index(letter)
    return position - len(term) if "..." in term[:position] else position
