"""`builder.summary`."""

from collections.abc import Iterator, Sequence
from decimal import Decimal

from attrs import frozen

from builder._inspect.amounts import Amount, elements, total
from builder._inspect.flops import Flops
from builder._inspect.memory import Liveness, Peak, nbytes
from builder._inspect.pinning import known_branch, pin
from builder._inspect.subject import Inspectable, Subject, layers_of, name_of, ops_of, result_of, subject_of
from builder._ir.declared import InputShapes
from builder._ir.loops import trip_count
from builder._ir.node import Frame, Node
from builder._ir.value import Value
from builder._util.table import clipped, table


@frozen(repr=False)
class Summary:
    """The result of `summary`. It prints as a table of layers, followed by these totals.

    Attributes:
        weights: The number of elements in all weights, quantized ones included.
        flops: The floating-point operations of one run, with two for a multiply-add. None if a size or the cost of
            an op is unknown.
        peak_bytes: An estimate of the most memory in use at once: weights, inputs and computed values. None if a size
            is unknown.
    """

    weights: int
    flops: int | None
    peak_bytes: int | None
    _text: str

    def __repr__(self) -> str:
        return self._text


def summary(subject: Inspectable, input_shapes: InputShapes | None = None) -> Summary:
    """The layers, weights, FLOPs and peak memory of a model, a file, some values, or a Trainer's step. Runs nothing.

    Args:
        subject: A ModelProto, a path, an imported Builder, a Trainer, or values (one, a list or a dict).
        input_shapes: Sizes to assume for inputs, as in `{"x": [1, 3, 32, 32]}`. None leaves a size as declared.

    Returns:
        A `Summary`, which prints as a table and has the totals as attributes.

    Raises:
        BuildError: `subject` is none of these, or `input_shapes` does not fit the inputs.
        verify.ModelFileError: The file cannot be read.
        verify.VerifyError: The model is invalid.

    Example:
        >>> from builder import Builder, nn, summary
        >>> b = Builder()
        >>> y = nn.Linear(2)(b.input("x", "float32", ["N", 3]))
        >>> totals = summary(y, {"x": [10, 3]})
        >>> totals.weights, totals.flops
        (8, 120)
    """
    copy = subject_of(subject)
    if input_shapes is not None:
        pin(copy, input_shapes)
    root, leaves = copy.graph.root, copy.live.leaves
    inputs = [leaf for leaf in leaves if leaf._kind == "input"]
    weights, flops = sum(map(_weights, leaves)), Flops(copy.live)
    peak = Liveness(copy.live).peak(root, copy.outputs)
    stored, fed = (sum(nbytes(x) or 0 for x in leaves if (x._kind == "input") is side) for side in (False, True))
    unsized = [x for x in leaves if nbytes(x) is None] + peak.unsized

    rows = [("Layer", "Ops", "Output", "Weights", "FLOPs"), *((x.name, "input", str(x._type), "", "") for x in inputs)]
    rows += _Rows(copy, flops).of(root)
    lines = [f"Weights: {weights:,}", f"FLOPs: {flops.of_frame(root)}"]
    if open_ := [x.name for x in inputs if not isinstance(elements(x), int)]:
        lines.append(f"Peak memory: unknown until the sizes of {clipped(', '.join(open_))} are pinned")
    else:
        lines += _memory(stored, fed, peak, unsized)
    text = "\n".join([table(rows, left=3), "", *lines])
    return Summary(weights, flops.of_frame(root).exact, None if unsized else stored + fed + peak.bytes, text)


def _memory(stored: int, fed: int, peak: Peak, unsized: Sequence[Value]) -> Iterator[str]:
    yield f"Peak memory: {'at least ' * bool(unsized)}{_bytes(stored + fed + peak.bytes)}"
    yield f"  weights, state and constants: {_bytes(stored)}"
    yield f"  inputs: {_bytes(fed)}"
    place = peak.at and f", in {peak.at.origin.phase} {clipped(str(peak.at), 120)}"
    yield f"  computed values: {_bytes(peak.bytes)}{place or ''}"
    if unsized:
        others = f" and {len(unsized) - 1:,} more" * (len(unsized) > 1)
        yield f"  not counted, for lack of a size: {clipped(unsized[0].name)}{others}"


def _bytes(count: int) -> str:
    power = min(max(count.bit_length() - 1, 0) // 10, 4)
    return f"{Decimal(count) / 1024**power:,.1f} {'KMGT'[power - 1]}iB" if power else f"{count} B"


def _weights(leaf: Value) -> int:
    """The number of weights in a leaf. Quantized ones count too, though they are constants and cannot be trained."""
    quantized = leaf._array is not None and leaf._array.ndim > 1 and leaf.dtype.itemsize == 1 and leaf.dtype.kind != "b"
    return int(leaf.size) if leaf._kind == "param" or quantized else 0


class _Rows:
    def __init__(self, subject: Subject, flops: Flops) -> None:
        self._live, self._flops = subject.live, flops
        self._unlisted = {leaf: _weights(leaf) for leaf in self._live.leaves}  # a shared weight is listed once

    def of(self, frame: Frame, indent: str = "") -> Iterator[tuple[str, str, str, str, str]]:
        for layer in layers_of(self._live.nodes_in(frame), whole_backward=True):
            first, origin = layer[0], layer[0].origin
            flops = _unless_zero(total(map(self._flops, layer)))
            if origin.phase != "forward":
                yield indent + origin.phase, f"{len(layer):,} node{'s' * (len(layer) > 1)}", "", "", flops
                continue
            weights = _unless_zero(Amount(sum(self._unlisted.pop(x, 0) for node in layer for x in node.operands)))
            yield indent + name_of(layer), ops_of(layer), str(result_of(layer)._type), weights, flops
            for title, inner in _subgraphs(first):
                yield f"{indent}  {title}", "", "", "", ""
                yield from self.of(inner, f"{indent}    ")


def _subgraphs(node: Node) -> list[tuple[str, Frame]]:
    if node.body:
        return [(f"each of {trip_count(node.body, node.inputs)} trips", node.body)]
    taken = node.branches and known_branch(node, node.x)
    titles = zip(("then", "else"), node.branches, strict=False)
    return [(title + ", never taken" * (taken not in (None, branch)), branch) for title, branch in titles]


def _unless_zero(amount: Amount) -> str:
    return "" if amount.exact == 0 else str(amount)
