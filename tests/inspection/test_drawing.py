"""`draw`, judged by what dot reads in it."""

import json
import re
import runpy
import shutil
from xml.etree import ElementTree

import numpy as np
import pytest
from helpers import ROOT
from onnx import TensorProto, helper, numpy_helper

from builder import BuildError, Trainer, draw, nn, optim

needs_dot = pytest.mark.skipif(not shutil.which("dot"), reason="needs graphviz's dot: apt-get install graphviz")


def layout(drawing):
    """The titles of the boxes in each cluster, the edges between titles, and each box's style."""
    graph = json.loads(drawing.pipe(format="dot_json"))
    titles = [re.split(r"\\n| \(", each["label"])[0] for each in graph["objects"]]
    clusters = {each["label"]: {titles[i] for i in each["nodes"]} for each in graph["objects"] if "nodes" in each}
    edges = {(titles[edge["tail"]], titles[edge["head"]]) for edge in graph["edges"]}
    return clusters, edges, {title: each["style"] for title, each in zip(titles, graph["objects"], strict=True)}


def texts(svg):
    return [element.text for element in ElementTree.fromstring(svg).iter("{http://www.w3.org/2000/svg}text")]


@needs_dot
def test_branches_are_boxes_and_backward_nodes_are_set_apart(b):
    x = b.input("x", "float32", [3])
    with b.if_(b.input("flag", "bool", [])) as cond:
        cond.yield_(x.abs().sin())
    with cond.else_():
        cond.yield_(x)
    clusters, edges, styles = layout(draw({"y": cond.result(), "dx": b.grad(cond.result(), x)[0]}))
    assert clusters["then"] == {"Abs", "Sin"}
    assert clusters["else"] == {"yield"}
    assert "Cos" in clusters["then, backward"]
    assert {("x", "Abs"), ("Sin", "If"), ("x", "yield"), ("yield", "If"), ("flag", "If"), ("If", "y")} <= edges
    assert ("Abs", "Cos") in edges
    assert ("Abs", "If") not in edges
    assert ["dashed" in styles[op] for op in ("Sin", "Cos")] == [False, True]


@needs_dot
def test_a_loop_body_is_a_box(b):
    with b.loop(3, carry=[b.input("x", "float32", [3])]) as loop:
        loop.yield_(loop.carried[0].sin())
    clusters, edges, _ = layout(draw({"y": loop.result()}))
    assert clusters == {"body": {"carried", "Sin"}}
    assert edges == {("x", "carried"), ("carried", "Sin"), ("Sin", "carried"), ("Sin", "Loop"), ("Loop", "y")}


@needs_dot
@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_step_by_layer(b, accumulate):
    y = nn.Linear(1, name="two")(nn.Linear(4, name="one")(b.input("x", "float32", ["N", 3])))
    _, edges, _ = layout(draw(Trainer(y.sum(), optim.Adam(), accumulate=accumulate), by="layer"))
    assert {("x", "one"), ("one", "two"), ("one", "backward of two"), ("backward of two", "backward of one")} <= edges
    assert {("backward of one", "update"), ("update", "new weights and state")} <= edges


@needs_dot
def test_names_stay_text():
    plain = ['a"b', '\\"', "<b>x</b>", "end\\", r"\N\G\l\n", "&lt; &#65; &", "a:b {c|d}", '"]; n1 -> n1; //', "重み"]
    shown = {name: name for name in plain} | {"a\nb\x1b[2J\x00": r"a\nb\x1b[2J\x00", "\u202ea": r"\u202ea"}
    *inputs, output = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [2]) for name in [*shown, "<y>"])
    node = helper.make_node("Sum", [*shown, "<w>"], ["<y>"], name="/<i>\a</Sum")
    weight = numpy_helper.from_array(np.ones(2, np.float32), "<w>")
    model = helper.make_model(helper.make_graph([node], "g", inputs, [output], [weight]))
    svg = draw(model, by="layer")._repr_mimebundle_()["image/svg+xml"]
    assert {*shown.values(), "<w> [2]", "<y>", r"<i>\x07<"} <= set(texts(svg))


def test_limits(b):
    h = b.input("x", "float32", [1])
    for _ in range(2000):
        h = h.sin()
    with pytest.raises(BuildError, match=r'more than 2,000 boxes.*by="layer"'):
        draw(h)
    assert draw(h, by="layer").source.count("Sin") == 2  # one box, and the name of the output
    with pytest.raises(BuildError, match='"op" or "layer"'):
        draw(h, by="line")


@needs_dot
def test_the_committed_drawing_is_current():
    """Only its words, since the layout depends on the fonts and the version of dot."""
    drawing = runpy.run_path(str(ROOT / "scripts/draw_conditional.py"))["drawing"]()
    committed = (ROOT / "docs/conditional.svg").read_bytes()
    assert sorted(texts(drawing.pipe(format="svg"))) == sorted(texts(committed)), "Run scripts/draw_conditional.py"
