"""Valid nodes on which onnx's inference fails. Runtimes that run it refuse them, or fold a Shape to its false sizes."""

from builder._ir.array.core import op
from builder._ir.node import Node
from builder._ops.versions import Rewritten
from builder._ops.workarounds.registry import emit_again, workaround


@workaround("MeanVarianceNormalization")
def _default_axes(node: Node) -> Rewritten:
    """The function body is expanded without the defaults of the attributes."""
    return None if "axes" in node.attrs else emit_again(node, node.inputs, axes=node.attr("axes"))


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
