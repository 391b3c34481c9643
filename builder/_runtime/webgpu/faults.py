"""Keeps from WebGPU's kernels what they get wrong or refuse, where forms.py has no other form for it."""

from collections.abc import Callable, Sequence
from typing import Any

from builder._ir.node import Node
from builder._onnx.header import all_nodes
from builder._onnx.writer import Writer
from builder._runtime.providers import name_of, options_of
from builder._runtime.webgpu.forms import NORMALIZATIONS, REWRITTEN, constant_exponent, has_forms
from builder._runtime.webgpu.indices import INDEXING
from verify._exports import WEBGPU

# These would undo the forms of Conv and of the normalizations.
DISABLED_OPTIMIZERS = ["Pad_Fusion", "LayerNormFusionL1", "LayerNormFusionL2", "SkipLayerNormFusion"]
_ON_CPU = "forceCpuNodeNames"


def _always(node: Node) -> bool:
    return True


def _is_odd_convolution(node: Node) -> bool:
    """Groups need one or two axes, as does any ConvTranspose, which also mixes up groups of one output channel."""
    shape, groups = node.operands[1].shape, node.attr("group")
    if shape is None or len(shape) > 5:
        return True
    if node.op == "Conv":
        return len(shape) == 5 and groups > 1
    return len(shape) == 5 or (groups > 1 and shape[0] != groups and not (isinstance(shape[1], int) and shape[1] > 1))


def _is_odd_power(node: Node) -> bool:
    """The kernel goes through float32, and gives finite numbers for a root of a negative and for 0 ** -1."""
    exponent = constant_exponent(node)
    return exponent is None or exponent < 0 or not exponent.is_integer()


def _is_odd_reduction(node: Node) -> bool:
    """With no axes to reduce, the kernel skips the elementwise part too."""
    return bool(node.attr("noop_with_empty_axes")) or node.x.dtype.kind != "f"


_FAULTS: dict[str, Callable[[Node], bool]] = {
    "If": _always,  # gives zeros for an output that a branch computes on the CPU. Its branches still use the device.
    **dict.fromkeys(["GatherND", "ScatterND"], _always),  # check no bounds
    **dict.fromkeys(["Acosh", "Asinh", "Atanh", "ReduceLogSumExp"], _always),  # overflow, or hide a NaN
    "TopK": _always,  # gives the index -1 for -inf
    **dict.fromkeys(["Einsum", *NORMALIZATIONS], _always),  # those that have no decomposition
    **dict.fromkeys(["Conv", "ConvTranspose"], _is_odd_convolution),
    **dict.fromkeys(["ReduceL1", "ReduceL2", "ReduceSumSquare", "ReduceLogSum"], _is_odd_reduction),
    "Pow": _is_odd_power,
    "MaxPool": lambda node: len(node.outputs) > 1 or bool(node.attr("storage_order")),
    "Resize": lambda node: bool(node.attr("antialias")) or len(node.x.shape or ()) != 4,
}


def _is_faulty(node: Node) -> bool:
    if not has_forms(node):
        return node.op in _FAULTS or node.op in REWRITTEN or node.op in INDEXING
    return node.op in _FAULTS and _FAULTS[node.op](node)


def avoid_faults(written: Writer, providers: Sequence[Any]) -> list[Any]:
    """Returns the providers with options that keep the faulty nodes of `written` on the CPU."""
    for index, proto in enumerate(all_nodes(written.model.graph.node)):
        if "\n" in proto.name and proto.name in written.nodes:  # the option has a name on each line
            node, proto.name = written.nodes.pop(proto.name), f"<node {index}>"
            written.nodes[proto.name] = node
    names = [name for name, node in written.nodes.items() if _is_faulty(node)]

    def adjusted(provider: Any) -> Any:
        options = {"enableMatmulFp32Accumulation": "1", **options_of(provider)}
        return WEBGPU, options | {_ON_CPU: "\n".join([*names, *options.get(_ON_CPU, "").splitlines()])}

    return [adjusted(each) if name_of(each) == WEBGPU else each for each in providers]
