"""The activation functions of RNN, GRU and LSTM."""

from collections.abc import Callable

from attrs import frozen

from builder._ir.array.core import op
from builder._ir.node import Node
from builder._ir.value import Value
from builder._ops.versions import Unsupported

Activation = Callable[[Value], Value]


@frozen
class _Function:
    apply: Callable[..., Value]
    defaults: dict[str, float | None]  # of the numbers that it takes; None where the spec has none


def _standard(name: str, **defaults: float) -> _Function:
    return _Function(lambda x, **numbers: op(name, x, **numbers), {**defaults})


_FUNCTIONS = {
    **{name.lower(): _standard(name) for name in ("Relu", "Tanh", "Sigmoid", "Softsign", "Softplus")},
    "leakyrelu": _standard("LeakyRelu", alpha=0.01),
    "thresholdedrelu": _standard("ThresholdedRelu", alpha=1.0),
    "hardsigmoid": _standard("HardSigmoid", alpha=0.2, beta=0.5),
    "elu": _standard("Elu", alpha=1.0),
    "affine": _Function(lambda x, alpha, beta: x * alpha + beta, {"alpha": None, "beta": None}),
    "scaledtanh": _Function(lambda x, alpha, beta: (x * beta).tanh() * alpha, {"alpha": None, "beta": None}),
}
_USUAL = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}


def activations(node: Node, directions: int) -> list[list[Activation]]:
    """The node's functions (f, g and h in the spec) for each direction."""
    count = len(_USUAL[node.op])
    names = list(node.attrs.get("activations") or _USUAL[node.op] * directions)[: count * directions]
    if len(names) < count * directions or not all(name.lower() in _FUNCTIONS for name in names):
        raise Unsupported(f"Its activations are {names}. Name {count} of the spec's functions for each direction.")
    alphas, betas = (_numbers(node, names, kind) for kind in ("alpha", "beta"))
    functions = [_bound(name, alpha | beta) for name, alpha, beta in zip(names, alphas, betas, strict=True)]
    return [functions[start : start + count] for start in range(0, len(functions), count)]


def _bound(name: str, numbers: dict[str, float]) -> Activation:
    return lambda x: _FUNCTIONS[name.lower()].apply(x, **numbers)


def _numbers(node: Node, names: list[str], kind: str) -> list[dict[str, float]]:
    """Each function's alpha or beta. Those that take one consume the node's list in their order."""
    given = list(node.attr(f"activation_{kind}") or ())
    left = iter(given)
    numbers: list[dict[str, float]] = []
    for position, name in enumerate(names):
        defaults = _FUNCTIONS[name.lower()].defaults
        if kind not in defaults:
            numbers.append({})
            continue
        stated = next(left, None)
        number = defaults[kind] if stated is None else stated
        if number is None or _runtime_differs(node, name, position, given, stated):
            problem = "has no default" if number is None else "onnxruntime reads otherwise than the spec"
            raise Unsupported(
                f"{name} takes a number from activation_{kind}, which {problem}. "
                f"State it{', once for each direction' if node.op == 'RNN' else ''}."
            )
        numbers.append({kind: number})
    return numbers


def _runtime_differs(node: Node, name: str, position: int, given: list[float], stated: float | None) -> bool:
    """onnxruntime's default is 0 for ThresholdedRelu, and for all in RNN, which indexes the list by direction."""
    if node.op == "RNN":
        return stated is None or given[position : position + 1] != [stated]
    return stated is None and name.lower() == "thresholdedrelu"
