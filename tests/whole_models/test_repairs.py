"""Models that break the spec, which onnxruntime runs, and valid ones that onnx's inference gets wrong."""

import numpy as np
import onnx
import pytest
from helpers import run_model, sample
from numpy.testing import assert_allclose

import builder
import verify
from builder import Builder, Trainer, optim
from builder._cli import main


def model_of(opset, shape, nodes, rank=None):
    stored, _, nodes = nodes.rpartition("|")
    result = ",".join("?" * (len(shape) if rank is None else rank))
    header = f'<ir_version: 8, opset_import: ["" : {opset}]>'
    return onnx.parser.parse_model(f"{header} g (float{shape} x) => (float[{result}] y) <{stored}> {{{nodes}}}")


def centred(x, axes):
    return x - x.mean(axes, keepdims=True)


def standardized(x, axes):
    return centred(x, axes) / x.std(axes, keepdims=True)


def spectrum(x):
    frames = np.fft.rfft(np.lib.stride_tricks.sliding_window_view(x, 4, 1)[:, ::2])
    return np.stack([frames.real, frames.imag], -1)


def pairs(x):
    return np.maximum(x[..., 1:], x[..., :-1])


IMAGE = [2, 2, 3, 4]
BREACHES = {
    "layer norm": (
        14,
        [2, 3],
        "float[3] w={1,2,3} | y=LayerNormalization<epsilon=0.0>(x,w)",
        lambda x: standardized(x, 1) * [1, 2, 3],
    ),
    "group norm": (
        18,
        [1, 4, 3],
        "float[2] s={1,2} | y=GroupNormalization<num_groups=2,epsilon=0.0>(x,s,s)",
        lambda x: ((standardized(x.reshape(2, 6), 1) + 1) * [[1], [2]]).reshape(x.shape),
    ),
    "early mvn": (8, IMAGE, "y=MeanVarianceNormalization(x)", lambda x: standardized(x, (0, 2, 3))),
    "early mvn, mean only": (
        8,
        IMAGE,
        "y=MeanVarianceNormalization<across_channels=1,normalize_variance=0>(x)",
        lambda x: centred(x, None),
    ),
    "stft": (17, [2, 9], "int64 s={2}, int64 n={4} | y=STFT(x,s,,n)", spectrum),
    "stft of any length": (17, [2, -1], "int64 s={2}, int64 n={4} | y=STFT(x,s,,n)", spectrum),
    "trilu": (14, [3, 3], "int64[1] k={1} | y=Trilu(x,k)", lambda x: np.triu(x, 1)),
    "trilu in a branch": (
        14,
        [3, 3],
        """int64[1] k={1}, float z={-99} | s=ReduceSum<keepdims=0>(x) c=Greater(s,z)
        y=If(c)<then_branch=a()=>(float[3,3] p){p=Trilu(x,k)}, else_branch=b()=>(float[3,3] q){q=Neg(x)}>""",
        lambda x: np.triu(x, 1),
    ),
    "clip": (13, [9], "float[1] a={0}, float[1] b={1} | y=Clip(x,a,b)", lambda x: x.clip(0, 1)),
    "expand": (13, [2, 1], "int64 k={3} | y=Expand(x,k)", lambda x: x.repeat(3, 1)),
    "negative axis": (9, [2, 3], "y=Unsqueeze<axes=[-1]>(x)", lambda x: x[..., None]),
    "empty auto_pad": (13, [1, 1, 4], 'y=MaxPool<auto_pad="",kernel_shape=[2]>(x)', pairs),
    "pads beside auto_pad": (13, [1, 1, 4], 'y=MaxPool<auto_pad="VALID",pads=[0,0],kernel_shape=[2]>(x)', pairs),
    "initializer twice": (13, [2], "float w={3}, float w={3} | y=Add(x,w)", lambda x: x + 3),
    "microsoft's domain": (17, [3], "y=com.microsoft.QuickGelu<alpha=1.0>(x)", lambda x: x / (1 + np.exp(-x))),
    "ml domain": (17, [1, 2], "y=ai.onnx.ml.Scaler<offset=[1.0],scale=[2.0]>(x)", lambda x: 2 * x - 2),
    "thresholded relu": (8, [9], "y=ThresholdedRelu<alpha=-0.5>(x)", lambda x: x * (x > -0.5)),
    "affine": (8, [3], "y=Affine<alpha=2.0,beta=1.0>(x)", lambda x: 2 * x + 1),
    "scale": (8, [3], "y=Scale<scale=2.0>(x)", lambda x: 2 * x),
    "scaled tanh": (8, [3], "y=ScaledTanh<alpha=2.0,beta=3.0>(x)", lambda x: 2 * np.tanh(3 * x)),
    "softplus": (8, [3], "y=ParametricSoftplus<alpha=2.0,beta=3.0>(x)", lambda x: 2 * np.logaddexp(0, 3 * x)),
    "image scaler": (8, IMAGE, "y=ImageScaler<scale=2.0,bias=[1.0,2.0]>(x)", lambda x: 2 * x + [[[1]], [[2]]]),
    "crop": (8, IMAGE, "y=Crop<border=[2,1,1,0]>(x)", lambda x: x[:, :, 1:, 2:3]),
    "dynamic slice": (9, [4], "int64[1] a={1}, int64[1] b={3} | y=DynamicSlice(x,a,b)", lambda x: x[1:3]),
}

