"""One node of the standard domain as a file holds it, where the types of some inputs may be unknown."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np
from attrs import evolve
from onnx import AttributeProto, NodeProto, helper

from verify._attributes import read_attributes
from verify._catalogue import error
from verify._findings import ModelFileError, VerifyError
from verify._model.declared import sparse_type, stored_type
from verify._model.scope import KnownValue, Scope
from verify._outputs import output_types, require_schema
from verify._protos import as_text
from verify._rules.control import CONTROL_CHECKS, control_types
from verify._rules.control.common import Bodies, Types
from verify._signature import check_arity, check_dtypes, output_dtype
from verify._site import Site
from verify._types import Type, tensor_dtypes

error("op.attribute_repeated", [], "The node has each attribute once.")

_FIELDS = {"INT": "i", "FLOAT": "f", "STRING": "s", "TENSOR": "t", "GRAPH": "g", "TYPE_PROTO": "tp"}
_PLAIN_FIELDS = {"i", "f", "s", "ints", "floats", "strings"}
_VALUE_FIELDS = {*_PLAIN_FIELDS, "t", "g", "tp", "tensors", "graphs", "sparse_tensor"}
_LIKELY_KINDS = ["tensor(float)", "tensor(int64)", "tensor(uint8)", "tensor(int8)", "tensor(double)"]


class StandardNode:
    def __init__(self, scope: Scope, path: str, node: NodeProto, inputs: Sequence[KnownValue]) -> None:
        self._scope, self._node, self._inputs = scope, node, inputs
        self._constant: Types = []
        opset = scope.opsets[""]
        schema = require_schema(as_text(node.op_type), opset, path)
        outputs = len(node.output)
        while outputs > 1 and not node.output[outputs - 1] and not schema.output(outputs - 1).variadic:
            outputs -= 1
        self.site = Site(schema, opset, path, [known.type for known in inputs], {}, outputs)
        self._unknown = [i for i, known in enumerate(inputs) if known.type is None and not known.omitted]

    def verify(self, attributes: Sequence[tuple[str, AttributeProto]], bodies: Bodies) -> Types:
        """The types of the outputs. Raises VerifyError for a faulty node."""
        site = self.site
        values = self._values(attributes)
        if values is None:
            return []
        site.attrs = read_attributes(site, values)
        trials = self.trials(site)
        check_arity(trials[0])
        for index, name in enumerate(self._node.output[: site.outputs]):
            port = site.schema.output(index)
            if not name and not port.optional and not port.variadic:
                site.fail("op.output_count", f"{site.op} needs the output {port.name}.", "Give it a name.")
        if site.op in CONTROL_CHECKS:
            site.inputs = [a if a == b else None for a, b in zip(trials[0].inputs, trials[-1].inputs, strict=True)]
            return control_types(site, bodies)
        if self._unknown:
            return agreed_types(site, trials)
        types = output_types(site)
        return self._constant or [*types]

    def trials(self, site: Site) -> list[Site]:
        """`site` with two different guesses at each unknown dtype. What both give holds whatever the dtype is."""
        if not self._unknown or not site.schema.inputs:
            return [site]
        ports = [site.schema.input(index) for index in range(len(site.inputs))]
        pairs = zip(ports, self._inputs, strict=True)
        bound = {port.variable: known.type for port, known in pairs if known.type and port.homogeneous}
        trials = [list(site.inputs), list(site.inputs)]
        for index in self._unknown:
            sibling = bound.get(ports[index].variable)
            guesses = [evolve(sibling, shape=None, contents=None)] if sibling else _guesses(ports[index].kinds)
            trials[0][index], trials[1][index] = guesses[0], guesses[-1]
        return [evolve(site, inputs=inputs, warnings=[]) for inputs in trials[: 1 + (trials[0] != trials[1])]]

    def dtypes(self) -> Types:
        """What is left to know about the outputs of a node that failed."""
        with suppress(VerifyError):
            bound = check_dtypes(self.site) if self.site.schema.inputs else {}
            dtypes = [output_dtype(self.site.schema.output(index), bound) for index in range(self.site.outputs)]
            return [None if dtype is None else Type(dtype, None) for dtype in dtypes]
        return []

    def _values(self, attributes: Sequence[tuple[str, AttributeProto]]) -> Mapping[str, Any] | None:
        """The attributes as Python values, or None if a tensor among them cannot be read."""
        site, values = self.site, {}
        for name, attribute in attributes:
            if name in values:
                site.fail("op.attribute_repeated", f"The attribute {name} is given twice.", "Give it once.")
            if name in site.schema.attributes:
                values[name] = self._value(name, attribute)
                if values[name] is None:
                    return None
            elif not name.startswith("__"):  # the spec leaves these to tools
                values[name] = attribute
        return values

    def _value(self, name: str, attribute: AttributeProto) -> Any:
        site, wanted = self.site, self.site.schema.attributes[name].kind
        untyped = not attribute.type and self._scope.run.ir_version < 2
        kind = wanted if untyped else AttributeProto.AttributeType.Name(attribute.type)
        field = _FIELDS.get(wanted, wanted.lower())
        stray = [held.name for held, _ in attribute.ListFields() if held.name in _VALUE_FIELDS and held.name != field]
        if kind != wanted or stray:
            shown = f"{getattr(attribute, stray[0])!s:.80}, " if stray and stray[0] in _PLAIN_FIELDS else ""
            held = f"is {shown}of the type {kind}" if kind != wanted else f"holds its value in the field {stray[0]}"
            site.fail("op.attribute_type", f"{name} {held}.", f"Give {name} the type {wanted}.")
        if kind not in ("TENSOR", "SPARSE_TENSOR"):
            return getattr(attribute, field)[:] if kind.endswith("S") else getattr(attribute, field)
        if kind == "TENSOR":
            type_ = stored_type(self._scope, site.path, attribute.t)
        else:
            type_ = sparse_type(self._scope, site.path, attribute.sparse_tensor)
        if type_ and site.op == "Constant":
            # A Constant may hold a weight, so an empty one of its dtype is verified in its place.
            self._constant = [type_]
            empty = helper.make_tensor("", helper.np_dtype_to_tensor_dtype(type_.dtype), [0], [])
            return np.empty(0, type_.dtype) if kind == "TENSOR" else helper.make_sparse_tensor(empty, empty, [0])
        try:
            return type_ and self._scope.run.file.array(attribute.t)
        except ModelFileError:
            return None


def agreed_types(site: Site, trials: Sequence[Site]) -> Types:
    """The error, or the warnings and types, that all trials of `site` have."""
    results, refusals = [], []
    for trial in trials:
        try:
            results.append(output_types(trial))
        except VerifyError as refusal:
            refusals.append(refusal)
    if refusals:
        if not results and refusals[0].findings == refusals[-1].findings:
            raise refusals[0]
        return []
    site.warnings = [warning for warning in trials[0].warnings if warning in trials[-1].warnings]
    return [a if a.kind == b.kind else None for a, b in zip(results[0], results[-1], strict=True)]


@cache
def _guesses(kinds: frozenset[str]) -> list[Type]:
    """Up to two of the types that a port takes."""
    types = [
        Type(dtype, None, containers=outer)
        for outer in ((), ("seq",), ("optional",))
        for dtype in tensor_dtypes().values()
    ]
    rank = {kind: place for place, kind in enumerate(_LIKELY_KINDS)}
    return sorted((type_ for type_ in types if type_.kind in kinds), key=lambda t: rank.get(t.kind, len(rank)))[:2]
