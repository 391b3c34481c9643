"""RNN, GRU and LSTM."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from attrs import frozen

from builder._ir import loops
from builder._ir.array import core, shapes
from builder._ir.array.core import op, widened
from builder._ir.array.elementwise import where
from builder._ir.dim import size_of
from builder._ir.node import Node
from builder._ir.value import Value
from builder._ops.assertions import checked_zero, runtime_assert
from builder._ops.common import ranked
from builder._ops.decompositions import decomposition
from builder._ops.families.recurrent_activations import Activation, activations
from builder._ops.gradients import REMARKS
from builder._ops.versions import Rewritten, down_from, emit_at, refuse_across
from verify._exports import Type

_GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
_BATCHED_INPUTS = (0, 5, 6)  # X and the initial states

# What to scan over, and the function from one step's rows and the states to the next states and the gates.
_Cell = tuple[Sequence[Value], Callable[..., loops.BodyResults]]


# Decompositions
#
# A cell does only what depends on the state. The loop collects the gates, so that its backward pass reads them and
# repeats no product.


@frozen(eq=False)
class _Direction:
    """The inputs and settings of one direction of a node."""

    node: Node
    backward: bool
    functions: list[Activation]
    hidden: Any
    x: Value
    w: Value
    r: Value
    bias: Value | None
    peepholes: Value | None
    starts: list[Value]

    def ordered(self, x: Value) -> Value:
        """`x`, reversed in time if this direction runs backward."""
        return core.shaped_like(shapes.flip(x), x) if self.backward else x

    def split(self, x: Value, *gates: int, axis: int = -1) -> Sequence[Value]:
        return x._graph.emit("Split", [x, [count * self.hidden for count in gates]], {"axis": axis}, len(gates))

    def biases(self, *gates: int) -> Sequence[Value | None]:
        """The biases of W and then those of R, each in parts of so many gates."""
        return [None] * 2 * len(gates) if self.bias is None else self.split(self.bias, *gates, *gates)

    def projected(self, weights: Value, bias: Value | None, other_bias: Value | None = None) -> Value:
        """The input's share of some gates, at all steps in the order in which they run."""
        total = bias if bias is None or other_bias is None else bias + other_bias
        y = _affine(self.ordered(self.x).flatten(2), weights, total)
        return y.reshape([*core.dims(self.x)[:2], core.dims(weights)[0]])

    def clipped(self, x: Value) -> Value:
        limit = self.node.attr("clip")
        return x if limit is None else x.clip(-limit, limit)


def _affine(h: Value, weights: Value, addend: Value | None) -> Value:
    return op("Gemm", h, weights, addend, transB=1)


def _rnn_cell(direction: _Direction) -> _Cell:
    (f,) = direction.functions

    def step(row: Value, h: Value) -> loops.BodyResults:
        new = f(direction.clipped(_affine(h, direction.r, row)))
        return [new], [new]

    return [direction.projected(direction.w, *direction.biases(1))], step


def _gru_cell(direction: _Direction) -> _Cell:
    f, g = direction.functions
    w_gates_bias, w_new_bias, r_gates_bias, r_new_bias = direction.biases(2, 1)
    linear_first = direction.node.attr("linear_before_reset")
    r_gates, r_new = direction.split(direction.r, 2, 1, axis=0)
    w_gates, w_new = direction.split(direction.w, 2, 1, axis=0)

    def step(gates_row: Value, new_row: Value, h: Value) -> loops.BodyResults:
        update, reset = (f(direction.clipped(x)) for x in direction.split(_affine(h, r_gates, gates_row), 1, 1))
        product = _affine(h, r_new, r_new_bias) if linear_first else _affine(reset * h, r_new, new_row)
        new = g(direction.clipped(new_row + reset * product if linear_first else product))
        return [new + update * (h - new)], [update, reset, product, new]

    x_gates = direction.projected(w_gates, w_gates_bias, r_gates_bias)
    return [x_gates, direction.projected(w_new, w_new_bias, None if linear_first else r_new_bias)], step


