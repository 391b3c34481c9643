"""The strategy for programs of nested conditionals. Only this module needs hypothesis."""

from hypothesis import strategies as st

from builder.testing._programs import FUNCTIONS, Block, Compute, Condition, GraphCase, IfStatement, Statement, build

_OPERANDS = st.integers(0, 7)
_COMPUTES = st.builds(Compute, st.sampled_from(list(FUNCTIONS)), _OPERANDS, _OPERANDS)
_SOURCES = st.sampled_from(["feed", "data", "data", "constant", "state"])
_CONDITIONS = st.builds(Condition, _SOURCES, _OPERANDS, st.booleans())
# Mostly the newest value, so that most of a branch is live.
_YIELDS = st.sampled_from([0, 0, 0, 0, 1, 2, 3, 4, 0.5])
_MAX_CONDITIONALS = 6


@st.composite
def graphs(draw: st.DrawFn, opset: int, dtype: str, max_depth: int) -> GraphCase:
    return build(draw(programs(max_depth)), opset, dtype, symbolic=draw(st.booleans()))


@st.composite
def programs(draw: st.DrawFn, max_depth: int) -> list[Statement]:
    conditionals_left = _MAX_CONDITIONALS + max_depth  # or the size would grow exponentially with the depth

    def choice(depth: int) -> IfStatement:
        nonlocal conditionals_left
        conditionals_left -= 1
        count = draw(st.integers(1, 2))
        conditions = [*draw(st.lists(_CONDITIONS, min_size=1, max_size=2)), None]
        blocks = [Block(each, statements(depth - 1), [draw(_YIELDS) for _ in range(count)]) for each in conditions]
        return IfStatement(blocks, draw(st.booleans()))

    def statements(depth: int) -> list[Statement]:
        nests = draw(st.lists(st.sampled_from([False, False, True]), max_size=2))
        return [choice(depth) if nested and depth and conditionals_left > 0 else draw(_COMPUTES) for nested in nests]

    return [*statements(0), choice(max_depth), *statements(max_depth)]
