"""onnxruntime's execution providers, and their tables of kernels. Only a call imports onnxruntime."""

import sys
import threading
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from verify._attributes import suggestion

CPU, WEBGPU = "CPUExecutionProvider", "WebGpuExecutionProvider"
NO_ADAPTER = "found no GPU adapter. Install your GPU's driver, and on Linux the Vulkan loader (libvulkan1)."
_REGISTERING = threading.Lock()
_OPEN_ENDED = 2**31 - 1
_LIST_KERNELS = """
import json, sys
from onnxruntime.capi._pybind_state import get_all_opkernel_def
kernels = [k for k in get_all_opkernel_def() if k.provider == sys.argv[1]]
print(json.dumps([(k.domain, k.op_name, k.version_range, k.type_constraints) for k in kernels]))
"""

Kinds = tuple[Sequence[str | None], Sequence[str | None]]  # of a node's inputs and outputs, as schemas spell them


def require_provider(name: object) -> None:
    """Raises a ValueError unless onnxruntime has the provider. The first use of WebGPU's registers it."""
    import onnxruntime

    if name == WEBGPU:
        with _REGISTERING:
            if WEBGPU not in onnxruntime.get_available_providers():
                _register_webgpu()
    elif name not in (available := onnxruntime.get_available_providers()):
        fix = "or install a build of onnxruntime that has it."
        hint = suggestion(str(name), {*available, WEBGPU}) or ""
        raise ValueError(f"The provider {name!r:.80} is not available. Choose among {available}, {fix} {hint}".strip())


def _register_webgpu() -> None:
    import onnxruntime

    try:
        import onnxruntime_ep_webgpu as plugin
    except ImportError:
        raise ValueError(f'{WEBGPU} is not installed. Run `pip install "onnxwright[gpu]"`.') from None
    onnxruntime.set_default_logger_severity(3)  # or the plugin prints a warning for each node that it leaves to the CPU
    try:
        onnxruntime.register_execution_provider_library(WEBGPU, plugin.get_library_path())
    except Exception as error:  # onnxruntime's errors have no base class of their own
        if "already registered" not in str(error):
            raise ValueError(f"onnxruntime could not load {WEBGPU}: {error}") from None
    if WEBGPU not in onnxruntime.get_available_providers():
        raise ValueError(f"{WEBGPU} {NO_ADAPTER}")


def require_kernels(name: str) -> None:
    """Raises a ValueError unless the provider is installed, and lists its kernels."""
    require_provider(name)
    if not _kernels(name):
        raise ValueError(f"{name} has no table of kernels to check against. It decides only when it loads a model.")


def has_kernel(provider: str, domain: str, op: str, opset: int, kinds: Kinds) -> bool:
    """Whether one of the provider's kernels takes the node. An unknown type fits any."""
    versions = [schema for schema in _schemas().get((domain, op), ()) if schema.since_version <= opset]
    if not versions:
        return False
    schema = max(versions, key=lambda schema: schema.since_version)
    bound: dict[str, str] = {}
    for ports, side in zip((schema.inputs, schema.outputs), kinds, strict=True):
        for index, kind in enumerate(side if ports else ()):
            port = ports[min(index, len(ports) - 1)]
            if kind:  # a kernel names a type variable or a port, and onnxruntime matches only its first use
                bound.setdefault(port.typeStr, kind)
                bound.setdefault(port.name, kind)
    for (first, last), constraints in _kernels(provider).get((domain, op), ()):
        # A kernel with an open range is for its first version alone.
        has_version = first == schema.since_version or first < schema.since_version <= last < _OPEN_ENDED
        if has_version and all(bound[name] in constraints[name] for name in constraints.keys() & bound.keys()):
            return True
    return False


@cache
def newest_opset() -> int:
    return max(int(schema.since_version) for (domain, _), each in _schemas().items() if not domain for schema in each)


@cache
def _schemas() -> Mapping[tuple[str, str], list[Any]]:
    from onnxruntime.capi import _pybind_state as native

    table: dict[tuple[str, str], list[Any]] = {}
    for schema in native.get_all_operator_schema():
        table.setdefault((schema.domain, schema.name), []).append(schema)
    return table


@cache
def _kernels(provider: str) -> Mapping[tuple[str, str], list[Any]]:
    """Maps each op to the range of versions and the type constraints of each of its kernels."""
    from onnxruntime.capi import _pybind_state as native

    try:
        found = native.get_registered_ep_kernel_defs(provider)
        rows = [(kernel.domain, kernel.op_name, kernel.version_range, kernel.type_constraints) for kernel in found]
    except RuntimeError:  # it is built in, and no plugin
        rows = _built_in_kernels(provider)
    table: dict[tuple[str, str], list[Any]] = {}
    for domain, op, *kernel in rows:
        table.setdefault((domain, op), []).append(kernel)
    return table


def _built_in_kernels(provider: str) -> Any:
    """Asks another process, since onnxruntime crashes here if the libraries of any of its providers are missing."""
    import json
    import subprocess

    done = subprocess.run([sys.executable, "-P", "-c", _LIST_KERNELS, provider], capture_output=True, check=False)
    if done.returncode:
        raise ValueError(
            f"onnxruntime could not list the kernels of {provider}. Install the libraries of all its providers."
        )
    return json.loads(done.stdout.splitlines()[-1])
