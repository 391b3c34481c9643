"""The evidence in a graph, the user's word, and the refusal where a role is in doubt."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from helpers import ROOT, run_model, sample
from models import model_from
from numpy.testing import assert_allclose, assert_array_equal

import builder
from builder import Builder, BuildError, Trainer, optim
from builder._cli import main

DEFAULT, OLD = (ROOT / f"tests/fixtures/{name}-exporter.onnx" for name in ("default", "old"))
X = {"x": np.array([[0, 1, 2], [5, 4, 3]])}
W = sample(4, 4, dtype="float32")
ANGLES = np.arange(4.0)[:, None] * [1, 0.01]


def trainer_of(b, params=None):
    return Trainer((b.outputs["y"] ** 2).mean(), optim.SGD(0.1), params)


def trained(b, params=None):
    return {name for name in trainer_of(b, params)._step.after if name in b.params}


def two_products(second, text="y = MatMul(h, v)"):
    arrays = {} if second is None else {"v": second}
    return model_from(f"g (float[4,4] x) => (float[4,4] y) {{ h = MatMul(x, w) {text} }}", w=W, **arrays)


@pytest.mark.parametrize(
    "table",
    [
        np.tri(4),
        np.triu(np.full((4, 4), -1e4), 1),
        np.stack([np.sin(ANGLES), np.cos(ANGLES)], -1).reshape(4, 4),
        np.tile(np.cos(ANGLES), 2),
        [1, 0.1, 0.01, 0.001],
    ],
)
def test_masks_and_tables_of_positions_are_constants(table):
    assert list(Builder.from_onnx(two_products(np.float32(table), "a = Mul(h, v) y = Cos(a)")).params) == ["w"]


def test_a_triangular_matrix_in_a_product_is_a_weight():
    assert list(Builder.from_onnx(two_products(np.tri(4, dtype="f"))).params) == ["w", "v"]


def test_a_fused_op_keeps_its_bias_trainable_and_its_scales_constant():
    text = """g (float[1,16] x) => (float[1,2] y) {
        y = com.microsoft.MatMulNBits<K = 16, N = 2, bits = 4, block_size = 16>(x, q, scales, , , bias) }"""
    model = model_from(text, q=np.ones((2, 1, 8), "uint8"), scales=W[0, :2], bias=W[1, :2])
    assert list(Builder.from_onnx(model).params) == ["bias"]


def old_export(name, module, array, producer="pytorch"):
    """A product, and then a sum with `array`, under the names that PyTorch's old exporter gives."""
    model = two_products(np.float32(array), "y = Add(h, v)")
    product, add = model.graph.node
    model.producer_name, add.name = producer, f"/{module}/Add"
    product.output[0] = add.input[0] = "/MatMul_output_0"
    model.graph.initializer[1].name = add.input[1] = name
    return model


LEARNED = np.random.default_rng(0).normal(size=(4, 4, 4))


@pytest.mark.parametrize("producer", ["pytorch", "onnx.quantize"])
@pytest.mark.parametrize(
    ("name", "module", "array", "role"),
    [
        ("onnx::Add_7", "embeddings", LEARNED, "param"),
        ("flow.steps.0.m", "flow/steps.0", LEARNED[0, :, :1], "param"),
        ("stft.window", "stft", LEARNED[0], "constant"),
        ("/head/Concat_output_0", "head", np.arange(16).reshape(4, 4) + 0.5, "constant"),
        ("onnx::Add_7", "", LEARNED, "doubt"),
        ("onnx::Add_7", "embeddings", LEARNED[[0, 0, 1, 2]], "doubt"),
        ("onnx::Add_7", "embeddings", np.sort(LEARNED, None).reshape(4, 4, 4), "doubt"),
        ("flow.steps.0.mean", "flow/steps.0", LEARNED[0, :, :1], "doubt"),
        ("flow.steps.0.m", "flow/steps.0", [[0.485], [0.456], [0.406], [0.5]], "doubt"),
    ],
)
def test_names_and_elements_tell_the_old_exporters_parameters_from_buffers(name, module, array, role, producer):
    model = old_export(name, module, array, producer)
    model.graph.output[0].type.tensor_type.ClearField("shape")
    b = Builder.from_onnx(model)
    if role == "doubt":
        with pytest.raises(BuildError, match="buffer"):
            trainer_of(b)
    else:
        assert trained(b) == ({"w", name} if role == "param" else {"w"})