def _lstm_cell(direction: _Direction) -> _Cell:
    f, g, squash = direction.functions
    peepholes = (
        {}
        if direction.peepholes is None
        else dict(zip("iof", direction.split(direction.peepholes, 1, 1, 1), strict=True))
    )

    def step(row: Value, h: Value, c: Value) -> loops.BodyResults:
        totals = dict(zip("iofc", direction.split(_affine(h, direction.r, row), 1, 1, 1, 1), strict=True))

        def gate(name: str, cell: Value) -> Value:
            return f(direction.clipped(totals[name] + peepholes[name] * cell if peepholes else totals[name]))

        admitted = gate("i", c)
        kept = 1 - admitted if direction.node.attr("input_forget") else gate("f", c)
        new = g(direction.clipped(totals["c"]))
        c = kept * c + admitted * new
        shown, squashed = gate("o", c), squash(c)
        return [shown * squashed, c], [admitted, kept, new, shown, squashed]

    return [direction.projected(direction.w, *direction.biases(4))], step


_CELLS = {"RNN": _rnn_cell, "GRU": _gru_cell, "LSTM": _lstm_cell}


_GATED_REMARK = (
    "A sequence of length 0 gives zero states, as in onnxruntime. Affine, ScaledTanh and ThresholdedRelu need their "
    "`activation_alpha` and `activation_beta` stated."
)
REMARKS["GRU"] = _GATED_REMARK
REMARKS["LSTM"] = (
    f"{_GATED_REMARK} With `clip`, the gradient's run fails if a cell state exceeds it: the spec clips that state "
    "before the last activation, and onnxruntime does not."
)
REMARKS["RNN"] = (
    "A sequence of length 0 gives a zero state, as in onnxruntime. An activation needs its `activation_alpha` and "
    "`activation_beta` stated at the position of its direction, since onnxruntime reads them otherwise than the spec."
)


@decomposition(*_CELLS)
def _recurrent(node: Node) -> Sequence[Value]:
    if node.attr("layout"):
        return _with_time_first(node, node.opset)
    x, lengths = widened(ranked(node.x, 3)), node.input(4)
    steps, batch, _ = core.dims(x)
    valid, started = None, steps > 0
    if lengths is not None:
        lengths = _within(_with_sizes(lengths, [batch]).astype("int64"), steps).unsqueeze(1)
        valid, started = core.arange(x._graph, steps).unsqueeze([1, 2]) < lengths, lengths > 0
        x = where(valid, x, 0)  # the padding may hold NaN
    ys, *finals = zip(*(_run(direction, valid) for direction in _directions(node, x)), strict=True)
    states = [_stacked(final, 0) for final in finals]
    if started is not True:
        # The spec is silent on a sequence of no steps. onnxruntime gives zeros, and not the initial state.
        states = [where(started, state, 0) for state in states]
    return [value.astype(node.x.dtype) for value in (_stacked(ys, 1), *states)]


def _within(lengths: Value, steps: Any) -> Value:
    problem = "A sequence length is negative or exceeds the number of steps. Give lengths from 0 to that number."
    return lengths + checked_zero(((lengths < 0) | (lengths > steps)).sum() > 0, problem)


def _directions(node: Node, x: Value) -> Iterator[_Direction]:
    backwards = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[node.attr("direction")]
    _, batch, features = core.dims(x)
    hidden = node.attr("hidden_size") or core.dims(ranked(node.operands[2], 3))[2]
    rows, state = _GATES[node.op] * hidden, [batch, hidden]
    sizes = {1: [rows, features], 2: [rows, hidden], 3: [2 * rows], 5: state, 6: state, 7: [3 * hidden]}
    parts = {at: _unstacked(given, len(backwards), sizes[at]) for at in sizes if (given := node.input(at)) is not None}
    zeros = _with_sizes(core.full(x._graph, state, 0, x.dtype), state)
    for index, functions in enumerate(activations(node, len(backwards))):
        own = {at: each[index] for at, each in parts.items()}
        starts = [own.get(at, zeros) for at in ((5, 6) if node.op == "LSTM" else (5,))]
        yield _Direction(node, backwards[index], functions, hidden, x, own[1], own[2], own.get(3), own.get(7), starts)