MISREAD_BY_ONNX = {
    "mvn": (19, IMAGE, "y=MeanVarianceNormalization(x)", lambda x: standardized(x, (0, 2, 3))),
    "size of -1": (13, [1, 1, -1], "y=MaxPool<kernel_shape=[2]>(x)", pairs),
    "einsum": (
        14,
        [1, 2],
        'float[2,2] w={1,2,3,4} | y=Einsum<equation="ij,ij->ij">(x,w)',
        lambda x: x * [[1, 2], [3, 4]],
    ),
    "einsum's diagonal": (
        14,
        [2, 1, 1],
        'float[3] w={1,2,3} | y=Einsum<equation="...ii,i->i...">(x,w)',
        lambda x: x[:, 0, 0] * [[1], [2], [3]],
    ),
    "empty axes": (13, [1, 3, 1], "int64[0] k={} | t=Squeeze(x,k) y=Neg(t)", lambda x: -x.ravel()),
    "empty axes attribute": (11, [1, 3, 1], "t=Squeeze<axes:ints=[]>(x) y=Neg(t)", lambda x: -x.ravel()),
}


@pytest.mark.parametrize("name", BREACHES | MISREAD_BY_ONNX)
def test_it_runs_exports_and_has_a_gradient(name):
    opset, shape, nodes, reference = (BREACHES | MISREAD_BY_ONNX)[name]
    x = sample(*(9 if size < 0 else size for size in shape))
    expected, feeds = reference(x), {"x": np.float32(x)}
    model = model_of(opset, shape, nodes, expected.ndim)
    before = model.SerializeToString()
    assert bool(verify.check(model)) or name not in BREACHES

    b = Builder.from_onnx(model)
    assert_allclose(b.run(b.outputs["y"], feeds), expected, atol=1e-5)
    for written in (b.to_onnx(b.outputs), builder.simplify(model), builder.convert(model, 21)):
        onnx.checker.check_model(written, full_check=True)
        assert_allclose(run_model(written, feeds)["y"], expected, atol=1e-5)

    step, seed = 1e-6 * sample(*x.shape, seed=1), sample(*expected.shape, seed=2)
    gradient = run_model(builder.vjp(model, "x", "y"), feeds | {"grad_y": np.float32(seed)})["grad_x"]
    assert_allclose((gradient * step).sum(), (seed * (reference(x + step) - expected)).sum(), rtol=1e-3)
    assert model.SerializeToString() == before


@pytest.mark.parametrize(
    ("opset", "nodes", "rule"),
    [
        (14, "int64[2] k={1,2} | y=Trilu(x,k)", "trilu.shapes"),
        (14, "float w={1}, float w={2} | y=Add(x,w)", "graph.repeated"),
        (14, "y=unheard.of.Op(x)", "model.import"),
        (14, "y=Gelu(x)", "op.unavailable"),
        (14, "y=LayerNormalization<axis=5>(x,x)", "axis"),
        (8, "y=Affine<gamma=1.0>(x)", "op.unknown"),
        (17, "int64 s={2} | y=DFT(x)", "signal.parts"),
    ],
)
def test_a_breach_without_one_meaning_is_refused(opset, nodes, rule):
    with pytest.raises(verify.VerifyError, match=rule):
        Builder.from_onnx(model_of(opset, [3, 3], nodes))


