"""Checks a model against a target device that has only the standard ops, up to some opset."""

from collections.abc import Sequence

from attrs import evolve
from onnx import NodeProto

from verify._attributes import read_attributes
from verify._catalogue import error, warning
from verify._findings import VerifyError
from verify._model.scope import Scope, domain_of
from verify._model.standard import StandardNode, agreed_types
from verify._protos import as_text
from verify._rules.control import CONTROL_CHECKS
from verify._schemas import Schema, find_schema
from verify._signature import check_arity, check_dtypes, check_output
from verify._site import Site
from verify._types import Type

_FUNCTIONS_SINCE = 15  # the first opset that came with IR version 8

warning("target.opset", [], "With `opset=`: the model imports no later opset.")
error("target.domain", [], "With `opset=`: each node is a standard op or, from opset 15, a local function.")
error("target.op", [], "With `opset=`: that opset has the op.")
error("target.attribute", [], "With `opset=`: that opset has each of the node's attributes.")
error("target.node", [], "With `opset=`: that opset allows the node's inputs, outputs, dtypes and attribute values.")


def check_imported_opset(scope: Scope) -> None:
    target, own = scope.run.target, scope.opsets.get("", 0)
    if target is not None and own > target:
        problem = f"The model imports opset {own}, which a runtime that stops at opset {target} may refuse outright."
        scope.report("model", "target.opset", problem, f"Convert the model to opset {target}.")


def check_domain(scope: Scope, path: str, node: NodeProto, *, local: bool) -> None:
    target, op = scope.run.target, as_text(node.op_type)
    if target is not None and not (local and target >= _FUNCTIONS_SINCE):
        source = "a local function of" if local else "from"
        problem = f"{op} is {source} the domain {domain_of(node)!r}, which opset {target} does not have."
        fix = "Inline the function." if local else "Write it in standard ops, as `onnxwright convert --standard` can."
        scope.report(path, "target.domain", problem, fix)


def check_at_target(scope: Scope, node: StandardNode, outputs: Sequence[Type | None]) -> None:
    """Verifies a node again at the device's opset, once it has passed at its own."""
    site, target = node.site, scope.run.target
    if target is None or site.opset <= target:
        return
    schema = find_schema(site.op, target)
    if schema is None:
        fix = f"Write it in older ops. It needs {site.opsets_where(lambda _: True)}."
        scope.report(site.path, "target.op", f"Opset {target} does not have {site.op}.", fix)
        return
    older = evolve(site, schema=schema, opset=target, warnings=[])
    lacking = [name for name in site.attrs if name not in schema.attributes]
    for name in lacking:
        problem = f"{site.op} has no attribute {name} at opset {target}."
        scope.report(site.path, "target.attribute", problem, _attribute_fix(site, name))
    try:
        if lacking:
            check_arity(node.trials(older)[0])
        else:
            _verify_again(node, older, outputs)
    except VerifyError as refusal:
        problem, _, fix = refusal.findings[0].message.partition("\n")
        scope.report(site.path, "target.node", f"At opset {target}: {problem}", fix)


def _verify_again(node: StandardNode, site: Site, outputs: Sequence[Type | None]) -> None:
    trials = node.trials(site)
    check_arity(trials[0])
    read_attributes(site, site.attrs)
    if site.op not in CONTROL_CHECKS:
        agreed_types(site, trials)
        return
    check_dtypes(site)
    for index, type_ in enumerate(outputs):
        if type_:
            check_output(site, index, type_)


def _attribute_fix(site: Site, name: str) -> str:
    def has_it(schema: Schema) -> bool:
        return name in schema.attributes

    default = site.schema.attributes[name].default
    if default is not None and site.attrs[name] == default:
        return f"Leave {name} out: it has its default value."
    return f"Do without {name}. It needs {site.opsets_where(has_it)}."
