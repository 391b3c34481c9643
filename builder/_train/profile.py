"""`Trainer.profile`: where the time of a step goes, by onnxruntime's profiler."""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory, mkdtemp
from typing import Any, cast, get_args

import onnx
from attrs import Factory, frozen

from builder._ir.value import Value
from builder._ir.walk import Live
from builder._onnx.header import all_nodes
from builder._onnx.writer import Writer
from builder._ops import traits
from builder._runtime.feeds import Feeds
from builder._runtime.providers import is_cpu
from builder._runtime.session import Session, output_name
from builder._train.running.runner import Runner
from builder._train.step.compiler import CompiledStep, compile_step
from builder._train.step.graph import StepGraph
from builder._util.errors import RunError
from builder._util.origin import Origin, Phase
from builder._util.table import table
from verify._exports import CPU

Times = dict[str, dict[str, float]]
Shares = tuple[tuple[Origin, float], ...]  # the origins that a node's time counts for, each with its fraction
_PHASES = get_args(Phase)
_UNPLACED: Shares = ((Origin("onnxruntime's own nodes"), 1.0),)
_MAX_ROWS = 15
_KERNEL = "_kernel_time"


@frozen(repr=False)
class Profile:
    """The time of one step, as `Trainer.profile` returns it. It prints as two tables.

    Attributes:
        by_layer: For each layer, slowest first, its seconds in "forward", "backward" and "update", as in
            `by_layer["conv_0"]["backward"]`. A node outside any layer counts for its source line.
        by_line: The same for each source line, such as "model.py:12".
        by_op: The seconds of each kind of kernel that onnxruntime ran, slowest first, as in `by_op["MatMul"]`.
        on_cpu: With other `providers`, the seconds of the nodes that fell back to the CPU, by op and source line, as
            in `on_cpu["NonZero at model.py:12"]`. They print as a third table.
    """

    by_layer: Times
    by_line: Times
    by_op: dict[str, float]
    on_cpu: dict[str, float] = Factory(dict)

    def __repr__(self) -> str:
        tables = [_table("Layer", self.by_layer), _table("Line", self.by_line)]
        return "\n\n".join([*tables, _fallback_table(self.on_cpu)] if self.on_cpu else tables)


def profile(step: StepGraph, runner: Runner, feeds: Feeds, runs: int, threads: int | None, providers: Any) -> Profile:
    """Times the graphs that `runner` runs, in sessions of their own whose results are dropped."""
    sessions: dict[CompiledStep, _ProfiledSession] = {}
    updates = _update_shares(step, runner.updated_weights())
    with TemporaryDirectory() as folder:

        def reload(compiled: CompiledStep) -> Session:
            load = partial(_ProfiledSession, Path(mkdtemp(dir=folder)), threads=threads, providers=providers)
            sessions[compiled] = cast(
                _ProfiledSession, compile_step(step, compiled.outputs, load, compiled.level).session
            )
            return sessions[compiled]

        run = runner.dry_step(feeds, reload)
        for _ in range(1 + runs):
            run()
        seconds, by_op, on_cpu = [], Counter[str](), Counter[str]()
        for compiled, session in sessions.items():
            outputs = {output_name(index): updates[y] for index, y in enumerate(compiled.outputs) if y in updates}
            seconds += session.seconds(runs, outputs)
            by_op.update(session.by_op)
            on_cpu.update({} if is_cpu(providers) else session.on_cpu)
    by_layer = _grouped(seconds, lambda origin: origin.layer or str(origin))
    return Profile(by_layer, _grouped(seconds, str), dict(by_op.most_common()), dict(on_cpu.most_common()))


class _ProfiledSession(Session):
    """A session that writes the profiler's events and the optimized model to `folder`."""

    def __init__(self, folder: Path, *args: Any, **options: Any) -> None:
        self._folder = folder
        self.by_op: dict[str, float] = {}
        self.on_cpu: dict[str, float] = {}
        super().__init__(*args, **options)

    def _open(self, written: Writer, options: Any, providers: Any, tuned: bool) -> None:
        self._written = written
        options.enable_profiling, options.profile_file_prefix = True, str(self._folder / "profile")
        options.optimized_model_filepath = self._optimized = str(self._folder / "optimized.onnx")
        super()._open(written, options, providers, tuned)

    def seconds(self, runs: int, updates: Mapping[str, Shares]) -> list[tuple[Origin, float]]:
        """Ends the profiling, and returns the nodes' times. `updates` names the outputs that are new weights."""
        events = json.loads(Path(self._session.end_profiling()).read_bytes(), strict=False)
        counts = _microseconds(events)
        providers = {event["name"]: event.get("args", {}).get("provider") for event in events}
        if len(counts) <= runs:
            raise RunError("The runs have more nodes than onnxruntime's profiler holds. Lower runs=, or loop less.")
        optimized = onnx.load(self._optimized)
        shares = _node_shares(self._written, optimized, _spread_back(self._written, updates))
        # The first run allocates. A median for each node leaves out the delays that other processes cause.
        medians = {name: median(run[name] for run in counts[1:]) / 1e6 for name in counts[-1]}
        for node in all_nodes(optimized.graph.node):
            if node.name in medians:
                self.by_op[node.op_type] = self.by_op.get(node.op_type, 0) + medians[node.name]
                if providers[node.name + _KERNEL] == CPU:
                    place = f"{node.op_type} at {shares.get(node.name, _UNPLACED)[0][0]}"
                    self.on_cpu[place] = self.on_cpu.get(place, 0) + medians[node.name]
        return [(origin, part * medians[name]) for name in medians for origin, part in shares.get(name, _UNPLACED)]


