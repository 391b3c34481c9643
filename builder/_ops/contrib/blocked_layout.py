"""The ops on blocks of channels (NCHWc), which onnxruntime's optimizer writes at its highest level."""

from typing import NoReturn

from builder._ir.value import Value
from builder._ops.contrib.registry import contrib
from builder._ops.versions import Unsupported

_POOLS = "MaxPool", "AveragePool", "GlobalMaxPool", "GlobalAveragePool"


@contrib("ReorderInput", "ReorderOutput", "Conv", "Upsample", *_POOLS, domain="com.microsoft.nchwc", typed_by=0)
def refuse(*inputs: Value, **attrs: object) -> NoReturn:
    raise Unsupported(
        "Its layout depends on the processor that the model was optimized on, which the file does not record. "
        "Use the original model, or optimize it at the level ORT_ENABLE_EXTENDED."
    )
