"""Which weights a trainer trains, and which assignments it runs."""

import re
import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from itertools import chain
from typing import Any

from attrs import frozen

from builder._ir.graph import Graph
from builder._ir.statistics import after_step, live_up_to_statistics, updates_in
from builder._ir.value import Value
from builder._ir.walk import Live
from builder._util.errors import BuildError
from builder._util.origin import user_stacklevel
from builder.optim._base import Optimizer

Selection = Iterable[Value | str] | Value | str
Params = Iterable[Value | str | Mapping[str, Any]] | Value | str

_MAX_DOUBTS = 5  # that an error spells out
# The last parts of PyTorch's names, such as "bias", "in_proj_bias" and "weight_hh_l0_reverse".
_PYTORCH_NAME = re.compile(r"((in|q|k|v)_proj_)?(?P<role>weight|bias)(_[kv]|_(ih|hh|hr)(_l\d+(_reverse)?)?)?")
# The roles of an op's inputs after the first.
_INPUT_ROLES = {
    "MatMul": ("weight",),
    **dict.fromkeys(["Conv", "ConvTranspose", "Gemm"], ("weight", "bias")),
    **dict.fromkeys(["RNN", "GRU", "LSTM"], ("weight", "weight", "bias")),
}


@frozen
class ParamGroup:
    """The optimizer settings that some weights share. `lr` is the name of their learning rate in the state."""

    optimizer: Optimizer
    lr: str = "optim.lr"


def select_params(
    graph: Graph, params: Params | None, optimizer: Optimizer
) -> tuple[dict[Value, ParamGroup], dict[str, list[Value]]]:
    """Returns the parameter group of each weight to train, and the weights that each value or glob selects."""
    default = ParamGroup(optimizer)
    items, left_out = _without_exclusions(graph, params)
    if items is None:
        return {weight: default for weight in graph.params.values() if weight not in left_out}, {}
    groups: dict[Value, ParamGroup] = {}
    chosen: dict[str, list[Value]] = {}
    for index, item in items.items():
        group = _group(item, optimizer, index) if isinstance(item, Mapping) else default
        own, not_own = _without_exclusions(graph, item["params"] if isinstance(item, Mapping) else [item])
        found = select(graph, ["*"] if own is None else own.values(), graph.params, "param")
        found = {
            label: [w for w in weights if w not in left_out and w not in not_own] for label, weights in found.items()
        }
        chosen |= {label: weights for label, weights in found.items() if weights}
        for weight in chain.from_iterable(found.values()):
            if group is default:
                groups.setdefault(weight, default)
            elif groups.get(weight, default) is default or groups[weight] is group:
                groups[weight] = group
            else:
                raise BuildError(
                    f"{weight.name!r} is in two groups. Keep it in one, or give the wider glob without a dict: "
                    "it then stands for the weights that no group has."
                )
    # A copy that a checkpoint has untied goes on training with its original.
    for name, stand_in in graph.metadata.provenance.stand_ins.items():
        if name in graph.params and graph.params[stand_in.pieces[0]] in groups:
            groups.setdefault(graph.params[name], groups[graph.params[stand_in.pieces[0]]])
    return groups, chosen


def listed_params(params: Params | None) -> list[Any] | None:
    """`params` as a list, which can be read more than once."""
    return None if params is None else [params] if isinstance(params, Value | str | Mapping) else list(params)


def _without_exclusions(graph: Graph, params: Params | None) -> tuple[dict[int, Any] | None, set[Value]]:
    """Returns the items by index, or None for all weights, and the weights that globs with a "!" leave out."""
    items = dict(enumerate(listed_params(params) or ()))
    globs = [items.pop(index)[1:] for index, item in list(items.items()) if _is_exclusion(graph, item)]
    doubted = {
        name: None for doubt in graph.metadata.provenance.doubts for name in doubt.names if name not in graph.params
    }
    excluded = [glob for glob in globs if _matches(graph, glob, graph.params) or not _named(doubted, [glob])]
    left_out = set(chain.from_iterable(select(graph, excluded, graph.params, "param").values()))
    return None if params is None or (globs and not items) else items, left_out


def _is_exclusion(graph: Graph, item: object) -> bool:
    return isinstance(item, str) and item.startswith("!") and item not in graph.params


def _named(names: Iterable[str], globs: Sequence[str]) -> set[str]:
    return {name for name in names if any(name == glob or fnmatchcase(name, glob) for glob in globs)}


