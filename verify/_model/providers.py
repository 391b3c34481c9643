"""Finds onnxruntime's execution providers. Only a call imports onnxruntime."""

import threading

from verify._attributes import suggestion

CPU, WEBGPU = "CPUExecutionProvider", "WebGpuExecutionProvider"
NO_ADAPTER = "found no GPU adapter. Install your GPU's driver, and on Linux the Vulkan loader (libvulkan1)."
_REGISTERING = threading.Lock()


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
