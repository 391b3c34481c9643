"""`b.inline`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property

from builder._api.base import BuilderBase
from builder._ir.value import Operand, Value
from builder._util.collector import collector_paused
from builder._util.journal import check_name
from verify._exports import ModelOrPath


class Inlining(BuilderBase):
    """The Builder's method that applies another model."""

    def inline(
        self,
        model_or_path: ModelOrPath,
        inputs: Mapping[str, Operand],
        prefix: str | None = None,
        *,
        params: Sequence[str] | str = (),
        constants: Sequence[str] | str = (),
        tied: Sequence[Sequence[str]] = (),
        accept_guesses: bool = False,
    ) -> dict[str, Value]:
        """Applies another model, of any opset, to values of this builder.

        Its weights become params and states, as with `from_onnx`. A second call with the same model and prefix
        shares them.

        Args:
            model_or_path: A `ModelProto`, or the path of a model file.
            inputs: A value for each of the model's inputs, by name.
            prefix: Goes before the names of its weights, with a dot.
            params: As for `from_onnx`. Here and in the next two, names are the model's own, without the prefix.
            constants: As for `from_onnx`.
            tied: As for `from_onnx`.
            accept_guesses: As for `from_onnx`.

        Returns:
            The model's outputs, by name.

        Raises:
            BuildError: An input is missing or does not fit, or a different model has weights of the same names.
            verify.VerifyError: The model is invalid, or one of its nodes does not fit these sizes.

        Example:
            >>> old = Builder(opset=11)
            >>> model = old.to_onnx({"y": old.input("x", "float32", [2]) * old.param("w", [2.0, 3.0])})
            >>> b = Builder()
            >>> once = b.inline(model, {"x": [1.0, 1.0]}, "scale")["y"]
            >>> twice = b.inline(model, {"x": once}, "scale")["y"]
            >>> b.run(twice).tolist(), list(b.params)
            ([4.0, 9.0], ['scale.w'])
        """
        from builder._models.importing.plan import Stated
        from builder._models.inline import inline

        graph, stated = self._graph, Stated.of(params, constants, tied, accept_guesses)
        stem = graph.prefix if prefix is None else f"{graph.prefix}{check_name(prefix)}."
        with collector_paused():
            return inline(graph, model_or_path, inputs, stem, stated, self._inlined)

    @cached_property
    def _inlined(self) -> dict[str, bytes]:
        return {}
