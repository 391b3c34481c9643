"""The ops with subgraphs."""

import numpy as np

from rule_cases.parsing import graph

YES, TRIPS, S, XS = np.array(True), np.array(3), (2,), (5, 2)
ONE = "y = Constant <value = float[1] {1}> ()"


def branches(then, otherwise=f"e () => (y) {{ {ONE} }}"):
    return {"then_branch": graph(then), "else_branch": graph(otherwise)}


def loop(nodes="d = Identity (c) t = Neg (s)", outputs="d, t", inputs="int64 i, bool c, s"):
    return {"body": graph(f"body ({inputs}) => ({outputs}) {{ {nodes} }}")}


def scan(nodes="t = Add (s, e) u = Neg (t)", outputs="t, u", inputs="s, e", **attrs):
    return {"num_scan_inputs": 1, **loop(nodes, outputs, inputs), **attrs}


PLAIN = branches(f"t () => (y) {{ {ONE} }}")
LONGER = branches("t () => (y) { y = Constant <value = float[2] {1, 2}> () }")
GO = "d = Identity (c) "

ERRORS = [
    ("if.cond", r"cond has the shape \[2\]", "If", 21, [np.array([True, False])], PLAIN),
    ("if.dtypes", "int64.*then_branch", "If", 21, [YES], branches("t () => (y) { y = Constant <value_int = 1> () }")),
    ("if.shapes", "opset 11", "If", 10, [YES], LONGER),
    ("subgraph.inputs", "then_branch has 1 inputs", "If", 21, [YES], branches("t (x) => (y) { y = Neg (x) }")),
    ("subgraph.inputs", "needs 4", "Loop", 21, [TRIPS, YES, S, S], loop()),
    ("subgraph.inputs", "needs 2", "Scan", 21, [S, XS], scan(inputs="s, e, f"), 2),
    ("subgraph.outputs", "then_branch has 1 outputs, but needs 2", "If", 21, [YES], PLAIN, 2),
    ("subgraph.outputs", "needs 3", "Loop", 21, [TRIPS, YES, S], loop(), 2),
    ("subgraph.outputs", "carries 2", "Loop", 21, [TRIPS, YES, S, S], loop(inputs="int64 i, bool c, s, r")),
    ("subgraph.state", "leaves it as int64", "Loop", 21, [TRIPS, YES, S], loop(GO + "t = Shape (s)")),
    ("subgraph.state", r"float32 \[4\]", "Scan", 21, [S, XS], scan("t = Concat <axis = 0> (s, e) u = Neg (t)"), 2),
    ("subgraph.tensor", "seq", "Scan", 21, [S, XS], scan("t = Neg (s) u = SequenceConstruct (e)"), 2),
    ("loop.scalar", r"M has the shape \[2\]", "Loop", 21, [np.array([3, 3]), YES, S], loop()),
    ("loop.scalar", "condition that body", "Loop", 21, [TRIPS, YES, S], loop("d = Equal (s, s) t = Neg (s)")),
    ("loop.condition", "float32", "Loop", 21, [TRIPS, YES, S], loop("d = Abs (s) t = Neg (s)")),
    ("scan.count", "num_scan_inputs is 3", "Scan", 21, [S, XS], scan(num_scan_inputs=3), 2),
    ("scan.count", "num_scan_inputs is 0", "Scan", 21, [S, XS], scan(num_scan_inputs=0), 2),
    ("scan.lists", "scan_output_axes has 2", "Scan", 21, [S, XS], scan(scan_output_axes=[0, 0]), 2),
    ("scan.directions", r"\[2\]", "Scan", 21, [S, XS], scan(scan_input_directions=[2]), 2),
    ("scan.axes", "scan_input_axes names axis 2", "Scan", 21, [S, XS], scan(scan_input_axes=[2]), 2),
    ("scan.axes", "scan_output_axes names axis -3", "Scan", 21, [S, XS], scan(scan_output_axes=[-3]), 2),
    ("scan.lengths", "lengths 4 and 5", "Scan", 21, [(4, 2), XS], scan(num_scan_inputs=2), 2),
    ("scan.lengths", "batch sizes 1 and 3", "Scan", 8, [None, (1, 2), (3, 5, 2)], scan(), 2),
    ("op.dtype_mix", "int64", "Loop", 21, [TRIPS, YES, S], loop(GO + "t = Add (s, i)")),
]

WARNINGS = [
    ("subgraph.alias", "'t' of body", "Scan", 21, [S, XS], scan(outputs="t, t"), 2),
    ("subgraph.alias", "'s' of body", "Scan", 21, [S, XS], scan(outputs="s, u"), 2),
    ("loop.ignored_condition", "obeys", "Loop", 21, [TRIPS, None, S], loop("d = Not (c) t = Neg (s)")),
    ("loop.runtime", "trip number", "Loop", 21, [TRIPS, YES, S], loop(inputs="int64[] i, bool c, s")),
    ("loop.declared_shape", r"float32 \[3\]", "Loop", 21, [TRIPS, YES, S], loop(outputs="d, float[3] t")),
    ("scan.empty", "empty", "Scan", 21, [S, (0, 2)], scan(), 2),
]
