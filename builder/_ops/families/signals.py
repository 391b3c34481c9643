"""DFT, STFT and the window functions. The DFT is linear, so its gradient is its adjoint."""

import math

from builder._ir.array.core import op
from builder._ir.node import Node
from builder._ir.value import Value
from builder._ops.assertions import checked_zero
from builder._ops.common import ranked, size_value
from builder._ops.decompositions import decomposition
from builder._ops.gradients import NO_FLOAT_INPUT, REMARKS, ZERO, gradient
from builder._ops.versions import Rewritten, down_from, emit_at, known_input, up_to
from verify._exports import FLOAT32, INT64

_WRONG_BINS = (
    "Implementations disagree on an inverse one-sided DFT that does not get dft_length // 2 + 1 bins. "
    "Slice or pad its input to that many."
)
# The weights of cos(0), cos(x) and cos(2x).
_COSINE_WEIGHTS = {
    "HannWindow": (0.5, -0.5),
    "HammingWindow": (25 / 46, -21 / 46),
    "BlackmanWindow": (0.42, -0.5, 0.08),
}


# Gradients


REMARKS["DFT"] = "An inverse one-sided transform is refused unless it gets `dft_length // 2 + 1` bins."


@gradient("DFT")
def transform(node: Node, g: Value) -> Value:
    x, inverse, onesided = node.x, node.attr("inverse"), node.attr("onesided")
    axis = size_value(x, -2 if node.input(2) is None else node.input(2))
    given = _length(x, axis)
    length = size_value(x, node.input(1)) if node.input(1) is not None else _length(g if inverse else x, axis)
    if not inverse:  # a one-sided cotangent is padded with zeros to the full length
        back = op("DFT", g, length, axis, inverse=1) * length.astype(g.dtype)
    else:
        back = op("DFT", g, None, axis, onesided=onesided) / length.astype(g.dtype)
    if inverse and onesided:
        # Each bin but the first and a middle one stands for its mirror image too.
        end, surplus = op("Div", length + 1, 2), given - (op("Div", length, 2) + 1)
        if node.input(1) is not None:
            end = end + checked_zero(surplus * surplus > 0, _WRONG_BINS)
        return back + op("Pad", op("Slice", back, [1], [end], [axis]), [1, given - end], None, [axis])
    # The signal was cut or padded to the length, and a real one has no imaginary part.
    back = op("Slice", back, [0, 0], [given, x.length(-1)], [axis, -1])
    return back if node.input(1) is None else op("Pad", back, [0, op("Max", given - length, 0)], None, [axis])


def _length(x: Value, axis: Value) -> Value:
    return op("Gather", op("Shape", x), axis)


ZERO["MelWeightMatrix"] = "It rounds its frequencies to bins, so it is piecewise constant."
ZERO.update(dict.fromkeys(["BlackmanWindow", "HammingWindow", "HannWindow"], NO_FLOAT_INPUT))


# Decompositions


@decomposition("STFT")
def _short_time_transform(node: Node) -> Value:
    signal, window, given = ranked(node.x, 3), node.input(2), node.input(3)
    signal = signal.unsqueeze(2) if signal.ndim == 2 else signal  # onnxruntime takes a real signal so too
    total = signal.length(1)
    length = size_value(signal, given) if given is not None else total if window is None else window.length(0)
    starts = op("Range", 0, total - length + 1, size_value(signal, node.operands[1]))
    frames = op("Gather", signal, starts.unsqueeze(1) + op("Range", 0, length, 1), axis=1)
    frames = frames if window is None else frames * window.unsqueeze(1)
    return op("DFT", frames, None, 2, onesided=node.attr("onesided"))


# Versions


@up_to(20, "DFT")
def axis_to_input(node: Node) -> Rewritten:
    return emit_at(20, node, [node.x, node.input(1), node.attr("axis")], axis=None)


@down_from(20, "DFT")
def axis_to_attribute(node: Node) -> Rewritten:
    (axis,) = known_input(node, 2) or [-2]
    return emit_at(19, node, node.inputs[:2], axis=axis)


@up_to(29, "HammingWindow")
def state_the_old_weights(node: Node) -> Rewritten:
    alpha, beta = map(abs, _COSINE_WEIGHTS[node.op])
    return emit_at(29, node, node.inputs, alpha=alpha, beta=beta)


@down_from(29, "HammingWindow")
@down_from(17, *_COSINE_WEIGHTS)
def sum_cosines(node: Node) -> Rewritten:
    weights = _COSINE_WEIGHTS[node.op] if node.attr("alpha") is None else (node.attr("alpha"), -node.attr("beta"))
    size = node.x.astype(INT64).reshape([])
    period = (size if node.attr("periodic") else size - 1).astype(FLOAT32)
    angles = op("Range", 0, size, 1).astype(FLOAT32) * (math.tau / period)
    terms = [weight * (angles * multiple).cos() for multiple, weight in enumerate(weights) if multiple]
    return [op("Cast", sum(terms, weights[0]), to=node.attr("output_datatype"))]
