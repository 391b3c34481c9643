"""Empty inputs on which a kernel of onnxruntime ends or hangs the process. Each gets a result, or a failed run."""

from collections.abc import Sequence

from builder._ir.array.core import op
from builder._ir.node import Node
from builder._ir.value import Value
from builder._ops.assertions import refuse_if_known, runtime_assert
from builder._ops.common import size_value
from builder._ops.decompositions import decompose
from builder._ops.versions import Rewritten
from builder._ops.workarounds.registry import emit_again, workaround


def _may_be_empty(x: Value, first_axis: int = 0) -> bool:
    return x.shape is None or not all(isinstance(size, int) and size for size in x.shape[first_axis:])


def _assert_positive(node: Node, index: int, count: Value, problem: str) -> Sequence[Value]:
    """The node, with an assertion on its input `index` that `count` is positive."""
    x, wrong = node.inputs[index], size_value(node.y, 1) > size_value(node.y, count)
    assert x is not None
    refuse_if_known(wrong, problem)
    return emit_again(node, [*node.inputs[:index], runtime_assert(wrong, problem, x), *node.inputs[index + 1 :]])


def _assert_nonempty(node: Node, index: int, first_axis: int) -> Rewritten:
    """The node, which fails if its input `index` has an empty axis from `first_axis` on."""
    x, name = node.operands[index], node.schema.input(index).name
    if not _may_be_empty(x, first_axis):
        return None
    sizes = "spatial sizes" if first_axis else "sizes"
    problem = f"{node.op} cannot run on an empty {name}. Give {name} {sizes} of 1 or more."
    return _assert_positive(node, index, op("ReduceProd", op("Shape", x)[first_axis:], keepdims=0), problem)


@workaround("Conv", if_imported=False)
def _empty_kernel(node: Node) -> Rewritten:
    return None if node.attr("kernel_shape") else _assert_nonempty(node, 1, 2)


@workaround("ConvInteger", "QLinearConv", if_imported=False)
def _empty_quantized_weight(node: Node) -> Rewritten:
    return _assert_nonempty(node, 3 if node.op == "QLinearConv" else 1, 0)


@workaround("ConvTranspose", if_imported=False)
def _empty_volume(node: Node) -> Rewritten:
    """Only the kernel for three or more spatial axes is at fault."""
    flat = any(each.shape is not None and each.ndim < 5 for each in node.operands[:2])
    return None if flat else _assert_nonempty(node, 0, 2)


@workaround("InstanceNormalization", "RoiAlign", if_imported=False)
def _empty_image(node: Node) -> Rewritten:
    return _assert_nonempty(node, 0, 2)


@workaround("GRU", "LSTM", if_imported=False)
def _empty_sequence(node: Node) -> Rewritten:
    if not _may_be_empty(node.x):
        return None
    problem = f"the input of this {node.op} is empty. Give it at least one sequence, one step and one feature."
    return emit_again(node, [runtime_assert(op("Size", node.x) == 0, problem, node.x), *node.inputs[1:]])


@workaround("Einsum")
def _empty_diagonal(node: Node) -> Rewritten:
    terms = node.attr("equation").replace(".", "").replace(" ", "").partition("->")[0].split(",")
    if any(len(set(term)) < len(term) and _may_be_empty(x) for term, x in zip(terms, node.operands, strict=True)):
        return decompose(node)
    return None


@workaround("STFT", if_imported=False)
def _empty_frame(node: Node) -> Rewritten:
    """Checks a frame length that is known only at run time. The verifier refuses a fixed length of 0."""
    window, length = node.input(2), node.input(3)
    if length is None and window is not None and _may_be_empty(window):
        length = op("Size", window)
    if length is None or length._type.numbers:
        return None
    problem = "the frames of an STFT are empty. Give a window, or a frame_length, of 1 or more samples."
    return _assert_positive(node, 1, length, problem)


@workaround("Unique", if_imported=False)
def _empty_slices(node: Node) -> Rewritten:
    x, axis = node.x, node.attr("axis")
    if axis is None or not _may_be_empty(x) or (x.shape is not None and x.ndim == 1):
        return None
    count = op("Size", x) + (x.length(axis) == 0).astype("int64")
    problem = f"Unique compares slices along axis {axis} that are empty. Give the other axes sizes of 1 or more."
    return _assert_positive(node, 0, count, problem)
