"""`trainer.profile`: where the time of a step goes, by onnxruntime's profiler."""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any, get_args

import onnx
from attrs import frozen

from builder._cpu.tuning import tune
from builder._ir.graph import Graph
from builder._ir.value import Value
from builder._ir.walk import Live
from builder._onnx.header import all_nodes
from builder._onnx.writer import Writer
from builder._ops import traits
from builder._runtime.feeds import Feeds, check_feeds
from builder._runtime.session import explained, open_session, output_name, session_options, write_for_session
from builder._train.state import State
from builder._train.step.graph import Step
from builder._util.errors import RunError
from builder._util.origin import Origin, Phase
from builder._util.table import table
from verify._exports import Array

Times = dict[str, dict[str, float]]
_PHASES = get_args(Phase)
_UNPLACED = Origin("onnxruntime's own nodes")
_MOST_ROWS = 15
_KERNEL = "_kernel_time"


@frozen(repr=False)
class Profile:
    """Seconds a step, as in `by_layer["conv_0"]["backward"]`, the slowest first. Prints as two tables."""

    by_layer: Times
    by_line: Times

    def __repr__(self) -> str:
        return f"{_table('Layer', self.by_layer)}\n\n{_table('Line', self.by_line)}"


def profile(step: Step, state: State, feeds: Feeds, runs: int, threads: int | None, providers: Any) -> Profile:
    """In a session of its own, whose results are dropped."""
    graph, outputs = _with_updates_at_their_layers(step)
    written = write_for_session(graph, {output_name(index): value for index, value in enumerate(outputs)})
    arrays = check_feeds(feeds, state.graph.inputs, [value for value in written.inputs if value._kind == "input"])
    arrays |= {value.name: state[value.name] for value in written.inputs if value._kind != "input"}
    events, optimized = _record(written, arrays, 1 + runs, threads, providers)
    counts = _microseconds(events)
    if len(counts) <= runs:
        raise RunError("The runs have more nodes than onnxruntime's profiler holds. Lower runs=, or loop less.")
    origins = _origins(written, optimized)
    # The first run allocates. A median for each node keeps other processes out of the figures.
    seconds = [(origins.get(name, _UNPLACED), median(run[name] for run in counts[1:]) / 1e6) for name in counts[-1]]
    return Profile(_grouped(seconds, lambda origin: origin.layer or str(origin)), _grouped(seconds, str))


def _with_updates_at_their_layers(step: Step) -> tuple[Graph, list[Value]]:
    """The tuned step, in which the nodes that update one weight alone have the origin of its first reader."""
    outputs = [step.loss, *step.probes, *step.metrics.values(), *step.after.values()]
    copy, _ = tune(step.graph, outputs, step.cotangents(outputs))
    live = Live(copy.outputs)
    readers = {x: node.origin for node in reversed(live.nodes) for x in node.operands if node.origin.phase == "forward"}
    sources: dict[Value, list[Value]] = {}
    for source, value in live.dependencies():
        if value._origin.phase == "update":
            sources.setdefault(value, []).append(source)
    places: dict[Value, set[Origin]] = {}
    pending = [(copy[step.after[w.name]], readers[copy[w]]) for w in step.trained if copy[w] in readers]
    while pending:
        value, origin = pending.pop()
        seen = places.setdefault(value, set())
        if origin not in seen and len(seen) < 2:
            seen.add(origin)
            pending += [(source, origin) for source in sources.get(value, ())]
    for value, (origin, *others) in places.items():
        if value._node and value in sources and not others:
            value._node.origin = origin._replace(phase="update")
    return copy.graph, copy.outputs


def _record(
    written: Writer, arrays: Mapping[str, Array], runs: int, threads: int | None, providers: Any
) -> tuple[list[dict[str, Any]], onnx.ModelProto]:
    """The profiler's events, and the model that onnxruntime made of ours."""
    with TemporaryDirectory() as folder:
        options = session_options(threads)
        options.enable_profiling, options.profile_file_prefix = True, str(Path(folder, "profile"))
        options.optimized_model_filepath = str(Path(folder, "optimized.onnx"))
        try:
            session = open_session(written.model, options, providers, tuned=True)
            for _ in range(runs):
                session.run(None, arrays)
        except Exception as error:  # onnxruntime's errors have no base class of their own
            raise explained("run", error, written.nodes) from None
        events = json.loads(Path(session.end_profiling()).read_bytes(), strict=False)
        return events, onnx.load(options.optimized_model_filepath)


def _microseconds(events: Iterable[Mapping[str, Any]]) -> list[Counter[str]]:
    """For each run, by node. An event is recorded when it ends."""
    runs: list[Counter[str]] = [Counter()]
    for event in events:
        if event["name"] == "model_run":
            runs.append(Counter())
        elif event["name"].endswith(_KERNEL) and event["args"]["op_name"] not in traits.CONTROL_FLOW:
            # The time of an If or a loop is that of the nodes inside it, and of profiling them.
            runs[-1][event["name"].removesuffix(_KERNEL)] += event["dur"]
    return runs[:-1]


def _origins(written: Writer, optimized: onnx.ModelProto) -> dict[str, Origin]:
    """By node. A fused one goes with the product in it, or else its last op. A new one goes with what it reads."""
    kept = {name for node in all_nodes(optimized.graph.node) for name in node.output}
    of_value: dict[str, Origin] = {}
    products: dict[str, Origin] = {}  # each value that is fused away, to the product that it comes from
    for proto in all_nodes(written.model.graph.node):
        if node := written.nodes.get(proto.name):
            fused = (products[name] for name in proto.input if name in products)
            product = node.origin if node.op in traits.PRODUCTS else next(fused, None)
            for name in filter(None, proto.output):
                of_value[name] = product or node.origin
                if product and name not in kept:
                    products[name] = product
    origins = {}

    def place(graph: onnx.GraphProto, around: Origin) -> None:
        for node in graph.node:
            origin = next((of_value[name] for name in (*node.output, *node.input) if name in of_value), around)
            origins[node.name] = origin
            of_value.update(dict.fromkeys(filter(None, node.output), origin))
            for attribute in node.attribute:
                place(attribute.g, origin)

    place(optimized.graph, _UNPLACED)
    return origins


def _grouped(seconds: Sequence[tuple[Origin, float]], key: Callable[[Origin], str]) -> Times:
    times: Times = {}
    for origin, spent in seconds:
        if spent:
            times.setdefault(key(origin), dict.fromkeys(_PHASES, 0.0))[origin.phase] += spent
    return dict(sorted(times.items(), key=lambda item: -sum(item[1].values())))


def _table(heading: str, times: Times) -> str:
    names, whole = list(times), sum(sum(phases.values()) for phases in times.values())

    def row(title: str, members: Sequence[str]) -> list[str]:
        spent = [sum(times[name][phase] for name in members) for phase in _PHASES]
        return [title, *(f"{1e3 * part:.3f}" for part in (*spent, sum(spent))), f"{sum(spent) / (whole or 1):.0%}"]

    rows = [row(name, [name]) for name in names[:_MOST_ROWS]]
    if rest := names[_MOST_ROWS:]:
        rows.append(row(f"{len(rest):,} more", rest))
    return table([[heading, *_PHASES, "ms", "share"], *rows, row("total", names)], left=1)
