"""A node with no finding runs on onnxruntime, and gives the shapes that its rule claims."""

import onnx
import pytest
from claims import assert_claims_hold
from drawn_nodes import MAKERS, draw_node
from helpers import run_model
from hypothesis import given
from hypothesis import strategies as st
from onnx import helper, numpy_helper

from verify import VerifyError
from verify._node import verify_node
from verify._schemas import attribute_to_proto, find_schema, ir_version
from verify._sizes import named
from verify._types import Type, elem_type


def run_node(op, opset, arrays, attrs, outputs):
    names = ["" if array is None else f"x{index}" for index, array in enumerate(arrays)]
    given = {name: array for name, array in zip(names, arrays, strict=True) if name}
    feeds = {name: array for name, array in given.items() if array.ndim > 1}
    node = helper.make_node(op, names, [f"y{index}" for index in range(outputs)])
    node.attribute.extend(attribute_to_proto(find_schema(op, opset), *item) for item in attrs.items())
    graph = helper.make_graph(
        [node],
        "node",
        [helper.make_tensor_value_info(name, elem_type(array.dtype), array.shape) for name, array in feeds.items()],
        [onnx.ValueInfoProto(name=name) for name in node.output],
        [numpy_helper.from_array(array, name) for name, array in given.items() if name not in feeds],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=ir_version(opset))
    return list(run_model(model, feeds).values())


def blurred(random, array, symbols, least):
    """The type of `array`, with some of what is known about it taken away."""

    def blur(number):
        if random.random() < 0.5 or not least <= number < 100:
            return number
        name = random.choice("ab") + str(number)
        symbols[name] = number
        return named(name)

    kind, exact = random.randrange(6), Type.of(array)
    if kind < 2:
        sizes = kind and array.dtype.kind == "i"
        return Type(array.dtype, array.shape, tuple(map(blur, exact.contents))) if sizes else exact
    return Type(array.dtype, None if kind == 2 else tuple(map(blur, array.shape)))


def check_node(random, op):
    """Whether the drawn node had no finding, and ran."""
    opset, arrays, attrs, outputs = draw_node(random, op)
    try:
        site, types = verify_node(op, opset, [x if x is None else Type.of(x) for x in arrays], attrs, outputs, op)
    except VerifyError:
        return False
    if site.warnings:
        return False
    try:
        results = run_node(op, opset, arrays, attrs, outputs)
    except Exception as error:
        if "Could not find an implementation" in str(error):
            return False
        raise
    assert_claims_hold(types, results, {})
    for _ in range(4):
        symbols = {}
        # Reshape takes a symbolic size to be positive, since a 0 in its shape means something else.
        vague = [x if x is None else blurred(random, x, symbols, least=int(op == "Reshape")) for x in arrays]
        assert_claims_hold(verify_node(op, opset, vague, attrs, outputs, op)[1], results, symbols)
    return True


@pytest.mark.slow
@pytest.mark.parametrize("op", MAKERS)
def test_a_node_with_no_finding_runs_with_our_shapes(op):
    ran = []

    @given(st.randoms(use_true_random=True))
    def check(random):
        ran.append(check_node(random, op))

    check()
    assert sum(ran) >= len(ran) / 10
