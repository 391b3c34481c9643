"""Checks one node of onnxruntime's own ops against its kernel and against a definition in NumPy."""

import numpy as np
import onnx
from helpers import assert_shape_fits, run_model
from numpy.testing import assert_allclose
from onnx import helper

import builder
from builder import Builder


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype("float32")


def softmax(x):
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def node_model(op, inputs, results, attrs, domain="com.microsoft", opset=17, symbols=None):
    """A model of one node, with its feeds. `symbols` names some sizes, and a result of None is an omitted output."""

    def declare(name, array, named):
        shape = [(symbols or {}).get(size, size) if named else None for size in array.shape]
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), shape)

    xs, ys = ([f"{x}{i}" * (a is not None) for i, a in enumerate(each)] for x, each in [("x", inputs), ("y", results)])
    feeds = {name: array for name, array in zip(xs, inputs, strict=True) if name}
    outputs = [declare(name, array, False) for name, array in zip(ys, results, strict=True) if name]
    node = helper.make_node(op, xs, ys, domain=domain, **attrs)
    graph = helper.make_graph([node], "g", [declare(*feed, True) for feed in feeds.items()], outputs)
    imports = [helper.make_opsetid("", opset), *[helper.make_opsetid(domain, 1)] * bool(domain)]
    return helper.make_model(graph, opset_imports=imports, ir_version=10), feeds


def check_node(op, define, inputs, attrs=None, *, kernel=True, gradient=True, tolerance=2e-5, **options):
    """Compares the kernel, the inferred types, the standard form and the gradient with `define(*inputs)`."""

    def expected(arrays):
        found = define(*(a.astype("float64") if a is not None and a.dtype.kind == "f" else a for a in arrays))
        return list(found) if isinstance(found, tuple | list) else [found]

    real = next(a.dtype for a in [*inputs, np.float32(0)] if a is not None and a.dtype.kind == "f")
    real = np.float32 if options.get("domain") == "ai.onnx.ml" else real
    results = [y.astype(real) if y is not None and y.dtype == "float64" else y for y in expected(inputs)]
    model, feeds = node_model(op, inputs, results, attrs or {}, **options)
    wanted = {f"y{index}": y for index, y in enumerate(results) if y is not None}
    standard = builder.convert(model, standard=True)
    assert [entry.domain for entry in standard.opset_import] == [""]
    onnx.checker.check_model(standard, full_check=True)
    b = Builder.from_onnx(model)
    for each in [standard, *[model, b.to_onnx(b.outputs)] * kernel]:
        for name, found in run_model(each, feeds).items():
            assert b.outputs[name].shape is not None
            assert_shape_fits(b.outputs[name], found)
            if found.dtype.kind == "f":
                assert_allclose(found, wanted[name], rtol=tolerance, atol=tolerance, strict=True, err_msg=name)
            else:
                assert found.tolist() == wanted[name].tolist()
    if not gradient:
        return
    cotangents = {name: normal(*y.shape, seed=1).astype(y.dtype) for name, y in wanted.items() if y.dtype.kind == "f"}
    wrt = [name for name, x in feeds.items() if x.dtype.kind == "f"]
    derived = builder.vjp(model if kernel else standard, wrt, list(cotangents))
    gradients = run_model(derived, feeds | {f"grad_{name}": g for name, g in cotangents.items()})
    for name in wrt:
        at, step = int(name[1:]), normal(*feeds[name].shape, seed=2).astype("float64")
        up, down = (expected([*inputs[:at], inputs[at] + h * step, *inputs[at + 1 :]]) for h in (1e-6, -1e-6))
        slope = sum(((up[int(y[1:])] - down[int(y[1:])]) * g).sum() / 2e-6 for y, g in cotangents.items())
        terms = gradients[f"grad_{name}"] * step
        assert_allclose(terms.sum(), slope, rtol=0, atol=tolerance * (1 + abs(terms).sum()), err_msg=name)
