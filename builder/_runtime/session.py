"""A graph, loaded into onnxruntime."""

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import onnx

from builder._ir.array import core
from builder._ir.graph import BASE_OPSET, Graph
from builder._ir.node import Node
from builder._ir.value import Value
from builder._onnx.convert import write
from builder._onnx.writer import Writer
from builder._runtime.constants import bind_constants, expand_weights_late, store_outside
from builder._runtime.missing_kernels import missing_kernel
from builder._runtime.ort_values import from_ort_value, is_narrow, to_ort_value
from builder._runtime.providers import is_cpu, name_of, uses_webgpu
from builder._runtime.subgraph_constants import has_subgraphs, localize_constants
from builder._runtime.webgpu.faults import DISABLED_OPTIMIZERS, avoid_faults
from builder._runtime.webgpu.forms import webgpu_forms
from builder._runtime.widening import widen
from builder._util.errors import ConversionError, FeedError, RunError
from verify._exports import CPU, NO_ADAPTER, WEBGPU, Array

_NEWEST_LOADABLE = 28
_SMALL = 2**16  # elements


def session_options(threads: int | None) -> Any:
    import onnxruntime  # slow to import, and not needed to build or export

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # failures reach the user as exceptions
    options.intra_op_num_threads = threads or _default_threads()
    # A memory pattern and buffer reuse would both hold memory that the arena can hand out again.
    options.enable_mem_pattern = options.enable_mem_reuse = False
    return options


def allowed_cores() -> list[int]:
    """The logical cores in the process's affinity mask."""
    return sorted(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1))


def _default_threads() -> int:
    """Returns 0, onnxruntime's default, only if all cores are allowed: it pins a thread to each, whatever the mask."""
    allowed = len(allowed_cores())
    return 0 if allowed == os.cpu_count() else allowed


def open_session(model: onnx.ModelProto, options: Any, providers: Any, tuned: bool) -> Any:
    """Opens a session. A tuned graph turns common-subexpression elimination off, which would undo rematerialization."""
    import onnxruntime

    providers = providers or [CPU]
    disabled = ["CommonSubexpressionElimination"] * tuned
    if not is_cpu(providers) and has_subgraphs(model):
        disabled.append("ConstantFolding")  # it would make new initializers for the subgraphs to share
    disabled += DISABLED_OPTIMIZERS if uses_webgpu(providers) else []
    session = onnxruntime.InferenceSession(
        model.SerializeToString(),
        options,
        providers,
        enable_fallback=False,
        disabled_optimizers=disabled,
    )
    if failed := [name for name in map(name_of, providers) if name not in session.get_providers()]:
        raise RunError(f"the provider {failed[0]!r} did not start. Install its drivers and libraries, or leave it out.")
    return session


def output_name(position: int) -> str:
    return f"<output {position}>"