def _run(direction: _Direction, valid: Value | None) -> list[Value]:
    """The hidden state at every step, then the last states. A step that is not `valid` leaves them unchanged."""
    sources, step = _CELLS[direction.node.op](direction)

    def iteration(rows: list[Value], old: list[Value]) -> loops.BodyResults:
        new, gates = step(*rows[: len(sources)], *old)
        if valid is not None:
            new = [where(rows[-1], after, before) for after, before in zip(new, old, strict=True)]
        new = [core.shaped_like(after, before) for after, before in zip(new, old, strict=True)]
        return new, [*new, *gates]

    masks = [] if valid is None else [direction.ordered(valid)]
    finals, stacks = loops.scan([*sources, *masks], direction.starts, iteration)
    states = map(direction.ordered, stacks[: len(finals)])
    y, *cells = (stack if valid is None else where(valid, stack, 0) for stack in states)
    if cells and (limit := direction.node.attr("clip")) is not None:
        one = _one_unless_clipped(cells[0], limit)
        return [value * one for value in (y, *finals)]
    return [y, *finals]


def _one_unless_clipped(cells: Value, limit: float) -> Value:
    """A factor of 1, which fails the run if a cell state exceeds `limit`. As a factor it reaches the gradient too."""
    problem = (
        f"A cell state of this LSTM exceeds clip={limit:g}. The spec clips it before the last activation, and "
        "onnxruntime does not, so the gradient is ambiguous. Raise clip, or leave it out."
    )
    return (checked_zero((abs(cells) > limit).sum() > 0, problem) + 1).astype(cells.dtype)


def _with_sizes(x: Value, sizes: core.Dims) -> Value:
    """`x` under the sizes that the spec demands of it. Its own symbols would not show that the states keep theirs."""
    shape = tuple(map(size_of, sizes))
    if x._type.shape == shape:
        return x
    problem = (
        "A weight, an initial state or the lengths of this recurrent op do not fit its input. "
        "Give them the input's batch size and number of features."
    )
    misfits = (~op("Equal", op("Shape", x), list(sizes))).sum() > 0
    return x._graph.assume(runtime_assert(misfits, problem, x), Type(x.dtype, shape))


def _unstacked(x: Value, count: int, sizes: core.Dims) -> list[Value]:
    x = _with_sizes(widened(x), [count, *sizes])
    return [part.squeeze(0) for part in (x._graph.emit("Split", [x, [1] * count], {}, count) if count > 1 else [x])]


def _stacked(parts: Sequence[Value], axis: int) -> Value:
    first, *rest = (part.unsqueeze(axis) for part in parts)
    return op("Concat", first, *rest, axis=axis) if rest else first


# Versions


def _with_time_first(node: Node, opset: int) -> Sequence[Value]:
    """The results of a node of `layout=1`, from one of the default layout."""
    inputs = [
        op("Transpose", x, perm=[1, 0, 2]) if x is not None and index in _BATCHED_INPUTS else x
        for index, x in enumerate(node.inputs)
    ]
    y, *states = emit_at(opset, node, inputs, layout=None)
    return [op("Transpose", y, perm=[2, 0, 1, 3]), *(op("Transpose", state, perm=[1, 0, 2]) for state in states)]


@down_from(14, "RNN", "GRU", "LSTM")
def recur_without_layout(node: Node) -> Rewritten:
    return _with_time_first(node, 13) if node.attr("layout") else None


refuse_across(7, "RNN", "GRU", "LSTM")
