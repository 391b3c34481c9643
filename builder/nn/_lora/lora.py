"""nn.LoRA."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from typing import Any, Generic, TypeVar, cast

import numpy as np

from builder._ir.graph import Graph
from builder._ir.lock import reads_weights, writes_weights
from builder._ir.node import Node
from builder._ir.outputs import read_named
from builder._ir.public_nodes import rewrite_nodes
from builder._ir.value import Value
from builder._ir.walk import Live
from builder._util.arguments import check_fraction, check_int
from builder._util.collector import collector_paused
from builder._util.errors import BuildError, CheckpointError
from builder.nn._lora import files
from builder.nn._lora.adapters import Adapter, adapted, merged
from builder.nn._lora.products import Product, find_products
from builder.nn._lora.targets import adapter_names, choose, is_module_path
from verify._exports import Array

Outputs = TypeVar("Outputs", Value, Mapping[str, Value], Sequence[Value])


class LoRA(Generic[Outputs]):
    """Low-rank adapters on a model's products by a weight: each computes with `weight + alpha / rank * B @ A`.

    The model itself stays as it is. `outputs` are those of a copy with the adapters, which at first change nothing.

    Args:
        outputs: The model's outputs: a dict such as `b.outputs`, a list, or one value.
        targets: Globs of the names of modules, nodes or weights. One may leave out the start of a dotted path, as
            "q_proj" does. One that starts with "!" leaves products out.
        rank: The inner size of `B @ A`.
        alpha: Scales the change. By default `rank`.
        dropout: The probability with which an element of an adapter's input is zeroed in training.

    Raises:
        BuildError: A target matches no product by a weight, or one that cannot be adapted.

    Example:
        >>> b = Builder()
        >>> y = nn.Linear(16, name="fc")(b.input("x", "float32", ["N", 32]))
        >>> lora = nn.LoRA({"y": y}, "fc", rank=2)
        >>> lora.parameters()
        [<Value 'fc.lora_A.weight': float32 [2, 32]>, <Value 'fc.lora_B.weight': float32 [16, 2]>]
        >>> [node.op_type for node in b.to_onnx(lora.merged()).graph.node]
        ['Gemm']
    """

    def __init__(
        self,
        outputs: Outputs,
        targets: Iterable[str] | str,
        rank: int = 8,
        alpha: float | None = None,
        *,
        dropout: float = 0.0,
    ) -> None:
        globs = list(targets) if isinstance(targets, Iterable) and not isinstance(targets, str) else [targets]
        if not globs or not all(isinstance(glob, str) for glob in globs):
            raise BuildError(f'targets is {targets!r:.80}. Give names or globs, such as ["q_proj", "*.v_proj"].')
        graph = _graph_of(outputs)
        with graph.journal, collector_paused():
            model, live, names = _survey(graph, outputs)
            self._adapt(outputs, model, choose(names, globs, live), rank, alpha, dropout)

    def _adapt(
        self,
        outputs: Outputs,
        model: dict[str, Value],
        names: dict[Product, str],
        rank: int,
        alpha: Any,
        dropout: float,
    ) -> None:
        self._graph, self._model = _graph_of(outputs), model
        self._given: object = outputs
        self._rank, self._dropout = check_int("rank", rank), check_fraction("dropout", dropout)
        if alpha is not None and not (isinstance(alpha, Real) and 0 < float(alpha) < math.inf):
            raise BuildError(f"alpha is {alpha!r:.80}. Give a number above 0.")
        self._alpha = float(self._rank if alpha is None else alpha)
        self._adapters: dict[str, Adapter] = {}
        for product, name in names.items():
            if name not in self._adapters:
                self._adapters[name] = Adapter.declare(name, product, rank, self._alpha / rank, self._dropout)
        self._products = {product: self._adapters[name] for product, name in names.items()}
        self._outputs = adapted(self._graph, model, self._products)

    @classmethod
    def from_file(cls, outputs: Outputs, path: str | os.PathLike[str]) -> LoRA[Outputs]:
        """Adds the adapters that a file holds, with its targets, rank and alpha. `path` is as for `load`.

        Raises:
            CheckpointError: The file does not fit the model, or does not say what its alpha is.
        """
        file, graph, lora = files.read(path), _graph_of(outputs), cls.__new__(cls)
        if "lora_alpha" not in file.config:
            raise CheckpointError(f"{file.path!r} has no adapter_config.json beside it. Use LoRA(..., alpha=).load.")
        rank = len(next(iter(file.factors.values()))[0])
        with graph.journal, collector_paused():
            model, live, names = _survey(graph, outputs)
            wanted = set(_paired(file, list(dict.fromkeys(names.values()))).values())
            chosen = choose({product: name for product, name in names.items() if name in wanted}, ["*"], live)
            lora._adapt(outputs, model, chosen, rank, file.config["lora_alpha"], file.config.get("lora_dropout", 0))
            lora._take(file)
        return lora

    @property
    def outputs(self) -> Outputs:
        """The outputs of the adapted model, in the form in which they were given."""
        return cast(Outputs, self._like_given(self._outputs))

    def parameters(self) -> list[Value]:
        """The factors A and B of each adapter. Give them to a `Trainer` as `params`, so that nothing else trains."""
        return [factor for adapter in self._adapters.values() for factor in (adapter.a, adapter.b)]

    def named_parameters(self) -> list[tuple[str, Value]]:
        """Pairs each of `parameters()` with its name, such as "layers.0.q_proj.lora_A.weight"."""
        return [(factor.name, factor) for factor in self.parameters()]

    @reads_weights
    def merged(self) -> Outputs:
        """The outputs of a copy of the model that has the adapters' present changes in its weights, and no new node.

        The model and the adapters stay as they are. Later training does not reach the merged weights.

        Raises:
            BuildError: An adapted weight is quantized.
        """
        with collector_paused():
            return cast(Outputs, self._like_given(merged(self._graph, self._model, self._products)))

    @reads_weights
    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the adapters, and nothing else, in peft's format.

        Args:
            path: A folder for adapter_model.safetensors and adapter_config.json, or one .safetensors file.
        """
        arrays = self._graph.weights.arrays
        factors = {name: (arrays[each.a.name], arrays[each.b.name]) for name, each in self._adapters.items()}
        alpha = int(self._alpha) if self._alpha.is_integer() else self._alpha
        settings = {"r": self._rank, "lora_alpha": alpha, "lora_dropout": self._dropout}
        named = {is_module_path(adapter.name, product) for product, adapter in self._products.items()}
        files.write(path, factors, settings, is_partly_named=len(named) > 1)

    def load(self, path: str | os.PathLike[str]) -> None:
        """Replaces the adapters by those that `save` or peft wrote. For a file with another alpha, B is rescaled.

        Args:
            path: The folder, or the .safetensors file.

        Raises:
            CheckpointError: The file has other targets or another rank, or is not plain LoRA.
        """
        self._take(files.read(path))

    @writes_weights
    def _take(self, file: files.AdapterFile) -> None:
        names = _paired(file, list(self._adapters))
        if missing := sorted(self._adapters.keys() - names.values()):
            raise CheckpointError(f"{file.path!r} has no adapters for {missing!s:.300}. {_FROM_FILE}")
        arrays: dict[str, Array] = {}
        for name, (a, b) in file.factors.items():
            adapter = self._adapters[names[name]]
            if (a.shape, b.shape) != (adapter.a.shape, adapter.b.shape):
                fix = f"Its rank is {len(a)}. {_FROM_FILE}" if len(a) != self._rank else "It is for another model."
                raise CheckpointError(
                    f"In {file.path!r}, the factors of {name!r} are {list(a.shape)} and {list(b.shape)}, but here they "
                    f"are {list(adapter.a.shape)} and {list(adapter.b.shape)}. {fix}"
                )
            arrays[adapter.a.name] = a.astype(adapter.a.dtype)
            arrays[adapter.b.name] = b.astype(adapter.b.dtype) * (file.scale(name, self._alpha) / adapter.scale)
        if spoiled := [name for name, array in arrays.items() if not np.isfinite(array).all()]:
            raise CheckpointError(f"In {file.path!r}, {spoiled[0]!r} has a NaN or an infinity. Use an earlier file.")
        self._graph.weights.arrays.update(arrays)

    def _like_given(self, named: dict[str, Value]) -> Any:
        if isinstance(self._given, Value):
            return named["0"]
        if isinstance(self._given, Mapping):
            return dict(named)
        return list(named.values())

    def __repr__(self) -> str:
        count = sum(math.prod(factor.shape) for factor in self.parameters())
        return f"<LoRA of rank {self._rank}, alpha {self._alpha:g}: {len(self._adapters)} adapters, {count:,} weights>"