class Session:
    """A session that computes `outputs`. Weights are fed at every run, so it always sees their latest values.

    It feeds its large `constants` itself. Of the others it holds a copy, of about `copied_bytes`.
    """

    def __init__(
        self,
        graph: Graph,
        outputs: Sequence[Value],
        threads: int | None = None,
        providers: Any = None,
        *,
        tuned: bool = False,
        library: Path | None = None,
    ) -> None:
        named = {output_name(index): value for index, value in enumerate(outputs)}
        written = write_for_session(graph, named, providers)
        providers = avoid_faults(written, providers) if uses_webgpu(providers) else providers
        self.inputs = [value for value in written.inputs if value._kind == "input"]
        self.weights = [value.name for value in written.inputs if value._kind != "input"]
        self._nodes = written.nodes
        self._gives_narrow = any(is_narrow(value.dtype) for value in outputs)

        options = session_options(threads)
        if library:
            options.register_custom_ops_library(str(library))
        shared = {} if is_cpu(providers) else localize_constants(written)
        self.constants, self._initializers = bind_constants(written, options)
        self.constants |= shared
        self.copied_bytes = sum(data.size for data in self._initializers)
        expand_weights_late(written, self.constants)
        fed = {value.name: value for value in written.inputs} | self.constants
        self._narrow = [name for name, value in fed.items() if is_narrow(value.dtype)]
        # A memory pattern saves an allocation for each node, which matters only if all tensors are small.
        results = [y for node in self._nodes.values() for y in node.outputs]
        options.enable_mem_pattern = tuned and all(core.usual_count(y) <= _SMALL for y in results)
        self._open(written, options, providers, tuned)

    def _open(self, written: Writer, options: Any, providers: Any, tuned: bool) -> None:
        try:
            self._session = open_session(written.model, options, providers, tuned)
        except Exception as error:  # onnxruntime's errors have no base class of their own
            raise missing_kernel(written, error) or explained("load", error, self._nodes) from None

    def run(self, arrays: Mapping[str, Array]) -> list[Array]:
        feeds: dict[str, Any] = {**arrays, **{name: value._array for name, value in self.constants.items()}}
        try:
            feeds |= {name: to_ort_value(feeds[name]) for name in (feeds if self._gives_narrow else self._narrow)}
            if self._gives_narrow:
                return list(map(from_ort_value, self._session.run_with_ort_values(None, feeds)))
            return list(self._session.run(None, feeds))
        except Exception as error:
            raise explained("run", error, self._nodes) from None

    @property
    def providers(self) -> list[str]:
        return list(self._session.get_providers())

    def memory(self) -> dict[str, Any]:
        """onnxruntime's description of the memory in which each input is read and each output is made."""
        session = self._session
        names = [info.name for info in (*session.get_inputs(), *session.get_outputs())]
        return dict(zip(names, (*session.get_input_memory_infos(), *session.get_output_memory_infos()), strict=True))

    def run_on_devices(self, inputs: Mapping[str, Any], outputs: Mapping[str, tuple[str, int]]) -> list[Any]:
        """Runs on OrtValues, and allocates each output on the device that `outputs` gives for it."""
        binding = self.binding()
        try:
            for name, value in inputs.items():
                binding.bind_ortvalue_input(name, value)
            for name, device in outputs.items():
                binding.bind_output(name, *device)
            binding.synchronize_inputs()
            self._session.run_with_iobinding(binding)
            binding.synchronize_outputs()
            return list(binding.get_outputs())
        except Exception as error:
            raise explained("run", error, self._nodes) from None
        finally:
            binding.clear_binding_inputs()  # the outputs keep their binding alive, and it would keep the old state

    def binding(self) -> Any:
        return self._session.io_binding()

    def run_bound(self, binding: Any) -> None:
        try:
            self._session.run_with_iobinding(binding)
        except Exception as error:
            raise explained("run", error, self._nodes) from None


def explained(action: str, error: Exception, nodes: Mapping[str, Node]) -> Exception:
    """Turns an error of onnxruntime into one of ours, which names the user's line if it can."""
    text = " ".join(str(error).split())
    if "Failed to get a WebGPU adapter" in text:
        return RunError(f"{WEBGPU} {NO_ADAPTER}")
    # Inside an If the message names the If first, and the node at fault last.
    named = [nodes[name] for name in re.findall(r"'(.*?)'", text) if name in nodes]
    if not named:
        return RunError(f"onnxruntime could not {action} the graph: {text}")
    node, reason = named[-1], text.rpartition("Status Message: ")[2]
    if node.failure_message and action == "run":
        return FeedError(f"{node.origin}: {node.failure_message}")
    return RunError(f"onnxruntime could not {action} {node}: {reason}")


def write_for_session(graph: Graph, outputs: Mapping[str, Value], providers: Any = None) -> Writer:
    """Writes the model at the opset of our own rules, where they take their best form, or else at the builder's."""
    graph, outputs = widen(graph, outputs)
    write_at = partial(
        write, graph, outputs, frozen={}, store=store_outside, forms=webgpu_forms if uses_webgpu(providers) else list
    )
    with suppress(ConversionError):
        return write_at(min(max(graph.opset, BASE_OPSET), _NEWEST_LOADABLE))
    return write_at(graph.opset)
