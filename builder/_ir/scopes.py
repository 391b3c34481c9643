"""Name scopes. A layer is constructed without a builder, so it finds the open scopes here."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from types import MappingProxyType

from builder._ir.graph import Graph

# Each thread has its own, so builders on two threads never meet.
open_scopes: ContextVar[Mapping[Graph, str]] = ContextVar("open_scopes", default=MappingProxyType({}))


@contextmanager
def scope(graph: Graph, name: str) -> Iterator[None]:
    prefix = f"{graph.prefix}{name}."
    token = open_scopes.set({**open_scopes.get(), graph: prefix})
    try:
        with graph.prefixed(prefix):
            yield
    finally:
        open_scopes.reset(token)
