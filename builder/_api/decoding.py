"""`b.without_cache`."""

from __future__ import annotations

import re
from collections.abc import Mapping

import numpy as np

from builder._api.base import BuilderBase
from builder._ir.array import core
from builder._ir.array.elementwise import where
from builder._ir.graph import Graph
from builder._ir.outputs import read_named
from builder._ir.public_nodes import rewrite_nodes
from builder._ir.value import Value
from builder._ir.walk import Live
from builder._util.collector import collector_paused
from builder._util.errors import BuildError

# The names of Hugging Face's exports and of onnxruntime's, such as "past_key_values.0.key" and "past_key_0".
_PAST = re.compile(r"past_key_values\.\d+\.(decoder\.|encoder\.)?(key|value)|past_((key|value)_((self|cross)_)?)?\d+")
_TOKENS = "decoder_input_ids", "input_ids", "inputs_embeds"


class Decoding(BuilderBase):
    """The Builder's method for language models that were exported for decoding."""

    def without_cache(self, outputs: Mapping[str, Value]) -> dict[str, Value]:
        """Copies a language model so that it reads whole sequences from their start, as training does.

        The copy needs no `past_key_values.*`, `position_ids` or `use_cache_branch`. Its past is empty, and its
        positions count the tokens that `attention_mask` keeps.

        Args:
            outputs: The values to copy, by name.

        Returns:
            The copies of `outputs`, under the same names. They share the model's weights.

        Raises:
            BuildError: The model has none of those inputs, or the length of its past is fixed.

        Example:
            >>> b = Builder()
            >>> ids = b.input("input_ids", "int64", ["N", "T"])
            >>> y = ids + b.input("position_ids", "int64", ["N", "T"])
            >>> b.run(b.without_cache({"y": y})["y"], {"input_ids": [[10, 10, 10]]}).tolist()
            [[10, 11, 12]]
        """
        graph = self._graph
        outputs = read_named(graph, outputs, "outputs")
        fed = [leaf for leaf in Live(outputs.values()).leaves if leaf._kind == "input"]
        with graph.journal, collector_paused():
            inputs = {x: graph.assume(new, x._type) for x in fed if (new := _at_the_start(graph, x)) is not None}
            if not inputs:
                raise BuildError(
                    f"Of the inputs {[x.name for x in fed]!s:.300}, none is named like past_key_values.0.key or "
                    "position_ids. A model without a cache can be trained as it is."
                )
            return rewrite_nodes(graph, outputs, lambda *_: None, inputs=inputs)


def _at_the_start(graph: Graph, x: Value) -> Value | None:
    """What an input holds when no token has been read yet. None for one that the user feeds."""
    if x.name == "use_cache_branch":
        return graph.constant(np.zeros(core.fixed_shape(x) or (), x.dtype))
    if x.name == "position_ids":
        return _positions(graph, x)
    return _empty_past(graph, x) if _PAST.fullmatch(x.name) else None


def _tokens(graph: Graph) -> Value:
    tokens = next((graph.inputs[name] for name in _TOKENS if name in graph.inputs), None)
    if tokens is None or len(tokens.shape or ()) < 2:
        raise BuildError(f"The model needs one of the inputs {list(_TOKENS)}, with the axes [batch, tokens].")
    return tokens


def _positions(graph: Graph, x: Value) -> Value:
    tokens = _tokens(graph)
    if x.shape is not None and x.ndim != 2:
        raise BuildError(f"position_ids is {x._type}, and not [batch, tokens]. Feed it and the empty past yourself.")
    mask = graph.inputs.get(tokens.name.partition("input")[0] + "attention_mask")
    if mask is None or mask.shape is None or mask.ndim != 2:
        mask = core.full(graph, core.dims(tokens)[:2], 1, x.dtype)
    kept = mask != mask._graph.constant(np.zeros((), mask.dtype))
    return where(kept, kept.astype(x.dtype).cumsum(1) - 1, 0)


def _empty_past(graph: Graph, x: Value) -> Value:
    """Zeros of the shape [batch, heads, 0, width], with any axis before that, as for keys stacked on values."""
    sizes = list(x.shape or ())
    if len(sizes) < 4 or isinstance(sizes[-2], int) or not all(isinstance(n, int) for n in (sizes[-3], sizes[-1])):
        raise BuildError(
            f"{x.name!r} is {x._type}, and not [batch, heads, past, width] with a past of any length and fixed heads. "
            "Export the model without a cache, or feed its inputs yourself."
        )
    dims = core.dims(x)
    return core.full(graph, [*dims[:-4], core.dims(_tokens(graph))[0], dims[-3], 0, dims[-1]], 0, x.dtype)
