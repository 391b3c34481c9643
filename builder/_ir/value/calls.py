"""The decorator of Value's methods that add several nodes."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import TYPE_CHECKING, Concatenate, ParamSpec, TypeVar

from builder._ir.value.hints import check_keywords

if TYPE_CHECKING:
    from builder._ir.value import Value

P = ParamSpec("P")
R = TypeVar("R")


def atomic(method: Callable[Concatenate[Value, P], R]) -> Callable[Concatenate[Value, P], R]:
    """Makes a method add no node if it fails, and answers PyTorch's keywords with ours."""

    @wraps(method)
    def guarded(value: Value, /, *args: P.args, **kwargs: P.kwargs) -> R:
        if kwargs:
            check_keywords(method, kwargs)
        with value._graph.journal:
            return method(value, *args, **kwargs)

    return guarded
