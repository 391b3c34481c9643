"""Sparse tensors and strings that are not UTF-8 get a result or a clear error on every route."""

import re
import tracemalloc

import numpy as np
import onnx
import pytest
from helpers import all_nodes, run_model
from onnx.numpy_helper import from_array

import builder
import verify
from builder import Builder
from builder._cli import main

ROUTES = [
    Builder.from_onnx,
    builder.simplify,
    builder.summary,
    lambda model: builder.convert(model, 20),
    lambda model: builder.vjp(model, "x", "y"),
]
HEADER = '<ir_version: 10, opset_import: ["": 21, "my": 1]>'
PLACES = ["initializer", "constant", "branch", "function"]


def sparse(dims, indices=(0,), values=(3,), name="c"):
    return onnx.helper.make_sparse_tensor(from_array(np.float32(values), name), from_array(np.int64(indices)), dims)


def holding(tensor, place="initializer"):
    """A model whose `y` is `x` times the tensor, which lies at `place`."""
    nodes = {
        "initializer": "",
        "constant": "c = Constant()",
        "branch": "p = Cast<to=9>(x) c = If(p) <then_branch = t () => (u) { u = Constant() }, "
        "else_branch = e () => (v) { v = Constant() }>",
        "function": "c = my.F()",
    }[place]
    function = '<domain: "my", opset_import: ["": 21]> F () => (k) { k = Constant() }' * (place == "function")
    model = onnx.parser.parse_model(f"{HEADER} g (float x) => (float[?, ?] y) {{ {nodes} y = Mul(x, c) }} {function}")
    if place == "initializer":
        model.graph.sparse_initializer.append(tensor)
    for node in [node for body in (model.graph, *model.functions) for node in all_nodes(body)]:
        if node.op_type == "Constant":
            node.attribute.append(onnx.helper.make_attribute("sparse_value", tensor))
    return model


def attributes(body):
    return [attribute for node in all_nodes(body) for attribute in node.attribute]


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]]])
def test_a_sparse_tensor_is_read_as_a_dense_one(place, indices):
    model = builder.simplify(holding(sparse([2, 3], indices, [4, 5]), place))
    assert not any(a.HasField("sparse_tensor") for body in (model.graph, *model.functions) for a in attributes(body))
    assert run_model(model, {"x": np.float32(2)})["y"].tolist() == [[0, 8, 0], [0, 0, 10]]


def test_a_sparse_tensor_with_no_values_needs_no_indices():
    tensor = sparse([1, 2], values=[])
    tensor.ClearField("indices")
    assert run_model(builder.simplify(holding(tensor)), {"x": np.float32(2)})["y"].tolist() == [[0, 0]]


@pytest.mark.parametrize("place", PLACES)
def test_a_huge_sparse_tensor_is_checked_but_not_expanded(place, tmp_path, capsys):
    model, path = holding(sparse([100_000, 100_000]), place), str(tmp_path / "m.onnx")
    assert verify.check(model) == []
    for route in ROUTES:
        with pytest.raises(verify.ModelFileError, match=r"'c' is sparse, and would take 40,000,000,000 bytes.*128 MiB"):
            route(model)
    onnx.save(model, path)
    assert (main(["check", path]), main(["summary", path]), main(["simplify", path, "-o", path])) == (0, 2, 2)
    assert capsys.readouterr().err.count("is sparse") == 2


def test_the_limit_is_for_all_sparse_tensors_together():
    model = holding(sparse([4000, 4000]))
    assert Builder.from_onnx(model).outputs["y"].shape == (4000, 4000)
    model.graph.sparse_initializer.extend(sparse([4000, 4000], name=f"c{index}") for index in range(50))
    tracemalloc.start()
    try:
        with pytest.raises(verify.ModelFileError, match="'c1' is sparse"):
            builder.simplify(model)
        assert tracemalloc.get_traced_memory()[1] < 2**27 + 2**23
    finally:
        tracemalloc.stop()


