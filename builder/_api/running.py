"""The Builder's methods that run, export and save values. Each imports its machinery at its first call."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, overload

import onnx

from builder._api.base import BuilderBase
from builder._ir.lock import reads_weights
from builder._ir.value import Value
from builder._runtime.feeds import Feeds
from verify._exports import Array

if TYPE_CHECKING:
    from builder._runtime.evaluate import Evaluator


class Running(BuilderBase):
    """The Builder's `run`, `to_onnx` and `save`."""

    @cached_property
    def _evaluator(self) -> Evaluator:
        from builder._runtime.evaluate import Evaluator

        return Evaluator(self._graph)

    @overload
    def run(
        self,
        values: Value,
        feeds: Feeds | None = None,
        training: bool = False,
        *,
        providers: Sequence[Any] | None = None,
    ) -> Array: ...
    @overload
    def run(
        self,
        values: Mapping[str, Value],
        feeds: Feeds | None = None,
        training: bool = False,
        *,
        providers: Sequence[Any] | None = None,
    ) -> dict[str, Array]: ...
    @overload
    def run(
        self,
        values: Sequence[Value],
        feeds: Feeds | None = None,
        training: bool = False,
        *,
        providers: Sequence[Any] | None = None,
    ) -> list[Array]: ...
    def run(
        self, values: Any, feeds: Feeds | None = None, training: bool = False, *, providers: Sequence[Any] | None = None
    ) -> Any:
        """Computes values on onnxruntime with the current weights. Changes no state.

        Args:
            values: A value, or a list or dict of values.
            feeds: An array or a list for each input that `values` depend on, by name or by Value. A key may
                also be a weight, or a computed value, which then needs none of the inputs behind it.
            training: The value of `b.training` in this run.
            providers: onnxruntime's execution providers, as for a `Trainer`. By default, the CPU's.

        Returns:
            NumPy arrays, in the same form as `values`.

        Raises:
            FeedError: A feed is missing, or does not fit its input.
            RunError: onnxruntime refused to load or to run the graph.

        Example:
            >>> b = Builder()
            >>> x = b.input("x", "int64", ["N"])
            >>> b.run({"twice": x * 2}, {"x": [1, 2]})["twice"].tolist()
            [2, 4]
        """
        if isinstance(values, Mapping):
            return dict(zip(values, self.run(list(values.values()), feeds, training, providers=providers), strict=True))
        if isinstance(values, list | tuple):
            return self._evaluator.run(values, {} if feeds is None else feeds, bool(training), providers)
        return self.run([values], feeds, training, providers=providers)[0]

    @reads_weights
    def to_onnx(self, outputs: Mapping[str, Value], opset: int | None = None) -> onnx.ModelProto:
        """Exports an inference model, simplified and checked, with the current weights as its initializers.

        Args:
            outputs: The model's outputs, by name. It has only the inputs that these need.
            opset: The model's opset. By default the builder's.

        Raises:
            ConversionError: Some nodes have no exact form at that opset.
            BuildError: An input or output has an unknown rank, or the weights exceed protobuf's limit. See `save`.

        Example:
            >>> b = Builder()
            >>> model = b.to_onnx({"y": b.input("x", "float32", ["N"]).relu()}, opset=13)
            >>> [node.op_type for node in model.graph.node]
            ['Relu']
        """
        from builder._models.export import export

        return export(self._graph, outputs, opset)

    @reads_weights
    def save(
        self,
        path: str | os.PathLike[str],
        outputs: Mapping[str, Value],
        opset: int | None = None,
        *,
        external_data: bool | None = None,
    ) -> None:
        """Writes the model that `to_onnx` would give to a file, atomically and at any size.

        Args:
            path: The model file. Its extension may select one of ONNX's text formats.
            outputs: As for `to_onnx`.
            opset: As for `to_onnx`.
            external_data: Whether the weights go to `<path>.data`. By default they do above 256 MiB.

        Raises:
            ConversionError: Some nodes have no exact form at that opset.
            OSError: The file cannot be written.
        """
        from builder._models.export import export
        from builder._models.saving import save

        save(path, partial(export, self._graph, outputs, opset), external_data)
