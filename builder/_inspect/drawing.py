"""`builder.draw`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal

from builder._inspect.subject import Inspectable, Subject, layers_of, name_of, ops_of, result_of, subject_of
from builder._ir.node import Body, Frame, Node
from builder._ir.value import Value
from builder._ir.walk import passed_to
from builder._util.errors import BuildError
from builder._util.table import clipped

if TYPE_CHECKING:
    from graphviz import Digraph

_MAX_BOXES = 2000  # the time of dot's layout grows much faster than the graph
_MAX_LISTED = 4
_FONT = {"fontname": "Helvetica,Arial,sans-serif", "fontsize": "11"}
_INK = {"forward": "#33618f", "backward": "#b4531a", "update": "#37753b"}
_FILL = {"forward": "#e3eefa", "backward": "#fde8d7", "update": "#e1f2df"}
_DASHES = {"forward": "solid", "backward": "dashed", "update": "dotted"}
_TERMINAL = {"shape": "ellipse", "style": "filled", "fillcolor": "#eeeeee", "color": "#666666", "margin": "0.03"}


def draw(subject: Inspectable, by: Literal["op", "layer"] = "op") -> Digraph:
    """A graphviz drawing of a model, a file, some values, or a Trainer's step, with a box for each op or layer.

    Args:
        subject: A ModelProto, a path, an imported Builder, a Trainer, or values (one, a list or a dict).
        by: "op" for a box for each node, or "layer" for a box for each layer.

    Returns:
        A `graphviz.Digraph`. A notebook shows it inline, `.render(outfile="model.svg")` writes a file, and `.source`
        is the DOT text.

    Raises:
        BuildError: `subject` or `by` is none of these, or the drawing would have more than 2,000 boxes.
        ImportError: graphviz is missing. It comes with the extra `plot`.
        verify.ModelFileError: The file cannot be read.
        verify.VerifyError: The model is invalid.

    Example:
        >>> from builder import Builder, draw
        >>> b = Builder()
        >>> drawing = draw(b.input("x", "float32", ["N", 4]).relu())
        >>> "Relu" in drawing.source
        True
    """
    if by not in ("op", "layer"):
        raise BuildError(f'by is {by!r:.80}. Give "op" or "layer".')
    try:
        from graphviz import Digraph
    except ImportError as error:
        raise ImportError("Drawings need graphviz: pip install graphviz") from error
    drawing = Digraph(
        "model",
        graph_attr=_FONT | {"ranksep": "0.3", "nodesep": "0.25", "labeljust": "l", "newrank": "true"},
        node_attr=_FONT | {"shape": "box", "height": "0.3", "margin": "0.1,0.05"},
        edge_attr={"arrowsize": "0.7"},
    )
    _Drawing(subject_of(subject), by == "layer").fill(drawing)
    return drawing


class _Drawing:
    """Fills a Digraph. Boxes get generated ids, so that users' names appear only in labels, where they are escaped."""

    def __init__(self, subject: Subject, by_layer: bool) -> None:
        self._subject, self._live, self._by_layer = subject, subject.live, by_layer
        self._ids: dict[Node | Value | Frame, str] = {}
        self._nodes: list[Node] = []
        self._count = 0
        self._edges: dict[tuple[str, str], dict[str, str]] = {}
        self._read: set[Value] = set()

    def fill(self, drawing: Digraph) -> None:
        subject, root = self._subject, self._subject.graph.root
        for leaf in self._live.leaves:
            if leaf._kind == "input":
                self._ids[leaf] = self._box(drawing, [leaf.name, str(leaf._type)], _TERMINAL)
        self._frame(drawing, root)
        ends = [([name, str(y._type)], [y]) for name, y in zip(subject.names, subject.outputs, strict=False)]
        if carried := subject.outputs[len(ends) :]:
            ends.append((["new weights and state"], carried))
        for lines, values in ends:
            end = self._box(drawing, lines, _TERMINAL)
            for y in values:
                self._connect(y, root, end, y._origin.phase)
        # Readers go first, so that an If knows which of its outputs are used.
        for node in reversed(self._nodes):
            self._connect_node(node)
        for (tail, head), style in reversed(self._edges.items()):
            drawing.edge(tail, head, **style)

    def _frame(self, drawing: Digraph, frame: Frame) -> None:
        nodes = self._live.nodes_in(frame)
        for box in layers_of(nodes) if self._by_layer else [[node] for node in nodes if node.op != "Identity"]:
            first, phase = box[0], box[0].origin.phase
            style = {"style": f"filled,rounded,{_DASHES[phase]}", "color": _INK[phase], "fillcolor": _FILL[phase]}
            if self._by_layer and phase == "update":
                box = self._with_inner(box)
            else:
                for title, inner in zip(["body"] if first.body else ["then", "else"], first.frames, strict=False):
                    self._cluster(drawing, inner, title, phase)
                    style["penwidth"] = "2"
            caption = _layer_caption(box) if self._by_layer else _op_caption(first)
            self._ids |= dict.fromkeys(box, self._box(drawing, caption, style))
            self._nodes += box

    def _with_inner(self, nodes: Sequence[Node]) -> list[Node]:
        return [n for node in nodes for n in (*self._with_inner(self._live.nodes_in(*node.frames)), node)]

    def _cluster(self, drawing: Digraph, frame: Frame, title: str, phase: str) -> None:
        with drawing.subgraph(name=f"cluster_{self._next_id()}") as cluster:
            label = title if phase == "forward" else f"{title}, {phase}"
            cluster.attr(label=label, style=_DASHES[phase], color=_INK[phase], fontcolor=_INK[phase])
            if isinstance(frame, Body):
                for formal in (frame.index, *frame.initial, *frame.sources):
                    if formal in self._live.values:
                        self._ids[formal] = self._box(cluster, [formal.name, str(formal._type)], _TERMINAL)
            self._frame(cluster, frame)
            if not cluster.body[1:]:  # dot leaves out a cluster with no box
                self._ids[frame] = self._box(cluster, ["yield"], _TERMINAL)

    def _connect_node(self, node: Node) -> None:
        id_, phase = self._ids[node], node.origin.phase
        for x in node.operands:
            self._connect(x, node.frame, id_, phase)
        if node.body:
            self._connect_loop(node, node.body)
        for frame in node.frames:
            for y in filter(self._read.__contains__, node.outputs):
                self._connect(frame.outputs[y._index], frame, self._ids.get(frame, id_), phase)
            if frame in self._ids:
                self._edges[self._ids[frame], id_] = {"color": _INK[phase], "style": _DASHES[phase]}

    def _connect_loop(self, node: Node, body: Body) -> None:
        phase = node.origin.phase
        if body.proceed is not None:
            self._connect(body.proceed, body, self._ids[node], phase)
        for formal in filter(self._ids.__contains__, (*body.initial, *body.sources)):
            self._connect(passed_to(formal)[0], node.frame, self._ids[formal], phase)
            if formal in body.initial:
                self._connect(body.outputs[body.position[formal]], body, self._ids[formal], phase, constraint="false")

    def _connect(self, value: Value, reader: Frame, head: str, phase: str, **style: str) -> None:
        value = _behind(value, reader)
        self._read.add(value)
        tail = self._ids.get(value._node or value)
        if tail and tail != head:
            kept = value._origin.phase == "forward" and phase == "backward"  # for the backward pass
            self._edges[tail, head] = {"color": "#b8b8b8" if kept else _INK[phase], "style": _DASHES[phase]} | style

    def _box(self, drawing: Digraph, lines: Sequence[str], style: dict[str, Any]) -> str:
        id_ = self._next_id()
        drawing.node(id_, _label(lines), **style)
        return id_

    def _next_id(self) -> str:
        self._count += 1
        if self._count > _MAX_BOXES:
            fix = "Draw some values near the inputs" + ', or pass by="layer"' * (not self._by_layer)
            raise BuildError(f"The drawing would have more than {_MAX_BOXES:,} boxes. {fix}.")
        return f"n{self._count}"