def test_a_node_in_a_local_function_is_repaired_in_an_export_too():
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 14, "own" : 1]>
        g (float[1,2] x, float[2] w) => (float[1,2] y) { y = own.Outer(x, w) }
        <domain: "own", opset_import: ["" : 14, "own" : 1]>
        Outer (x, w) => (y) { h = own.Inner(x, w)  y = Neg(h) }
        <domain: "own", opset_import: ["" : 14]>
        Inner (x, w) => (y) { y = LayerNormalization(x, w) }""")
    written, feeds = builder.simplify(model), {"x": np.float32([[1, 5]]), "w": np.float32([2, 3])}
    assert not [finding for finding in verify.check(written) if finding.severity == "error"]
    assert_allclose(run_model(written, feeds)["y"], [[2, -3]], rtol=1e-4)


def test_only_the_check_command_is_strict(tmp_path, capsys):
    path, result = str(tmp_path / "m.onnx"), str(tmp_path / "result.onnx")
    onnx.save(model_of(*BREACHES["layer norm"][:3]), path)
    assert main(["check", path]) == 1
    assert "op.unavailable" in capsys.readouterr().out
    assert main(["summary", path]) == main(["simplify", path, "-o", result]) == main(["check", result]) == 0


def test_a_runtime_folds_the_right_shape_of_an_einsum_that_broadcasts(b):
    y = b.op.Einsum(b.input("x", "float32", [1, "N"]), b.input("w", "float32", [2, "N"]), equation="ij,ij->ij")
    feeds = {"x": np.ones((1, 3), "float32"), "w": np.ones((2, 3), "float32")}
    assert run_model(b.to_onnx({"shape": b.op.Shape(y)}), feeds)["shape"].tolist() == [2, 3]


@pytest.mark.parametrize("opset", [9, 13, 19, 21])
def test_a_built_mean_variance_normalization_exports(opset):
    b, x = Builder(opset=opset), sample(*IMAGE, dtype="float32")
    y = b.op.MeanVarianceNormalization(b.input("x", "float32", ["N", *IMAGE[1:]]))
    assert_allclose(run_model(b.to_onnx({"y": y}), {"x": x})["y"], standardized(x, (0, 2, 3)), atol=1e-5)


@pytest.mark.parametrize(
    "node", ["Conv(h, w)", "ConvTranspose(h, w)", "AveragePool<kernel_shape=[2]>(h)", "LpPool<kernel_shape=[2]>(h)"]
)
def test_a_window_over_an_unknown_rank_trains_as_over_a_known_one(node):
    squeezed = """s=Shape<start=3>(x) c=Equal(s,one) h=If(c)<
        then_branch=t()=>(float[?,?,?] p){p=Squeeze(a,last)}, else_branch=e()=>(float[?,?,?,?] q){q=Identity(a)}>"""
    stored = "int64[1] last={-1}, int64[1] one={1}, float[2,2,2] w={1,2,3,4,5,6,7,8}, float[4,1] k={1,2,3,4}"
    weights = []
    for nodes in (squeezed, "h=Squeeze(a,last)"):
        b = Builder.from_onnx(model_of(17, "[N,2,4,T]", f"{stored} | a=Mul(x,k) {nodes} y={node}", 3))
        Trainer((b.outputs["y"] ** 2).mean(), optim.SGD(0.01)).step({"x": sample(3, 2, 4, 1)})
        weights.append(b.get_weights())
    assert weights[0]["k"][0] != 1
    for name, array in weights[1].items():
        assert_allclose(weights[0][name], array, rtol=1e-5)


def test_our_check_decides_where_only_the_inference_of_onnx_objects(b):
    model = b.to_onnx({"y": b.op.StringNormalizer(b.input("x", "string", ["B", "N"]))})  # onnx reads B as 0
    assert [node.op_type for node in model.graph.node] == ["StringNormalizer"]
    with pytest.raises(onnx.shape_inference.InferenceError):
        onnx.checker.check_model(model, full_check=True)


def test_an_imported_rank_may_stay_open():
    model = onnx.parser.parse_model('<ir_version: 8, opset_import: ["" : 13]> g (float[] x) => (float[] y) {y=Neg(x)}')
    assert run_model(builder.convert(model, 17), {"x": np.float32([[1]])})["y"].tolist() == [[-1]]
