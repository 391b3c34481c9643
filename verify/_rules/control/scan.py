"""Scan, which has a batch axis at opset 8 only, and SequenceMap."""

from collections.abc import Sequence

from attrs import evolve

from verify._catalogue import error, warning
from verify._rules.control.common import (
    Bodies,
    Types,
    check_aliases,
    check_axis,
    check_ports,
    check_state,
    check_state_outputs,
    check_tensor,
    stacked,
)
from verify._site import Site
from verify._sizes import Size, differ, unknown
from verify._types import Type

error("scan.count", ["Scan"], "num_scan_inputs is at least 1, and at most the number of inputs.", since=8)
error("scan.lists", ["Scan"], "Each list of axes or directions has one entry for each scanned value.", since=8)
error("scan.directions", ["Scan"], "A direction is 0 or 1.", since=8)
error("scan.axes", ["Scan"], "Each scanned axis exists.", since=8)
error("scan.lengths", ["Scan"], "All scanned inputs have one length, and at opset 8 one batch size.", since=8)
warning("scan.empty", ["Scan"], "The scanned axis is not empty.", since=9)


def check_scan(site: Site, bodies: Bodies) -> Types:
    batched = site.schema.version == 8
    inputs, scanned = list(site.inputs[batched:]), site.attr("num_scan_inputs")
    if not 1 <= scanned <= len(inputs):
        problem = f"num_scan_inputs is {scanned}, but there are {len(inputs)} states and scanned inputs."
        site.fail("scan.count", problem, f"Choose from 1 to {len(inputs)}.")
    count = len(inputs) - scanned
    check_ports(site, "body", len(inputs), "the states, then the slices", site.outputs, "each output of the Scan")
    check_state_outputs(site, count)
    check_aliases(site, "body")
    input_axes, output_axes = _scan_lists(site, scanned, site.outputs - count)

    batch: Size = 0
    if batched:
        inputs, batch = _unstacked(site, inputs, [0] * len(inputs), "batch sizes")
    slices, length = _unstacked(site, inputs[count:], input_axes, "lengths")
    if length == 0 and not batched:
        site.warn("scan.empty", "The scanned axis is empty, on which onnxruntime fails.", "Guard it with an If.")
    states = [type_ and evolve(type_, contents=None) for type_ in inputs[:count]]
    results = bodies.walk("body", states + slices)
    for index, (state, result) in enumerate(zip(states, results, strict=False)):
        check_state(site, index, state, result)
    types = states + [
        stacked(site, type_, axis, length) for type_, axis in zip(results[count:], output_axes, strict=True)
    ]
    return [stacked(site, type_, 0, batch) for type_ in types] if batched else types


def _scan_lists(site: Site, inputs: int, outputs: int) -> tuple[Sequence[int], Sequence[int]]:
    for name, values in site.attrs.items():
        if isinstance(values, tuple):
            wanted, side = (outputs, "outputs") if "output" in name else (inputs, "inputs")
            if len(values) != wanted:
                problem = f"{name} has {len(values)} values, but there are {wanted} scanned {side}."
                site.fail("scan.lists", problem, "Give one for each.")
            if name.endswith("directions") and not set(values) <= {0, 1}:
                site.fail("scan.directions", f"{name} is {list(values)}.", "Give 0 for forward and 1 for backward.")
    return site.attr("scan_input_axes", [0] * inputs), site.attr("scan_output_axes", [0] * outputs)


def _unstacked(site: Site, types: Types, axes: Sequence[int], what: str) -> tuple[Types, Size]:
    """Each type without its axis, and the size that these axes share."""
    slices: Types = []
    length: Size | None = None
    for type_, axis in zip(types, axes, strict=True):
        if type_ is None or type_.shape is None:
            slices.append(type_)
            continue
        sizes = list(type_.shape)
        check_axis(site, "scan_input_axes", axis, len(sizes))
        size = sizes.pop(axis)
        if length is not None and differ(length, size):
            site.fail("scan.lengths", f"The inputs have the {what} {length} and {size}.", "Make them equal.")
        length = size if length is None or isinstance(size, int) else length
        slices.append(Type(type_.dtype, tuple(sizes)))
    return slices, unknown() if length is None else length


def check_sequence_map(site: Site, bodies: Bodies) -> Types:
    check_ports(site, "body", len(site.inputs), "one for each input", site.outputs, "one for each output")
    # The elements of a sequence may differ wherever their size is not a number.
    elements = [type_ and (_loosened(type_, ()) if type_.containers else type_) for type_ in site.inputs]
    results = bodies.walk("body", elements)
    for type_ in results:
        check_tensor(site, type_)
    return [type_ and _loosened(type_, ("seq",)) for type_ in results]


def _loosened(type_: Type, containers: tuple[str, ...]) -> Type:
    shape = type_.shape and tuple(size if isinstance(size, int) else unknown() for size in type_.shape)
    return Type(type_.dtype, shape, containers=containers)
