"""onnxruntime's execution providers. A provider is a name, or a pair of a name and options."""

from collections.abc import Mapping, Sequence
from typing import Any

from builder._util.errors import RunError
from verify._exports import CPU, WEBGPU, require_provider

# Options under which WebGPU's results would be wrong, and why.
_REFUSED_OPTIONS = {
    "enableInt64": "computes with only the low 32 bits of an int64",
    "enableGraphCapture": "replays the first run's buffers and branches",
}


def check_providers(providers: Sequence[Any] | str | None) -> list[Any]:
    """Returns the providers as a list, and refuses a missing one, which onnxruntime would silently skip."""
    listed = [providers] if isinstance(providers, str) else list(providers or [CPU])
    for provider in listed:
        try:
            require_provider(name_of(provider))
        except ValueError as error:
            raise RunError(str(error)) from None
        for option, reason in _REFUSED_OPTIONS.items():
            if name_of(provider) == WEBGPU and str(options_of(provider).get(option, 0)) != "0":
                raise RunError(f"With the option {option}, {WEBGPU} {reason}. Leave that option out.")
    return listed


def name_of(provider: Any) -> Any:
    return provider[0] if isinstance(provider, tuple) and provider else provider


def options_of(provider: Any) -> Mapping[str, Any]:
    options = provider[-1] if isinstance(provider, tuple) else None
    return options if isinstance(options, Mapping) else {}


def is_cpu(providers: Sequence[Any] | None) -> bool:
    """Whether every node runs on the CPU. Even a provider listed after the CPU's takes the nodes that it lacks."""
    return all(name_of(provider) == CPU for provider in providers or ())


def uses_webgpu(providers: Sequence[Any] | None) -> bool:
    return WEBGPU in map(name_of, providers or ())
