"""Finds the user's node behind a missing kernel. onnxruntime names none if it has expanded the op's function body."""

import onnx

import verify
from builder._onnx.writer import Writer
from builder._util.errors import RunError
from verify._exports import CPU, is_external


def missing_kernel(written: Writer, error: Exception) -> RunError | None:
    """The error for the first node of `written` that has no kernel, if that is why it did not load."""
    if "NOT_IMPLEMENTED" not in str(error):
        return None
    model = onnx.ModelProto()
    model.CopyFrom(written.model)
    for index in reversed(range(len(model.graph.initializer))):
        if is_external(tensor := model.graph.initializer[index]):  # its data is in memory, and in no file
            model.graph.input.append(onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
            del model.graph.initializer[index]
    for finding in verify.check(model, provider=CPU):
        if finding.rule == "provider.kernel":
            names = [name for name in written.nodes if f"/{finding.node}".endswith(f"/{name}")]
            if names:
                node, reason = written.nodes[max(names, key=len)], " ".join(finding.message.split())
                return RunError(f"onnxruntime could not load {node}: {reason}")
    return None
