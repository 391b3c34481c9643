"""LinearAttention, as a scan over the tokens."""

from collections.abc import Sequence
from typing import Any

from builder._ir import loops
from builder._ir.array import core, shapes
from builder._ir.array.core import op, widened
from builder._ir.literals import lift
from builder._ir.node import Node
from builder._ir.value import Value
from builder._ops.common import ranked
from builder._ops.decompositions import decomposition
from builder._ops.versions import refuse_across

# Decompositions


@decomposition("LinearAttention")
def _linear_attention(node: Node) -> Sequence[Value]:
    query, key, value = (widened(ranked(x, 3)) for x in node.operands[:3])
    past, decay, rate = (node.input(index) for index in (3, 4, 5))
    query_heads, key_heads = node.attr("q_num_heads"), node.attr("kv_num_heads")
    heads = node.attrs.get("v_num_heads") or key_heads  # of the state
    batch, length, packed = core.dims(query)
    key_width, value_width = packed // query_heads, core.dims(value)[2] // heads

    def by_token(x: Value, *sizes: Any) -> Value:
        """`x` as [token, batch, head, rows, columns]."""
        return widened(x).reshape(batch, length, *sizes).swapaxes(0, 1)

    def for_each_state(x: Value) -> Value:
        shared = [head * key_heads // heads for head in range(heads)]
        return x if heads == key_heads else op("Gather", x, shared, axis=2)

    scale = node.attr("scale") or 1 / lift(query._graph, key_width, query.dtype).sqrt()
    # The queries that read one state are the rows of one matrix.
    sources = {
        "query": for_each_state(by_token(query * scale, key_heads, query_heads // key_heads, key_width)),
        "key": for_each_state(by_token(key, key_heads, 1, key_width)),
        "value": by_token(value, heads, 1, value_width),
    }
    if decay is not None:
        sources["decay"] = by_token(decay, heads, core.dims(ranked(decay, 3))[2] // heads, 1).exp()
    if rate is not None:
        sources["rate"] = by_token(rate, core.dims(ranked(rate, 3))[2], 1, 1)

    def iteration(rows: list[Value], carried: list[Value]) -> loops.BodyResults:
        token = dict(zip(sources, rows, strict=True))
        state = carried[0] if decay is None else core.shaped_like(carried[0] * token["decay"], carried[0])
        written = token["value"]
        if rate is not None:
            written = core.shaped_like(token["rate"] * (written - token["key"] @ state), written)
        state = state + token["key"].swapaxes(2, 3) * written
        return [state], [token["query"] @ state, state]

    sizes = [batch, heads, key_width, value_width]
    first = core.full(query._graph, sizes, 0, query.dtype) if past is None else widened(past)
    (present,), (read, states) = loops.scan(list(sources.values()), [shapes.reshape(first, sizes)], iteration)
    y = read.swapaxes(0, 1).reshape(batch, length, max(heads, query_heads) * value_width)
    results = [y, present, states.swapaxes(0, 1)]
    return [new.astype(old.dtype) for new, old in zip(results, node.outputs, strict=False)]


# Versions


refuse_across(29, "LinearAttention")