def test_a_pruned_weight_does_not_count_against_the_limit():
    def pruned(length):
        return holding(sparse([1, length], np.arange(0, 10_000, 100), np.ones(100)))

    longest = 100 * 100 + 2**25  # 100 elements for each stored value, and then the limit's 128 MiB
    weight = Builder.from_onnx(pruned(longest)).get_weights()["c"]
    assert (weight.sum(), weight[0, :10_000:100].tolist()) == (100, [1] * 100)
    with pytest.raises(verify.ModelFileError, match="'c' is sparse"):
        Builder.from_onnx(pruned(longest + 1))


@pytest.mark.parametrize(
    ("tensor", "words"),
    [
        (sparse([2, 3], [6]), "outside its dims"),
        (sparse([2, 3], [-1]), "outside its dims"),
        (sparse([2, 3], [[0, 3]]), "outside its dims"),
        (sparse([2, 3], [1, 1], [4, 5]), "two values for one element"),
        (sparse([2, -3], [], []), "no array can have"),
        (sparse([2**40, 2**40]), "no array can have"),
    ],
)
def test_a_faulty_sparse_tensor_gets_a_finding(tensor, words):
    with pytest.raises(verify.VerifyError, match=rf"graph\.tensor\]\n.*{words}"):
        Builder.from_onnx(holding(tensor))


def test_indices_too_many_to_check_are_checked_at_the_import():
    with pytest.raises(verify.ModelFileError, match="outside its dims"):
        Builder.from_onnx(holding(sparse([50, 50], np.arange(2000) - 1, np.ones(2000))))


def marked():
    """A model with a mark such as Q01 in each kind of string."""
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 21, "Q00": 1, "Q01": 1], producer_name: "Q02", doc_string: "Q03",
            metadata_props: ["Q04": "Q05"]>
        Q06 (float[Q07] x, bool Q08) => (float[Q07] y, string[1] s, string t, string[1] u, float[2] z)
            <float[2] Q09 = {1, 2}, float[Q10] Q11> {
            [Q12] Q11 = Add(x, Q09)
            a = Q00.Q13 <Q14 = 0.5> (Q11)
            y = If(Q08) <then_branch = Q15 () => (Q16) { [Q17] Q16 = Neg(a) }, else_branch = e () => (v) { v = Abs(a) }>
            s = Constant <value = string[1] {"Q18"}> ()
            t = Constant <value_string = "Q19"> ()
            u = Constant <value_strings = ["Q20"]> ()
            z = Q01.Q21 <Q22 = "blob"> (a)
        }
        <domain: "Q00", opset_import: ["": 21]> Q13 <Q14> (Q23) => (r) { [Q24] r = Elu <alpha: float = @Q14> (Q23) }""")
    graph = model.graph
    graph.node[0].doc_string, graph.initializer[0].doc_string, graph.input[0].doc_string = "Q25", "Q26", "Q27"
    graph.node[0].metadata_props.add(key="Q28", value="Q29")
    return model.SerializeToString()


@pytest.mark.parametrize("mark", sorted(set(re.findall(rb"Q\d\d", marked()))))
def test_a_string_that_is_not_utf8_gets_a_finding(mark):
    model = onnx.ModelProto.FromString(marked().replace(mark, b"\xe9" + mark[1:]))
    findings = verify.check(model)
    assert {(finding.severity, "UTF-8" in finding.message) for finding in findings} == {("error", True)}
    for route in ROUTES:
        with pytest.raises(verify.VerifyError, match="UTF-8"):
            route(model)


def test_a_custom_op_keeps_binary_data_in_an_attribute():
    model = onnx.ModelProto.FromString(marked().replace(b"blob", b"\xff\0\xfe\1"))
    assert verify.check(model) == []
    assert b"\xff\0\xfe\1" in builder.simplify(model).SerializeToString()


@pytest.mark.parametrize("text", [b"\xff", "\udcff"])
def test_an_attribute_that_is_not_utf8_is_refused_at_the_call(b, text):
    with pytest.raises(verify.VerifyError, match="UTF-8"):
        b.op.Constant(value_string=text)
