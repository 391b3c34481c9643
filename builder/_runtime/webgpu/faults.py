"""The nodes that WebGPU's kernels get wrong. They are kept on the CPU."""

from collections.abc import Callable, Sequence
from typing import Any

from builder._ir.node import Node
from builder._onnx.writer import Writer
from builder._runtime.providers import name_of, options_of
from builder._runtime.webgpu.forms import FIRST_OPSET
from builder._runtime.webgpu.indices import INDEXING
from verify._exports import WEBGPU

_OPTION = "forceCpuNodeNames"

_FAULTS: dict[str, Callable[[Node], object]] = {
    **dict.fromkeys(INDEXING, lambda node: node.foreign or node.y._graph.opset < FIRST_OPSET),
    "If": lambda node: True,
    "GatherND": lambda node: True,
    "ScatterND": lambda node: True,
    "MaxPool": lambda node: len(node.outputs) > 1,
}


def avoid_faults(written: Writer, providers: Sequence[Any]) -> list[Any]:
    """Returns the providers with options that keep the faulty nodes of `written` on the CPU."""
    names = [name for name, node in written.nodes.items() if node.op in _FAULTS and _FAULTS[node.op](node)]

    def with_names(provider: Any) -> Any:
        options = options_of(provider)
        return WEBGPU, {**options, _OPTION: "\n".join([*names, *options.get(_OPTION, "").splitlines()])}

    return [with_names(each) if names and name_of(each) == WEBGPU else each for each in providers]
