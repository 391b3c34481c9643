"""Gives each `nn.MultiheadAttention` of a default export its own projections again.

The layers of a fresh decoder are equal and read one memory, so the exporter computes their keys and values only once.
"""

from copy import copy

import onnx

from builder._models.importing.record import SCOPES, Record, read_record

_PRODUCTS = ("MatMul", "Gemm")


def unmerge_attention(model: onnx.ModelProto) -> onnx.ModelProto:
    """The model itself, or a copy in which no attention reads the projections of another."""
    record = read_record(model.graph)
    if record is None or not any(name.endswith("in_proj_weight") for name in record.parameters.values()):
        return model
    nodes = _Unmerger(model.graph, record).nodes()
    if len(nodes) == len(model.graph.node):
        return model
    model = copy(model)
    del model.graph.node[:]
    model.graph.node.extend(nodes)
    return model


class _Unmerger:
    def __init__(self, graph: onnx.GraphProto, record: Record) -> None:
        self._graph, self._record, self._parameters = graph, record, {*record.parameters.values()}
        self._projected: dict[str, tuple[int, str]] = {}  # for a value, the place of its node and its attention
        self._copies: dict[tuple[str, str], str] = {}  # by value and attention

    def nodes(self) -> list[onnx.NodeProto]:
        nodes, finished = [], set[str]()
        for place, node in enumerate(self._graph.node):
            call = self._record.call(node)
            module = call.scopes[-1] if call and call.scopes else ""
            owners = {self._projected[name][1] for name in node.input if name in self._projected}
            if call is None and owners:  # a later tool has made it
                module = max(owners)
            elif f"{module}.in_proj_weight" not in self._parameters:
                nodes.append(node)
                continue
            if owners - {module}:
                nodes += self._copied_for(module, node)
                node = self._reading_copies(node, module)
            nodes.append(node)
            # From the softmax on, a value may be the module's result, which others are right to read.
            if node.op_type in ("Softmax", "Attention") or not finished.isdisjoint(node.input):
                finished.update(node.output)
            if call and call.op == "linear" and node.op_type in _PRODUCTS:
                is_projected = not any("out_proj" in name for name in call.tensors)
            else:
                is_projected = bool(owners) and finished.isdisjoint(node.output)
            if is_projected:
                self._projected.update(dict.fromkeys(node.output, (place, module)))
        return nodes

    def _copied_for(self, module: str, reader: onnx.NodeProto) -> list[onnx.NodeProto]:
        """Copies of the nodes of other attentions that `reader` needs, in their order."""
        places, pending = set(), list(reader.input)
        while pending:
            name = pending.pop()
            place, owner = self._projected.get(name, (0, module))
            if owner != module and (name, module) not in self._copies:
                places.add(place)
                self._copies.update({(y, module): f"{y}@{module}" for y in self._graph.node[place].output})
                pending += self._graph.node[place].input
        nodes = [self._reading_copies(self._graph.node[place], module) for place in sorted(places)]
        for node in nodes:
            node.name, node.output[:] = f"{node.name}@{module}", [self._copies[y, module] for y in node.output]
            for entry in node.metadata_props:
                if entry.key == SCOPES:
                    entry.value = str(["", module, node.name])
        return nodes

    def _reading_copies(self, node: onnx.NodeProto, module: str) -> onnx.NodeProto:
        node = copy(node)
        node.input[:] = [self._copies.get((name, module), name) for name in node.input]
        return node
