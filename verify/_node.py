"""The verification of one node on its own, as the builder emits it."""

from collections.abc import Mapping, Sequence
from typing import Any

from attrs import evolve
from onnx import GraphProto

from verify._attributes import read_attributes
from verify._catalogue import error
from verify._findings import VerifyError
from verify._model.order import outer_names
from verify._model.scope import Scope, without_duplicates
from verify._model.walk import Subgraphs
from verify._outputs import output_types, require_schema
from verify._rules.control import CONTROL_CHECKS, control_types
from verify._signature import check_arity
from verify._site import Site
from verify._types import Type

error("op.subgraph", CONTROL_CHECKS, "A GraphProto that is given to the builder defines every name that it reads.")


def verify_node(
    op: str, opset: int, inputs: Sequence[Type | None], attrs: Mapping[str, Any], outputs: int, path: str
) -> tuple[Site, list[Type]]:
    """The node with its attributes in normal form and its warnings, and the types of its outputs.

    Raises VerifyError if the spec forbids the node.
    """
    site = Site(require_schema(op, opset, path), opset, path, inputs, {}, outputs)
    site.attrs = read_attributes(site, attrs)
    check_arity(site)
    return site, _with_subgraphs(site) if op in CONTROL_CHECKS else output_types(site)


def _with_subgraphs(site: Site) -> list[Type]:
    graphs = {name: value for name, value in site.attrs.items() if isinstance(value, GraphProto)}
    for name, graph in graphs.items():
        if outer := sorted(outer_names(graph), key=str):
            problem = f"{name} reads {outer}, which it does not define."
            site.fail("op.subgraph", problem, "Pass them in as inputs, or use b.if_, which captures outer values.")
    subgraphs = Subgraphs(Scope.alone(site.opset), site.path, graphs)
    types = control_types(site, subgraphs)
    # The builder's heading names the outer node only.
    findings = [
        evolve(finding, message=f"In {finding.node[len(site.path) + 1 :]}: {finding.message}")
        for finding in without_duplicates(subgraphs.finish())
    ]
    if errors := [finding for finding in findings if finding.severity == "error"]:
        raise VerifyError("\n".join(finding.message for finding in errors), errors)
    site.warnings += findings
    if None in types:
        problem = f"The dtype of output {types.index(None)} is not settled."
        site.fail("op.inference", problem, "Declare it among the outputs of the subgraph.")
    return [type_ for type_ in types if type_]