def _update_shares(step: StepGraph, updated: Mapping[Value, Sequence[Value]]) -> dict[Value, Shares]:
    """Charges each weight's update to the node that first reads it. Weights in one block split its time by size."""
    readers = {x: node.origin for node in reversed(Live([step.loss]).nodes) for x in node.operands}
    shares = {}
    for output, weights in updated.items():
        sizes = Counter[Origin]()
        for weight in filter(readers.__contains__, weights):
            sizes[readers[weight]._replace(phase="update")] += max(int(weight.size), 1)
        if total := sizes.total():
            shares[output] = tuple((origin, size / total) for origin, size in sizes.items())
    return shares


def _spread_back(written: Writer, updates: Mapping[str, Shares]) -> dict[str, Shares]:
    """Gives each value of the update the shares of the output that it leads to, unless it leads to different ones."""
    sources: dict[str, list[str]] = {}
    for proto in all_nodes(written.model.graph.node):
        node = written.nodes.get(proto.name)  # none for an Identity that only names an output
        if node is None or node.origin.phase == "update":
            branches = [attribute.g for attribute in proto.attribute if attribute.HasField("g")]
            for index, name in enumerate(proto.output):
                sources[name] = [*proto.input, *(branch.output[index].name for branch in branches)]
    found: dict[str, set[Shares]] = {}
    pending = list(updates.items())
    while pending:
        name, shares = pending.pop()
        if name in sources and shares not in (seen := found.setdefault(name, set())) and len(seen) < 2:
            seen.add(shares)
            pending += [(source, shares) for source in sources[name]]
    return {name: shares for name, (shares, *others) in found.items() if not others}


def _microseconds(events: Iterable[Mapping[str, Any]]) -> list[Counter[str]]:
    """Returns the time of each node in each run. A run's own event follows those of its nodes."""
    runs: list[Counter[str]] = [Counter()]
    for event in events:
        if event["name"] == "model_run":
            runs.append(Counter())
        elif event["name"].endswith(_KERNEL) and event["args"]["op_name"] not in traits.CONTROL_FLOW:
            # The time of an If or a loop is that of the nodes inside it, and of profiling them.
            runs[-1][event["name"].removesuffix(_KERNEL)] += event["dur"]
    return runs[:-1]


def _node_shares(written: Writer, optimized: onnx.ModelProto, updates: Mapping[str, Shares]) -> dict[str, Shares]:
    """Maps each node of the optimized model to the origins that its time counts for.

    A fused node counts for the matrix product or convolution in it, or else for its last op. A node that onnxruntime
    has added counts for the maker of its input.
    """
    kept = {name for node in all_nodes(optimized.graph.node) for name in node.output}
    of_value: dict[str, Shares] = {}
    products: dict[str, Shares] = {}  # each value that is fused away, to the product that it comes from
    for proto in all_nodes(written.model.graph.node):
        if node := written.nodes.get(proto.name):
            own, fused = ((node.origin, 1.0),), (products[name] for name in proto.input if name in products)
            product = own if node.op in traits.PRODUCTS else next(fused, None)
            update = next((updates[name] for name in proto.output if name in updates), own)  # a kernel has several
            for name in filter(None, proto.output):
                of_value[name] = product or updates.get(name, update)
                if product and name not in kept:
                    products[name] = product
    of_node = {}

    def place(graph: onnx.GraphProto, around: Shares) -> None:
        for node in graph.node:
            shares = next((of_value[name] for name in (*node.output, *node.input) if name in of_value), around)
            of_node[node.name] = shares
            of_value.update(dict.fromkeys(filter(None, node.output), shares))
            for attribute in node.attribute:
                place(attribute.g, shares)

    place(optimized.graph, _UNPLACED)
    return of_node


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

    rows = [row(name, [name]) for name in names[:_MAX_ROWS]]
    if rest := names[_MAX_ROWS:]:
        rows.append(row(f"{len(rest):,} more", rest))
    return table([[heading, *_PHASES, "ms", "share"], *rows, row("total", names)], left=1)


def _fallback_table(on_cpu: Mapping[str, float]) -> str:
    rows = [[name, f"{1e3 * seconds:.3f}"] for name, seconds in on_cpu.items()]
    rest = list(on_cpu.values())[_MAX_ROWS:]
    more = [[f"{len(rest):,} more", f"{1e3 * sum(rest):.3f}"]] if rest else []
    return table([["On the CPU", "ms"], *rows[:_MAX_ROWS], *more], left=1)
