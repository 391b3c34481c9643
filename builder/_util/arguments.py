"""Checks of the numbers that users pass as settings."""

from __future__ import annotations

from numbers import Integral, Real

from builder._util.errors import BuildError
from builder._util.origin import user_line
from verify._exports import NEWEST_OPSET


def check_int(name: str, value: object, least: int = 1) -> int:
    if not isinstance(value, Integral) or int(value) < least:
        raise BuildError(f"{user_line()}: {name} is {value!r:.80}. Give an int of {least} or more.")
    return int(value)


def check_fraction(name: str, value: object) -> float:
    if not isinstance(value, Real) or not 0 <= float(value) <= 1:
        raise BuildError(f"{user_line()}: {name} is {value!r:.80}. Give a number from 0 to 1.")
    return float(value)


def check_opset(opset: object) -> int:
    if not isinstance(opset, Integral) or not 1 <= int(opset) <= NEWEST_OPSET:
        raise BuildError(f"opset is {opset!r}. The installed onnx knows opsets 1 to {NEWEST_OPSET}.")
    return int(opset)
