"""What the ops with subgraphs share."""

from collections.abc import Sequence
from typing import Protocol, TypeAlias

from verify._catalogue import error, warning
from verify._site import Site
from verify._sizes import Size, differ, shapes_differ
from verify._types import Type

Types: TypeAlias = list[Type | None]

_LOOPS = ["Loop", "Scan", "SequenceMap"]
error("subgraph.inputs", ["If", *_LOOPS], "A subgraph has one input for each value that its op passes in.")
error("subgraph.outputs", ["If", *_LOOPS], "A subgraph has one output for each value that its op takes from it.")
error("subgraph.tensor", _LOOPS, "What a body gives to be collected is a tensor.")
error("subgraph.state", ["Loop", "Scan"], "A carried value keeps its dtype. In a Scan it keeps its shape too.")
warning("subgraph.alias", ["If", "Scan"], "Each output of a subgraph is a new value of its own.")


class Bodies(Protocol):
    """The subgraphs of one node."""

    @property
    def loops_around(self) -> int: ...

    def walk(self, name: str, inputs: Sequence[Type | None], *, reached: bool = True, loop: bool = False) -> Types:
        """Checks a subgraph, and gives its outputs. A further walk of a `loop` stands for its later iterations."""

    def has_error(self, name: str) -> bool: ...

    def computed(self, index: int) -> int | None:
        """The one element of an input, if known shapes settle it."""


def check_ports(site: Site, name: str, inputs: int, passed: str, outputs: int, taken: str) -> None:
    graph = site.attr(name)
    if len(graph.input) != inputs:
        fix = f"Give it {inputs}: {passed}." if inputs else "Give it none: a branch reads outer values by name."
        site.fail("subgraph.inputs", f"{name} has {len(graph.input)} inputs, but needs {inputs}.", fix)
    if len(graph.output) != outputs:
        problem = f"{name} has {len(graph.output)} outputs, but needs {outputs}."
        site.fail("subgraph.outputs", problem, f"Give it {outputs}: {taken}.")


def check_state_outputs(site: Site, count: int) -> None:
    if site.outputs < count:
        problem = f"body carries {count} values, but the node has {site.outputs} outputs."
        site.fail("subgraph.outputs", problem, "Give both the node and its body an output for each carried value.")


def check_state(site: Site, index: int, state: Type | None, result: Type | None) -> None:
    if state and result:
        # A value may come back without the optional that it went in with.
        same = state.dtype == result.dtype and ("seq" in state.containers) == ("seq" in result.containers)
        if not same or (site.op == "Scan" and shapes_differ(state.shape, result.shape)):
            problem = f"The carried value {index} enters body as {state}, but leaves it as {result}."
            site.fail("subgraph.state", problem, "Make body give it back as it came.")


def check_aliases(site: Site, name: str) -> None:
    graph = site.attr(name)
    seen = {info.name for info in graph.input}
    for info in graph.output:
        if info.name in seen:
            problem = f"The output {info.name!r} of {name} is also an input or another output of it."
            site.warn("subgraph.alias", f"{problem} onnxruntime then gives garbage.", "Pass it through an Identity.")
        seen.add(info.name)


def check_single(site: Site, rule: str, name: str, type_: Type | None) -> None:
    if type_ and type_.shape is not None and any(differ(size, 1) for size in type_.shape):
        site.fail(rule, f"{name} has the shape {list(type_.shape)}.", "Give it one element.")


def check_axis(site: Site, name: str, axis: int, rank: int) -> None:
    if not -rank <= axis < rank:
        named = f"{name} names" if name in site.attrs else "Scan runs along"
        site.fail("scan.axes", f"{named} axis {axis} of a value of rank {rank}.", "Scan an axis that the value has.")


def check_tensor(site: Site, type_: Type | None) -> None:
    if type_ and type_.containers:
        site.fail("subgraph.tensor", f"body gives a {type_.label} to be collected.", "Give a tensor.")


def stacked(site: Site, type_: Type | None, axis: int, length: Size) -> Type | None:
    check_tensor(site, type_)
    if type_ is None or type_.shape is None:
        return type_
    rank = len(type_.shape) + 1
    check_axis(site, "scan_output_axes", axis, rank)
    return Type(type_.dtype, (*type_.shape[: axis % rank], length, *type_.shape[axis % rank :]))


def shapeless(type_: Type | None) -> Type | None:
    return type_ and Type(type_.dtype, None, containers=type_.containers)
