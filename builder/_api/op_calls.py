"""`b.op`: every standard op as a function."""

from __future__ import annotations

from collections.abc import Callable
from importlib import import_module
from typing import TYPE_CHECKING, Any

import onnx

from builder._ir.value import Value
from builder._util.errors import BuildError
from verify._exports import Schema, find_schema, op_names, suggestion

if TYPE_CHECKING:
    from builder._api.builder import Builder


class Ops:
    """The standard ONNX ops as functions, whose inputs and attributes have their ONNX names.

    A call returns the op's required outputs: one value, or a tuple of several. `outputs=` asks for more.

    Example:
        >>> b = Builder()
        >>> x = b.input("x", "float32", ["N", 3, 8, 8])
        >>> peaks, positions = b.op.MaxPool(x, kernel_shape=[2, 2], strides=[2, 2], outputs=2)
        >>> peaks.shape
        ('N', 3, 4, 4)
    """

    def __init__(self, builder: Builder) -> None:
        self._builder = builder

    def __dir__(self) -> list[str]:
        return [name for name in op_names() if find_schema(name, self._builder.opset)]

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name not in op_names():
            raise AttributeError(f"ONNX has no op {name!r}. {_hint(name)}".rstrip())
        builder, schema = self._builder, find_schema(name, self._builder.opset)
        fixed = schema if schema and _has_fixed_arity(schema) else None

        def call(*positional: Any, outputs: int | None = None, **attrs: Any) -> Any:
            if fixed and outputs is None:
                inputs = _with_named_inputs(fixed, positional, attrs) if attrs else positional
                return builder._graph.emit(name, inputs, attrs, 1, builder._graph.opset)[0]
            inputs = _with_named_inputs(schema, positional, attrs) if schema else positional
            if outputs is None:
                outputs = _default_output_count(schema, inputs, attrs) if schema else 1
            results = builder.emit(name, inputs, attrs, outputs)
            return results[0] if len(results) == 1 and name != "Split" else results

        call.__name__, call.__doc__ = name, schema.source.doc if schema else None
        setattr(self, name, call)
        return call


def _hint(name: str) -> str:
    """What to write in place of a name that is no op, such as one of PyTorch's or NumPy's functions."""
    if not name.islower():
        return suggestion(name, op_names()) or ""
    spelled = next((op for op in op_names() if op.lower() == name.replace("_", "").lower()), None)
    choices = [f"b.op.{spelled}"] if spelled else []
    if not name.startswith("_") and hasattr(Value, name):
        choices.append(f"x.{name}()")
    elif name in import_module("builder.xp").__all__:
        choices.append(f"xp.{name}")
    return f"Write {' or '.join(choices)}." if choices else suggestion(name, op_names()) or ""


def _has_fixed_arity(schema: Schema) -> bool:
    """Whether the op has one output and no variadic input, and so no subgraph."""
    return len(schema.outputs) == 1 and not any(port.variadic for port in (*schema.inputs, *schema.outputs))


def _with_named_inputs(schema: Schema, positional: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[Any, ...]:
    """Moves the inputs among `keywords` to their places. A variadic input may be one list of values."""
    if len(positional) == len(schema.inputs) > 0 and schema.inputs[-1].variadic:
        *fixed, last = positional
        if isinstance(last, list | tuple) and any(isinstance(item, Value) for item in last):
            return (*fixed, *last)
    ports = [port for port in schema.inputs[len(positional) :] if not port.variadic]
    named = [keywords.pop(port.name, None) if port.name not in schema.attributes else None for port in ports]
    return (*positional, *named)


def _default_output_count(schema: Schema, inputs: tuple[Any, ...], attrs: dict[str, Any]) -> int:
    if schema.op == "Split":
        sizes = inputs[1] if len(inputs) > 1 and inputs[1] is not None else attrs.get("split")
        shape = (len(sizes),) if isinstance(sizes, list | tuple) else getattr(sizes, "shape", None)
        if shape and isinstance(shape[0], int):
            return shape[0]
        if isinstance(count := attrs.get("num_outputs"), int):
            return count
        raise BuildError("Split needs its number of results: give `split`, `num_outputs` or `outputs=`.")
    if schema.op == "BatchNormalization" and attrs.get("training_mode"):
        return 3
    for name, extra in (("then_branch", 0), ("body", schema.op == "Loop")):
        if isinstance(body := attrs.get(name), onnx.GraphProto):
            return len(body.output) - extra
    return schema.source.min_output or len(schema.outputs)
