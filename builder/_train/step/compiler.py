"""The step compiler. Every runner gets its sessions here, and so does the profiler."""

from collections.abc import Callable, Sequence
from typing import Literal

from attrs import frozen

from builder._cpu.native.fusion import fuse
from builder._cpu.selection import select_kernels
from builder._cpu.tuning import tune
from builder._ir.value import Value
from builder._ir.walk import Live
from builder._runtime.session import Session
from builder._train.step.graph import StepGraph
from builder._train.step.log import log_slow_path
from builder._util.errors import ConversionError
from builder._util.heap import trim_heap

Load = Callable[..., Session]  # opens a session for a graph and its outputs, with the trainer's options

# How far to optimize. "tuned" gives the numbers of "untuned". "finite_math" also multiplies gradients by masks instead
# of selecting, which is faster, but lets a NaN or an infinity through that the mask should stop.
Level = Literal["untuned", "tuned", "finite_math"]
MASKS_SELECT = "Masks select gradients instead of multiplying them"


@frozen(eq=False)
class CompiledStep:
    """A session that computes `outputs` of a step. Compiling those at `level` again gives the same graph."""

    session: Session
    outputs: Sequence[Value]
    level: Level
    assumes_finite_gradients: bool  # whether "finite_math" has changed anything


def compile_step(step: StepGraph, outputs: Sequence[Value], load: Load, level: Level) -> CompiledStep:
    """Optimizes and loads the part of `step` that computes `outputs`. If it must lower the level, it logs why."""
    if level == "finite_math" and step.has_custom_gradients:
        log_slow_path(MASKS_SELECT, "a custom gradient could hide a NaN that a product lets through.")
        level = "tuned"
    if level != "untuned":
        cotangents = _cotangents(step, outputs) if level == "finite_math" else set()
        copy, assumes_finite_gradients = tune(step.graph, outputs, cotangents, step.for_cpu)
        copy = select_kernels(copy, step.native) if step.for_cpu else copy
        copy, library = fuse(copy.graph, copy.outputs) if step.native else (copy, None)
        try:
            session = load(copy.graph, copy.outputs, tuned=True, library=library)
            trim_heap()
            return CompiledStep(session, outputs, level, assumes_finite_gradients)
        except ConversionError as error:
            untuned = compile_step(step, outputs, load, "untuned")
            log_slow_path("The step is not tuned", f"the model's opset lacks the ops of the tuned forms. {error}")
            return untuned
    return CompiledStep(load(step.graph, outputs), outputs, level, assumes_finite_gradients=False)


def _cotangents(step: StepGraph, outputs: Sequence[Value]) -> set[Value]:
    """Returns the values of the backward pass from which a NaN reaches a weight's gradient, unless a mask stops it."""
    return {value for value in Live(outputs).downstream([step.seed]) if value._origin.phase == "backward"}