_FROM_FILE = "LoRA.from_file(outputs, path) takes the targets and the rank from the file."


def _paired(file: files.AdapterFile, ours: list[str]) -> dict[str, str]:
    if (names := files.pair_names(file, ours)) is None:
        raise CheckpointError(
            f"{file.path!r} has adapters for {[name for name in file.factors if name not in ours]!s:.300}, which are "
            f"not among {ours!s:.300}. Use the model that it was made for. {_FROM_FILE}"
        )
    return names


def _named(outputs: Any) -> Mapping[str, Value]:
    if isinstance(outputs, Mapping):
        return outputs
    values: Any = outputs if isinstance(outputs, list | tuple) else [outputs]
    return {str(index): value for index, value in enumerate(values)}


def _graph_of(outputs: object) -> Graph:
    first = next(iter(_named(outputs).values()), None)
    if not isinstance(first, Value):
        raise BuildError(f"LoRA takes a model's outputs, such as b.outputs or model(x), not {outputs!r:.80}.")
    return first._graph


def _survey(graph: Graph, outputs: object) -> tuple[dict[str, Value], Live, dict[Product, str]]:
    """The outputs by name, with no product hidden in a local function, their nodes, and the names of the products."""

    def inlined(_: Node, node: Node) -> Sequence[Value] | None:
        return list(node.inline(node)) if node.inline else None

    model = read_named(graph, _named(outputs), "outputs")
    live = Live(model.values())
    while any(node.inline for node in live.nodes):
        model = rewrite_nodes(graph, model, inlined)
        live = Live(model.values())
    return model, live, adapter_names(find_products(live), live)