def _op_caption(node: Node) -> list[str]:
    numbers = [f"{x._array:.4g}" for x in node.operands if x._array is not None and x.ndim == 0 and x._type.numbers]
    title = f"{node.op} ({', '.join(numbers[:_MAX_LISTED])})" if numbers else node.op
    return [title, *_stored(node.operands), f"→ {node.y._type}"]


def _layer_caption(layer: Sequence[Node]) -> list[str]:
    origin = layer[-1].origin
    if origin.phase == "update":
        return ["update"]
    name = layer[0].op if layer[0].frames else name_of(layer)
    if origin.phase == "backward":
        return [f"backward of {name}"]
    weights = _stored([x for node in layer for x in node.operands if x._kind == "param"])
    return [*dict.fromkeys([name, ops_of(layer)]), *weights, f"→ {result_of(layer)._type}"]


def _stored(values: Sequence[Value]) -> list[str]:
    """The caption lines of weights and states. Listing them in the box that reads them saves an edge for each."""
    lines = [f"{x.name} {list(x.shape)}" for x in dict.fromkeys(values) if x._kind in ("param", "stored")]
    return lines[:_MAX_LISTED] + ["..."] * (len(lines) > _MAX_LISTED)


def _behind(value: Value, reader: Frame) -> Value:
    """Looks through Identity nodes, and through the outputs by which a branch reaches its backward pass."""
    mirrored = {forward for frame in reader.chain for forward in frame.mirrored()}
    while node := value._node:
        if node.op == "Identity":
            value = node.x
        elif branch := next((branch for branch in node.branches if branch in mirrored), None):
            value = branch.outputs[value._index]
        else:
            break
    return value


def _label(lines: Sequence[str]) -> Any:
    """Escapes `lines` as a label: dot reads backslashes and HTML entities, and markup between angle brackets."""
    from graphviz import nohtml

    return nohtml(r"\n".join(clipped(line).replace("\\", "\\\\").replace("&", "&amp;") for line in lines))
