"""Gives a file from PyTorch's default exporter the parameters of its module.

That exporter folds ops on small tensors, drops zero biases and stores equal tensors once. So a tensor's own notes hold
for only one of its readers. Each node also tells which of the module's tensors it was called with, which counts more.
"""

from collections import defaultdict
from copy import copy
from functools import partial

import numpy as np
import onnx

from builder._models.importing import views
from builder._models.importing.folds import REEXPORT, Parameters
from builder._models.importing.lost import doubt_lost_parameters
from builder._models.importing.names import name_the_rest
from builder._models.importing.plan import ROUNDING, Form, Plan, Tensor, slot_of
from builder._models.importing.record import BATCH_NORMS, MAX_MERGED, Call, Record, stem
from builder._models.importing.roles import Role
from builder._onnx.header import all_nodes

_CREATORS = ("ones", "zeros", "full", "new_", "scalar_tensor", "lift_fresh")
_PRODUCTS = ("Conv", "ConvTranspose", "Gemm")


def follow_record(plan: Plan, record: Record) -> None:
    _Recorded(plan, record).run()


class _Recorded:
    def __init__(self, plan: Plan, record: Record) -> None:
        self._plan, self._record, self._parameters = plan, record, Parameters(plan)
        self._names, self._buffers = {*record.parameters.values()}, {*record.buffers.values()}
        self._places = {name: place for place, name in enumerate(record.parameters.values())}
        self._nodes = [(node, record.call(node)) for node in all_nodes(plan.graph.node)]
        self._groups: dict[Call, list[onnx.NodeProto]] = defaultdict(list)
        for node, call in self._nodes:
            if call:
                self._groups[call].append(node)
        self._made = {call.name for call in self._groups} | {info.name for info in plan.graph.input}
        read = {record.parameters.get(name) for call in self._groups for name in call.tensors}
        self._seen = read | {*plan.arrays} | {name for names in record.folds.values() for name in names}
        self._unseen: dict[str, list[str]] = defaultdict(list)  # by module, the parameters that nothing mentions
        for name in record.parameters.values():
            if name not in self._seen:
                self._unseen[name.rpartition(".")[0]].append(name)

    def run(self) -> None:
        plan = self._plan
        inputs = [(n, call, i) for n, call in self._nodes for i, name in enumerate(n.input) if name in plan.arrays]
        self._split_projections()
        # Whole parameters go first, so that their other copies can be tied to them.
        for resolve in (self._by_call, self._by_notes):
            for node, call, index in inputs:
                if slot_of(node, index) not in plan.reads:
                    uses = (not call and self._uses_behind(node, index)) or [(node, call, index)]
                    self._settle(node, index, [form for use in uses if (form := resolve(*use))])
        for node, call in self._nodes:
            if call and node.op_type in _PRODUCTS and len(node.input) == 2:
                self._restore_bias(node, call)
        for form in plan.reads.values():
            if form.stored in plan.arrays and form.stored not in plan.tensors:
                plan.forms.setdefault(form.stored, form)
        for stored in plan.arrays:
            if not plan.is_decided(stored) and (form := self._as_noted(stored, is_argument=False)):
                plan.forms[stored] = form
        doubt_lost_parameters(plan, self._record, self._nodes, self._parameters.parts, self._seen)
        name_the_rest(plan, self._record, self._groups, self._parameters.parts, self._seen)
        order = {
            name: place
            for place, parameter in enumerate(self._record.parameters.values())
            for name in self._parameters.parts.get(parameter, ())
        }
        plan.tensors = dict(sorted(plan.tensors.items(), key=lambda item: order.get(item[0], len(self._names))))

    def _uses_behind(self, node: onnx.NodeProto, index: int) -> list[tuple[onnx.NodeProto, Call | None, int]]:
        """The calls behind the casts and fake quantization that a later tool has added, as if they read directly."""
        uses: list[tuple[onnx.NodeProto, Call | None, int]] = []
        for reader, place in self._plan.consumers(node.output[0]) if node.op_type in ROUNDING and not index else ():
            if call := self._record.call(reader):
                direct = copy(reader)
                direct.input[place] = node.input[index]
                uses.append((direct, call, place))
        return uses

    def _settle(self, node: onnx.NodeProto, index: int, forms: list[Form]) -> None:
        if forms:
            self._plan.reads[slot_of(node, index)] = forms[0]
        if len({form.pieces for form in forms}) > 1:
            problem = f"{node.input[index]!r} stands for several equal tensors of the module, which are rounded as one."
            self._plan.doubt([piece for form in forms for piece in form.pieces], problem, REEXPORT)

    def _split_projections(self) -> None:
        """Cross attention splits its input projection in nodes that have no call, and that equal layers share."""
        plan, makers = self._plan, {name: node for node, _ in self._nodes for name in node.output}
        unread: dict[str, set[str]] = {}
        for node, call in self._nodes:
            if not (call and call.op == "linear" and call.scopes and node.op_type in ("MatMul", "Gemm", "Add")):
                continue
            for index, name in enumerate(node.input):
                is_turned = name in makers and makers[name].op_type == "Transpose"
                part = makers[name].input[0] if is_turned else name
                split = makers.get(part)
                if split is None or split.op_type != "Split" or (whole := plan.arrays.get(split.input[0])) is None:
                    continue
                parameter = f"{call.scopes[-1]}.in_proj_{'weight' if whole.ndim == 2 else 'bias'}".lstrip(".")
                if parameter in self._names and len(split.output) in (2, 3):
                    parameter = self._untangled(parameter, split.input[0])
                    place, third = list(split.output).index(part), len(whole) // 3
                    rows = slice(place * third, None if part == split.output[-1] else (place + 1) * third)
                    unread.setdefault(parameter, {*split.output}).discard(part)
                    self._seen.add(parameter)
                    self._parameters.whole(parameter, split.input[0])
                    plan.reads[slot_of(node, index)] = Form(
                        name, (parameter,), partial(views.sliced, rows=rows, is_turned=is_turned)
                    )
                    plan.readers[split.input[0]] = [pair for pair in plan.readers[split.input[0]] if pair[0] != split]
        for parameter in (name for name, parts in unread.items() if parts):
            plan.doubt([parameter], f"A use of {parameter!r} was merged with that of an equal parameter.", REEXPORT)

    def _untangled(self, parameter: str, stored: str) -> str:
        """Equal parameters are stored under the first name, and tied ones under the last, which this then returns."""
        if self._places.get(stored, -1) <= self._places[parameter]:
            return parameter
        if views.is_uniform(self._plan.arrays[stored]):
            self._plan.doubt([stored], f"{parameter!r} is tied to {stored!r}, or to an equal parameter.", REEXPORT)
        self._plan.aliases[parameter] = stored
        return stored

    def _by_call(self, node: onnx.NodeProto, call: Call | None, index: int) -> Form | None:
        """The form of an input whose call names the module's tensor, or a number."""
        stored, record = node.input[index], self._record
        if call is None:
            return None
        if node.op_type in views.GATES and call.op == node.op_type.lower():
            return self._gates(node, call, index)
        if call.op in BATCH_NORMS and node.op_type in _PRODUCTS and index:
            return self._fused(node, call, stored)
        names = call.argument_at(node, index)
        if names is None:
            return self._own(stored, call)
        if not names or (call.op.endswith("_norm") and not self._plan.arrays[stored].ndim):  # such as its epsilon
            return self._constant(node, index)
        if names[0] in record.buffers:
            return self._constant(node, index, record.buffers[names[0]])
        if (name := record.parameters.get(names[0])) is None:
            return None
        shape = self._plan.arrays[stored].shape
        if (call.op, node.op_type, index) == ("linear", "MatMul", 1):
            return self._parameters.whole(name, stored, views.transposed, views.transposed) if len(shape) == 2 else None
        if call.op in ("group_norm", "prelu") and len(shape) > 1:
            return self._parameters.whole(name, stored, partial(views.reshaped, shape=shape), np.ravel)
        return self._parameters.whole(name, stored)

    def _own(self, stored: str, call: Call) -> Form | None:
        is_read = any(self._record.parameters.get(name) == stored for name in call.tensors)
        return self._parameters.whole(stored, stored) if is_read else None

    def _by_notes(self, node: onnx.NodeProto, call: Call | None, index: int) -> Form | None:
        """The form of an input that was computed before the call, or whose place in the call is unknown."""
        stored, array = node.input[index], self._plan.arrays[node.input[index]]
        if call is None:  # a later tool has made the node, as by fusing a product with its bias
            return self._as_noted(stored, is_argument=node.op_type.endswith(("Gemm", "MatMul")))
        names, own = call.argument_at(node, index), self._parameters_in(stored)
        given = call.tensors if names is None else names
        direct = [self._record.parameters[name] for name in given if name in self._record.parameters]
        noted = {stored, *self._record.folds.get(stored, ())}
        if array.size > MAX_MERGED or not noted.isdisjoint([*given, *direct]):
            form = self._as_noted(stored, names is not None)
            return form or (self._constant(node, index) if self._record.is_intact else None)
        # The exporter may have replaced an equal tensor by this one.
        earlier = [name for name in given if name not in self._made and not self._is_fixed(name)]
        nearby = [name for scope in call.scopes for name in self._unseen.get(scope, ())] if earlier else []
        twins = [name for name in direct or nearby if len(own) == 1 and _leaf(name) == _leaf(own[0])]
        if twins or (len(direct) == 1 and stored in self._names and len(self._groups[call]) == 1):
            self._seen.add(name := (twins or direct)[-1])
            return self._like(name, stored, names is not None)
        in_scope = any(name.rpartition(".")[0] in call.scopes for name in own)
        if own and earlier and (in_scope or not views.is_uniform(array)):
            return self._as_noted(stored, names is not None)
        if own or stored in self._buffers or self._record.is_intact:
            return self._constant(node, index)
        return None

    def _is_fixed(self, name: str) -> bool:
        return name in self._record.buffers or stem(name).startswith(_CREATORS)

    def _parameters_in(self, stored: str) -> list[str]:
        return [name for name in self._record.folds.get(stored, [stored]) if name in self._names]

    def _as_noted(self, stored: str, is_argument: bool) -> Form | None:
        """The form that a tensor's own notes give it, or None if it has none."""
        own = self._parameters_in(stored)
        if len(own) > 1:
            return self._parameters.joined(own, stored, self._record.folds[stored])
        if own:
            return self._like(own[0], stored, is_argument)
        if stored in self._buffers or stored in self._record.folds:
            role = Role.STATISTIC if self._plan.uses.get(stored) is Role.STATISTIC else Role.SETTING
            return self._fixed(stored, stored, role)
        return None

    def _like(self, parameter: str, stored: str, is_argument: bool) -> Form:
        """The form of a tensor that is made from `parameter` as `stored` was made from its own."""
        if stored not in self._record.folds:
            return self._parameters.whole(parameter, stored)
        sources = [name for name in self._record.folds[stored] if name not in self._names | self._buffers]
        if not self._buffers.isdisjoint(self._record.folds[stored]):
            sources.append("index")  # if the other ops only select, the buffer has the indices
        return self._parameters.folded(parameter, stored, sources, is_argument)

    def _constant(self, node: onnx.NodeProto, index: int, buffer: str | None = None) -> Form:
        """The form of an input that holds no parameter."""
        stored, role = node.input[index], self._plan.roles.of_input(node, index)
        if role is Role.STATISTIC and (buffer or stored in self._buffers):
            return self._fixed(buffer or stored, stored, role)
        if role is Role.SETTING and self._parameters_in(stored):
            form = self._fixed(f"{stored}.setting", stored, role)
            self._plan.tensors[form.pieces[0]].stored = None  # no checkpoint has a trained array for this use
            return form
        if self._parameters_in(stored) or self._plan.uses.get(stored) is Role.STATISTIC:
            return self._fixed(f"{stored}.constant", stored, Role.SETTING)
        return self._fixed(stored, stored, Role.SETTING)

    def _fixed(self, name: str, stored: str, role: Role) -> Form:
        reason = "a buffer of the module" if name in self._buffers else "no parameter of the module went into it"
        tensor = self._plan.tensors.setdefault(name, Tensor(self._plan.arrays[stored], role, reason, stored))
        tensor.role = max(tensor.role, role)
        return Form(stored, (name,))

    def _fused(self, node: onnx.NodeProto, call: Call, stored: str) -> Form:
        """The form of a weight or a bias into which a batch norm was folded."""
        norm = call.scopes[-1] if call.scopes else ""
        for name in [stored, *filter(None, map(self._record.parameters.get, call.tensors))]:
            self._parameters.parts.setdefault(name, [])
        if stored not in self._plan.tensors:
            reason = f"has the batch norm {norm!r} folded into it"
            self._plan.tensors[stored] = Tensor(self._plan.arrays[stored], Role.WEIGHT, reason, stored)
            self._plan.doubt([stored], f"{stored!r} {reason}, and would not train as the two layers do.", REEXPORT)
        return Form(stored, (stored,))

    def _gates(self, node: onnx.NodeProto, call: Call, index: int) -> Form | None:
        """The form of a recurrent op's W, R or B, which join the parameters of a layer's directions."""
        layers = [other for other in self._groups[call] if other.op_type == node.op_type]
        stored, op = node.input[index], node.op_type
        shape, names = self._plan.arrays[stored].shape, [self._record.parameters.get(name) for name in call.argument(2)]
        if index not in (1, 2, 3) or len(shape) < 2 or len(names) not in (n * len(layers) * shape[0] for n in (2, 4)):
            return None
        each = len(names) // len(layers) // shape[0]  # two weights, and perhaps two biases
        first = next(place for place, layer in enumerate(layers) if layer.output == node.output) * shape[0]
        kinds = [kind for kind in {1: [0], 2: [1], 3: [2, 3]}[index] if kind < each]
        pieces = [names[(first + direction) * each + kind] for direction in range(shape[0]) for kind in kinds]
        if not pieces or None in pieces:
            return None
        for place, name in enumerate(pieces):
            self._parameters.whole(
                str(name), stored, extract=partial(views.unpacked_gates, op=op, index=place, count=len(pieces))
            )
        return Form(stored, tuple(map(str, pieces)), partial(views.packed_gates, op=op, shape=shape))

    def _restore_bias(self, node: onnx.NodeProto, call: Call) -> None:
        """Gives a product back the bias that was dropped for being zero."""
        plan, names = self._plan, call.argument_at(node, 2)
        if names is None:  # the node was fused with another, whose call it has
            sibling = node.input[1].removesuffix("weight") + "bias"
            name = sibling if sibling in self._names and sibling not in self._seen else None
        else:
            name = self._record.parameters.get(names[0]) if names else None
        if name is None or (weight := plan.arrays.get(node.input[1])) is None or weight.ndim < 2:
            return
        settings = {attribute.name: attribute.i for attribute in node.attribute}
        first = node.op_type == "Conv" or settings.get("transB")
        zeros = np.zeros(weight.shape[0] if first else weight.shape[1] * settings.get("group", 1), weight.dtype)
        if name not in plan.tensors:
            self._parameters.add(
                name, name, Tensor(zeros, Role.WEIGHT, "a parameter of the module, dropped as zero", None)
            )
        plan.reads[slot_of(node, 2)] = Form(name, (name,))


def _leaf(name: str) -> str:
    return name.rpartition(".")[2]
