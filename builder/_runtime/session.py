"""A graph, loaded into onnxruntime."""

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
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
from builder._runtime.ort_values import from_ort_value, is_narrow, to_ort_value
from builder._runtime.widening import widen
from builder._util.errors import ConversionError, FeedError, RunError
from verify._exports import Array

_CPU = "CPUExecutionProvider"
_NEWEST_LOADABLE = 28
_SMALL = 2**16  # elements
# The providers with memory of their own that can be addressed by offset. The others copy from the host's.
_DEVICES = {"CUDAExecutionProvider": "cuda", "TensorrtExecutionProvider": "cuda", "CANNExecutionProvider": "cann"}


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


def check_providers(providers: Sequence[Any] | str | None) -> list[Any]:
    """Returns the providers as a list, and refuses a missing one, which onnxruntime would silently skip."""
    import onnxruntime

    listed = [providers] if isinstance(providers, str) else list(providers or [_CPU])
    available = onnxruntime.get_available_providers()
    if missing := [name for name in map(_name, listed) if name not in available]:
        raise RunError(
            f"The provider {missing[0]!r:.80} is not available. Choose among {available}, or install a build of "
            "onnxruntime that has it."
        )
    return listed


def _name(provider: Any) -> Any:
    """A provider is a name, or a pair of a name and options."""
    return provider[0] if isinstance(provider, tuple) else provider


def open_session(model: onnx.ModelProto, options: Any, providers: Any, tuned: bool) -> Any:
    """Opens a session. A tuned graph turns common-subexpression elimination off, which would undo rematerialization."""
    import onnxruntime

    providers = providers or [_CPU]
    session = onnxruntime.InferenceSession(
        model.SerializeToString(),
        options,
        providers,
        enable_fallback=False,
        disabled_optimizers=["CommonSubexpressionElimination"] * tuned,
    )
    if failed := [name for name in map(_name, providers) if name not in session.get_providers()]:
        raise RunError(f"the provider {failed[0]!r} did not start. Install its drivers and libraries, or leave it out.")
    return session


def is_cpu(providers: Sequence[Any]) -> bool:
    return bool(_name(providers[0]) == _CPU)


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
        written = write_for_session(graph, {output_name(index): value for index, value in enumerate(outputs)})
        self.inputs = [value for value in written.inputs if value._kind == "input"]
        self.weights = [value.name for value in written.inputs if value._kind != "input"]
        self._nodes = written.nodes
        self._gives_narrow = any(is_narrow(value.dtype) for value in outputs)

        options = session_options(threads)
        if library:
            options.register_custom_ops_library(str(library))
        self.constants, self._initializers = bind_constants(written, options)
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
            raise explained("load", error, self._nodes) from None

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

    @property
    def device(self) -> tuple[str, int]:
        """The kind and number of the device whose memory the first provider works on."""
        provider = self._session.get_providers()[0]
        number = self._session.get_provider_options()[provider].get("device_id", 0)
        return (_DEVICES[provider], int(number)) if provider in _DEVICES else ("cpu", 0)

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
    # Inside an If the message names the If first, and the node at fault last.
    named = [nodes[name] for name in re.findall(r"'(.*?)'", text) if name in nodes]
    if not named:
        return RunError(f"onnxruntime could not {action} the graph: {text}")
    node, reason = named[-1], text.rpartition("Status Message: ")[2]
    if node.failure_message and action == "run":
        return FeedError(f"{node.origin}: {node.failure_message}")
    return RunError(f"onnxruntime could not {action} {node}: {reason}")


def write_for_session(graph: Graph, outputs: Mapping[str, Value]) -> Writer:
    """Writes the model at the opset of our own rules, where they take their best form, or else at the builder's."""
    graph, outputs = widen(graph, outputs)
    with suppress(ConversionError):
        return write(graph, outputs, min(max(graph.opset, BASE_OPSET), _NEWEST_LOADABLE), {}, store=store_outside)
    return write(graph, outputs, graph.opset, {}, store=store_outside)