def test_a_tie_is_found_behind_fake_quantization():
    text = """g (int64[2,3] x) => (float[2,3,4] y) {
        wq = QuantizeLinear(w, s)  wd = DequantizeLinear(wq, s)  vq = QuantizeLinear(v, s)  vd = DequantizeLinear(vq, s)
        h = Gather(wd, x)  y = MatMul(h, vd) }"""
    assert trained(Builder.from_onnx(model_from(text, w=W, v=W.T, s=np.float32(0.1)))) == {"w"}


def test_equal_weights_of_two_layers_that_an_optimizer_has_merged_are_refused():
    model = model_from("g (float[4] x) => (float[4] y) { h = Mul(x, w) y = Mul(h, w) }", w=np.ones(4, "f"))
    model.graph.initializer[0].name = "layers.0.norm.weight"
    for index, node in enumerate(model.graph.node):
        node.name, node.input[1] = f"/layers.{index}/norm/Mul", "layers.0.norm.weight"
    with pytest.raises(BuildError, match=r"'layers.0.norm' and 'layers.1.norm'"):
        trainer_of(Builder.from_onnx(model))


def test_float8_weights_before_a_dequantization_are_constants():
    text = "g (float[4,4] x) => (float[4,4] y) { t = Transpose(q) w = DequantizeLinear(t, s) y = Gemm(x, w, bias) }"
    model = model_from(text, q=W.astype(ml_dtypes.float8_e4m3fn), s=np.float32(0.1), bias=W[0])
    assert list(Builder.from_onnx(model).params) == ["bias"]


def test_a_learned_exponent_stays_a_param_in_an_export(b):
    y = b.input("x", "float32", [2]) ** b.param("p", np.float32(2))
    again = Builder.from_onnx(b.to_onnx({"y": y}))
    Trainer(again.outputs["y"].sum(), optim.SGD(0.1)).step({"x": [1, 2]})
    assert_allclose(again.get_weights()["p"], 2 - 0.4 * np.log(2), rtol=1e-6)


def test_the_transpose_of_an_embedding_is_tied_to_it():
    model = model_from("g (int64[2,3] x) => (float[2,3,4] y) { h = Gather(w, x) y = MatMul(h, v) }", w=W, v=W.T)
    b, indices = Builder.from_onnx(model), X["x"] % 4
    Trainer(b.outputs["y"].sum(), optim.SGD(1)).step({"x": indices})
    as_input = np.bincount(indices.ravel())[:, None] * W.sum(0)
    assert_allclose(b.get_weights()["w"], W - as_input - W[indices].sum((0, 1)), atol=1e-5)
    assert_array_equal(b.run(b.values["v"]), b.get_weights()["w"].T)
    assert list(Builder.from_onnx(model, params="v").params) == ["w", "v"]


@pytest.mark.parametrize("model", [two_products(W.T), two_products(None, "v = Identity(w) y = MatMul(h, v)")])
def test_a_copy_that_may_be_tied_is_refused_until_the_user_says(model):
    b = Builder.from_onnx(model)
    assert_allclose(b.run(b.outputs["y"], {"x": W}), run_model(model, {"x": W})["y"], atol=1e-5)
    with pytest.raises(BuildError, match=r"tied=\[\('[vw]', '[vw]'\)\], or params='[vw]'"):
        trainer_of(b)
    assert trained(Builder.from_onnx(model, params="v")) == {"w", "v"}
    b = Builder.from_onnx(model, tied=[("w", "v")])
    assert trained(b) == {"w"}
    assert_allclose(b.run(b.outputs["y"], {"x": W}), run_model(model, {"x": W})["y"], atol=1e-5)


def test_doubts_stop_only_a_trainer_that_they_concern():
    b = Builder.from_onnx(OLD)
    for params in (None, "*", "!fc.bias", [{"params": "*", "lr": 1}]):
        with pytest.raises(BuildError, match=r"(?s)'temperature' may be a parameter.*'offset'.*constants="):
            trainer_of(b, params)
    assert trained(b, "fc.bias") == {"fc.bias"}
    assert trained(b, ["!offset", "!temperature"]) == set(b.params) - {"offset"}
    assert trained(Builder.from_onnx(OLD, accept_guesses=True)) == set(b.params)


