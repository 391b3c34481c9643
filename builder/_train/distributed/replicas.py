"""Which values are the same on all the ranks of a data-parallel job, given that their weights and state are."""

from builder._ir.value import Value
from builder._ir.walk import Live


def rank_dependent(live: Live) -> set[Value]:
    """Returns the live values that may differ between ranks: feeds, random draws, and all that depends on those.

    Dependence includes control, so an If's output is the same only if its condition and both branches' outputs are,
    and a loop's only if its number of iterations is.
    """
    fed = [leaf for leaf in live.leaves if leaf._kind == "input" or leaf is leaf._graph.random_key]
    drawn = [y for node in live.nodes if not (node.frames or node.schema.deterministic) for y in node.outputs]
    return live.downstream([*fed, *drawn])