def check_roles(graph: Graph, loss: Value, params: Params | None, trained: Collection[str]) -> None:
    """Refuses to train an imported tensor whose role is in doubt, or to pass over one that `params` asks for."""
    provenance = graph.metadata.provenance
    if not provenance.doubts:
        return
    items = [item["params"] if isinstance(item, Mapping) else item for item in listed_params(params) or ()]
    items = [part for item in items for part in listed_params(item) or ()]
    excluded = [item[1:] for item in items if _is_exclusion(graph, item)]
    globs = [item for item in items if isinstance(item, str)] if len(items) > len(excluded) else ["*"]
    read = {value.name for value in Live([loss]).leaves}
    uses_model = not read.isdisjoint(provenance.reasons)
    others = {name for doubt in provenance.doubts for name in doubt.names if name not in graph.params}
    others = {name for name in others if name in read or (uses_model and name not in provenance.reasons)}
    wanted = {*trained, *(_named(others, globs) - _named(others, excluded))}
    if doubts := [doubt for doubt in provenance.doubts if not wanted.isdisjoint(doubt.names)]:
        lines = [f"{doubt.problem} {doubt.fix}" for doubt in doubts[:_MAX_DOUBTS]]
        rest = [name for doubt in doubts[_MAX_DOUBTS:] for name in doubt.names]
        raise BuildError(
            "\n  ".join(["The imported model does not tell how some of its tensors should train.", *lines])
            + f"\n  The same holds for {rest!s:.400}" * bool(rest)
            + "\nOr give from_onnx accept_guesses=True, to train them as `onnxwright weights FILE` lists them."
        )


def _group(item: Mapping[str, Any], optimizer: Optimizer, index: int) -> ParamGroup:
    options = {name: value for name, value in item.items() if name != "params"}
    known = optimizer._options()
    if "params" not in item or not set(options) <= set(known):
        raise BuildError(f"A group has the keys {list(item)}. Give it 'params', and any of {known}.")
    return ParamGroup(optimizer._with_options(options), f"optim.lr_{index}" if "lr" in options else "optim.lr")


def select(graph: Graph, selection: Selection, among: Mapping[str, Value], what: str) -> dict[str, list[Value]]:
    """Maps each item of `selection`, a value or a glob of names, to the values that it selects."""
    chosen = {}
    for item in [selection] if isinstance(selection, Value | str) else selection:
        if isinstance(item, str):
            label = item
            chosen[label] = [among[item]] if item in among else _matches(graph, item, among)
        else:
            graph.check_own(item)
            label = item.name
            chosen[label] = [item] if among.get(label) is item else []
        if not chosen[label]:
            raise BuildError(f"{label!r} matches no {what}. Choose from: {list(among)!s:.400}")
    return chosen


def _matches(graph: Graph, glob: str, among: Mapping[str, Value]) -> list[Value]:
    """Matches a glob. One that ends in ".bias" or ".weight" also matches biases or weights with other names."""
    modules, _, role = glob.rpartition(".")
    uses = _imported_roles(graph) if role in ("weight", "bias") else {}

    def matches(name: str, value: Value) -> bool:
        module, _, last = name.rpartition(".")
        known = _PYTORCH_NAME.fullmatch(last)
        own_role = known["role"] if known else uses.get(value)
        return fnmatchcase(name, glob) or (own_role == role and fnmatchcase(module, modules))

    tied = {alias: among[name] for alias, name in graph.weights.tied.items() if name in among}
    return list(dict.fromkeys(value for name, value in {**among, **tied}.items() if matches(name, value)))


def _imported_roles(graph: Graph) -> dict[Value, str]:
    """Tells weights from biases by how an imported model uses them, since exporters rename what they fold."""
    return {
        value: role
        for node in Live(graph.metadata.outputs.values()).nodes
        for value, role in zip(node.inputs[1:], _INPUT_ROLES.get(node.op, ()), strict=False)
        if value is not None and value._kind == "param"
    }


def assignments(graph: Graph, results: Sequence[Value], updates: Selection | None) -> dict[Value, Value]:
    """Maps each state that a step with these `results` assigns to its value after the step."""
    live = live_up_to_statistics(graph, results)
    read = {graph.assignments.state_of[value] for value in live.values if value in graph.assignments.state_of}
    updated = {state for update in updates_in(live) for state in update.states}
    named = set(chain.from_iterable(select(graph, () if updates is None else updates, graph.states, "state").values()))
    assigned, idle = {}, []
    for state in graph.states.values():
        if graph.read(state) is graph.assignments.stored[state]:
            continue
        if state in updated or (state in read and state in graph.assignments.by_user):
            assigned[state] = after_step(graph, state, all_updates=False)
        elif state in named:
            assigned[state] = after_step(graph, state, all_updates=True)
        elif state in graph.assignments.by_user:
            idle.append(state.name)
    if idle:
        warn(
            f"This trainer does not run the assignments to {idle}, which its loss and metrics do not read. "
            "To run them, name the states in updates=[...]."
        )
    return assigned


def warn(message: str) -> None:
    warnings.warn(message, stacklevel=user_stacklevel())