def test_both_exports_train_alike_once_the_roles_are_stated():
    builders = [Builder.from_onnx(DEFAULT), Builder.from_onnx(OLD, params="temp*", constants="offset")]
    for trainer in map(trainer_of, builders):
        for _ in range(3):
            trainer.step(X)
    assert_allclose(*(b.run(b.outputs["y"], X) for b in builders), atol=1e-5)


@pytest.mark.parametrize("through", [builder.simplify, lambda path: (b := Builder.from_onnx(path)).to_onnx(b.outputs)])
def test_roles_and_doubts_survive_an_export(through):
    first, second = Builder.from_onnx(DEFAULT), Builder.from_onnx(through(DEFAULT))
    assert set(first.params) == set(second.params)
    for b in (first, second):
        trainer_of(b).step(X)
    assert_allclose(*(b.run(b.outputs["y"], X) for b in (first, second)), atol=1e-6)
    with pytest.raises(BuildError, match="'offset'"):
        trainer_of(Builder.from_onnx(through(OLD)))


def test_an_inlined_model_brings_its_doubts(b):
    y = b.inline(OLD, {"x": b.input("x", "int64", [2, 3])}, prefix="net")["y"]
    with pytest.raises(BuildError, match="'offset' may be a parameter"):
        Trainer(y.mean(), optim.SGD())
    Trainer(y.mean(), optim.SGD(), ["!net.offset", "!net.temperature"]).step(X)


def test_a_file_whose_notes_were_stripped_is_refused():
    model = onnx.load(DEFAULT)
    del model.graph.value_info[:]
    with pytest.raises(BuildError, match="'permute' may be a constant"):
        trainer_of(Builder.from_onnx(model))


def test_a_weight_whose_dequantization_is_spelled_out_is_frozen_without_doubt():
    model = onnx.load(DEFAULT)
    weight = next(tensor for tensor in model.graph.initializer if tensor.name == "val_2")
    weight.CopyFrom(onnx.numpy_helper.from_array(np.eye(4, dtype="int8"), "integers"))
    model.graph.node.insert(0, onnx.helper.make_node("Cast", ["integers"], ["val_2"], to=1))
    assert trained(Builder.from_onnx(model)) == set(Builder.from_onnx(DEFAULT).params) - {"fc.weight"}


def test_merged_weights_are_refused_once_the_whole_record_is_gone():
    model = onnx.load(DEFAULT)
    for part in (model.graph, *model.graph.value_info, *model.graph.node):
        del part.metadata_props[:]
    with pytest.raises(BuildError, match="may be two equal weights merged"):
        trainer_of(Builder.from_onnx(model))


def test_globs_leave_weights_out():
    b = Builder.from_onnx(DEFAULT, constants="rnn.*")
    assert trained(b, ["!*.bias", "!first.*"]) == {
        "temperature",
        "words.weight",
        "fc.weight",
        "second.weight",
        "norm.weight",
    }
    assert trained(b, ["f*", "!*.weight"]) == trained(b, {"params": ["f*", "!*.weight"]}) == {"first.bias", "fc.bias"}
    with pytest.raises(BuildError, match=r"'head.\*' matches no param"):
        trainer_of(b, "!head.*")


@pytest.mark.parametrize(
    ("options", "match"),
    [
        ({"constants": "head.*"}, r"'head.\*' in constants="),
        ({"constants": [1]}, "as strings"),
        ({"tied": ("fc.weight", "words.weight")}, "groups of names"),
        ({"tied": [("fc.weight", "word.weight")]}, "words.weight"),
        ({"tied": [("fc.weight", "words.weight")]}, "no copy"),
    ],
)
def test_bad_statements_are_refused(options, match):
    with pytest.raises(BuildError, match=match):
        Builder.from_onnx(DEFAULT, **options)


def test_the_command_lists_roles_reasons_ties_and_gradients(capsys, tmp_path):
    onnx.save(two_products(W + 1, "a = MatMul(x, v) s = Sign(a) y = Mul(h, s)"), tmp_path / "sign.onnx")
    assert [main(["weights", str(path)]) for path in (OLD, tmp_path / "sign.onnx", tmp_path / "absent.onnx")] == [
        0,
        0,
        2,
    ]
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert "words.weight float32 [6, 4] param yes onnx::MatMul_145 is used as a weight" in lines
    assert "norm.running_var float32 [3] state no - a running statistic" in lines
    assert "temperature float32 [] constant? no - a scalar" in lines
    assert "v float32 [4, 4] param no - is used as a weight" in lines
