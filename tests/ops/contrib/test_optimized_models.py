"""Whole models that hold onnxruntime's own ops: training them, looking into them, and what is refused."""

import numpy as np
import onnx
import onnxruntime
import pytest
from contrib_nodes import normal, softmax
from helpers import op_types, run_model
from models import model_from
from numpy.testing import assert_allclose

import builder
from builder import Builder, BuildError, ConversionError, FeedError, MissingGradientError, Trainer, losses, optim
from builder._cli import main

# One layer of a decoder, laid out as the model builder of onnxruntime-genai does it.
DECODER = """g (int64[batch, new] ids, int64[batch, total] mask, float[batch, 1, past, 16] past_key,
    float[batch, 1, past, 16] past_value) => (float[batch, new, 11] logits, float[batch, 1, total, 16] present_key)
    <int64[1] axes = {1}, int64 one = {1}> {
    lengths = ReduceSum(mask, axes)  last64 = Sub(lengths, one)  last = Cast<to = 6>(last64)
    shape = Shape(mask)  total64 = Gather(shape, one)  total = Cast<to = 6>(total64)
    x = Gather(words, ids)
    h = SimplifiedLayerNormalization<axis = -1, epsilon = 1e-5, stash_type = 1>(x, first)
    qkv = MatMul(h, projection)
    a, present_key, present_value = com.microsoft.GroupQueryAttention<num_heads = 2, kv_num_heads = 1, do_rotary = 1,
        local_window_size = -1, softcap = 0.0>(qkv, , , past_key, past_value, last, total, cos, sin)
    y = com.microsoft.SkipSimplifiedLayerNormalization<epsilon = 1e-5>(a, x, second)
    logits = MatMul(y, head)
}"""
WEIGHTS = {"words": (11, 32), "first": (32,), "projection": (32, 64), "second": (32,), "head": (32, 11)}


def decoder(dtype="float32"):
    arrays = {name: normal(*shape, seed=len(name)) / 3 for name, shape in WEIGHTS.items()}
    arrays |= {"cos": np.cos(normal(9, 8)), "sin": np.sin(normal(9, 8))}
    text = DECODER.replace("float[", "float16[") if dtype == "float16" else DECODER
    return model_from(text, **{name: array.astype(dtype) for name, array in arrays.items()})


def prompts(dtype="float32"):
    ids, empty = (np.arange(10)[:, None] + np.arange(6)) % 11, np.zeros((10, 1, 0, 16), dtype)
    return {"ids": ids, "mask": np.int64(np.arange(6) < 6 - ids[:, :1] % 3), "past_key": empty, "past_value": empty}


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_decoder_trains_in_batches_and_keeps_its_nodes(dtype):
    b, data = Builder.from_onnx(decoder(dtype)), prompts(dtype)
    logits, tolerance = b.outputs["logits"], 1e-5 if dtype == "float32" else 2e-2
    assert (set(b.params), logits.shape) == (set(WEIGHTS), ("batch", "new", 11))
    loss = losses.cross_entropy(logits.astype("float32").reshape(-1, 11), ((b.inputs["ids"] + 1) % 11).ravel())
    trainer = Trainer(loss, optim.Adam(0.03))
    before = trainer.evaluate(data, batch_size=4)["loss"]
    assert_allclose([b.run(loss, data), trainer.step(data)], before, rtol=tolerance)
    trainer.fit(data, epochs=10, batch_size=5)
    assert trainer.evaluate(data, batch_size=4)["loss"] < before / 4
    exported = b.to_onnx(b.outputs)
    assert {"GroupQueryAttention", "SkipSimplifiedLayerNormalization"} < set(op_types(exported))
    assert_allclose(trainer.predict(logits, data, batch_size=3), run_model(exported, data)["logits"], atol=tolerance)


@pytest.mark.parametrize("opset", [13, 21, 24])
def test_the_standard_form_of_a_decoder_continues_from_a_cache(opset):
    model = decoder()
    standard = builder.convert(model, opset, standard=True)
    assert [(entry.domain, entry.version) for entry in standard.opset_import] == [("", opset)]
    assert (standard.graph.input, standard.graph.output) == (model.graph.input, model.graph.output)
    step = {"ids": [[3], [4]], "mask": [[1, 1, 1, 1], [1, 1, 0, 0]]}
    step |= {"past_key": normal(2, 1, 3, 16), "past_value": normal(2, 1, 3, 16, seed=1)}
    for feeds in (prompts(), step):
        for found, expected in zip(*(run_model(each, feeds).values() for each in (standard, model)), strict=True):
            assert_allclose(found, expected, atol=1e-5, strict=True)


def test_a_summary_counts_the_work_inside():
    shapes = {"ids": [2, 6], "mask": [2, 6], "past_key": [2, 1, 0, 16], "past_value": [2, 1, 0, 16]}
    model = decoder()
    del model.graph.output[1]
    projections, attention = 2 * 12 * 32 * (64 + 11), 2 * 2 * 12 * 6 * 32
    assert projections + attention < builder.summary(model, shapes).flops < projections + 1.5 * attention


def test_the_steps_of_one_sequence_are_not_taken_for_rows():
    text = """g (float[1,S,4] x) => (float[1,S,4] y) {
        y = com.microsoft.MultiHeadAttention<num_heads = 1, scale = 1.0>(x, x, x) }"""
    b, x = Builder.from_onnx(model_from(text)), normal(1, 7, 4)
    y, expected = b.outputs["y"] * b.param("w", np.float32(1)), softmax(x @ x.swapaxes(1, 2)) @ x
    trainer = Trainer((y * y).mean(), optim.SGD(0.0))
    with pytest.raises(FeedError, match=r"order along S matters to .*MultiHeadAttention"):
        trainer.predict(y, {"x": x}, batch_size=2)
    assert_allclose(trainer.predict(y, {"x": x}, batch_size=2, rows="S"), expected, atol=1e-5)
    assert_allclose(trainer.evaluate({"x": x})["loss"], (expected**2).mean(), rtol=1e-5)


def test_the_output_of_the_optimizer_has_the_gradients_of_its_input(tmp_path):
    text = """g (float[N,2,5,5] x) => (float[N,N] y) <float half = {0.5}> {
        c = Conv(x, kernel)  r = Relu(c)  f = Flatten(r)  d = Gemm(f, w, bias)  a = Tanh(d)
        s = Sigmoid(a)  h = Mul(a, s)  t = Transpose(h)  p = MatMul(h, t)  y = Mul(p, half) }"""
    model = model_from(text, kernel=normal(3, 2, 3, 3) / 4, w=normal(27, 4) / 4, bias=normal(4))
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "fused.onnx")
    onnxruntime.InferenceSession(model.SerializeToString(), options)
    fused = onnx.load(tmp_path / "fused.onnx")
    assert {"FusedConv", "FusedGemm", "FusedMatMul", "QuickGelu"} <= set(op_types(fused))

    def trained(model):
        b = Builder.from_onnx(model)
        Trainer(b.outputs["y"].mean(), optim.SGD(1.0)).step({"x": normal(3, 2, 5, 5)})
        return [b.get_weights()[name] for name in ("kernel", "w", "bias")]

    for found, expected in zip(trained(fused), trained(model), strict=True):
        assert_allclose(found, expected, atol=1e-5)


def test_nodes_in_branches_and_loops():
    text = """g (float[N] x, bool c) => (float[N] y) <int64 n = {2}, bool go = {1}> {
        y = Loop(n, go, x) <body = b (int64 i, bool on, float[N] h) => (bool more, float[N] o) { more = Identity(on)
            o = If(c) <then_branch = t () => (float[N] p) { p = com.microsoft.QuickGelu<alpha = 0.0>(h) },
                       else_branch = e () => (float[N] q) { q = Neg(h) }> }> }"""
    model, feeds = model_from(text), {"x": np.float32([4, 8]), "c": True, "grad_y": np.float32([1, 1])}
    standard = builder.convert(model, standard=True)
    assert "QuickGelu" not in op_types(standard)
    assert run_model(standard, feeds)["y"].tolist() == [1, 2]
    assert run_model(builder.vjp(model, "x", "y"), feeds)["grad_x"].tolist() == [0.25, 0.25]


@pytest.mark.parametrize(
    ("node", "reason"),
    [
        ("h = com.microsoft.FusedMatMul<transA = 1>(x, v)", "ignores `transA`"),
        ('h = ai.onnx.ml.LinearRegressor<coefficients = [1.0, 1.0], post_transform = "PROBIT">(x)', "post_transform"),
        ("h = com.microsoft.SampleOp(x)", "register_gradient|value_info|no decomposition"),
    ],
)
def test_a_node_that_is_not_covered_runs_and_is_refused_with_the_reason(node, reason):
    model = model_from(f"g (float[2,2] x) => (float y) {{ {node} y = ReduceSum<keepdims = 0>(h) }}", v=normal(2))
    model.opset_import.add(domain="ai.onnx.ml", version=1)
    b, feeds = Builder.from_onnx(model), {"x": np.float32([[0.1, 0.2], [0.3, 0.4]])}
    assert b.run(b.outputs["y"], feeds) == run_model(model, feeds)["y"]
    with pytest.raises(MissingGradientError, match=reason):
        builder.vjp(model, "x", "y")
    with pytest.raises(ConversionError, match=f"no standard form:\n.*({reason})"):
        builder.convert(model, standard=True)


@pytest.mark.parametrize(
    ("node", "reason"),
    [
        ("y = com.microsoft.Gelu<novel = 1>(x)", "attribute 'novel' is not supported"),
        ("y = com.microsoft.Gelu(x, x)", "input 1 is not supported"),
        ("y, z = com.microsoft.Gelu(x)", "output 1 is not supported"),
        ("y = com.microsoft.BiasGelu(x)", "input 1, bias, is missing"),
        ("y = com.microsoft.MultiHeadAttention(x, x, x)", "attribute num_heads is missing"),
        ("y = com.microsoft.MultiHeadAttention<num_heads = 0>(x, x, x)", "do not fit"),
        ("y = com.microsoft.MultiHeadAttention<num_heads = 3>(x, x, x)", "do not fit"),
        ('y = com.microsoft.FusedGemm<activation = "Novel">(w, w)', "activation 'Novel'"),
    ],
)
def test_what_a_decomposition_does_not_name_is_never_ignored(node, reason):
    model = model_from(f"g (float[1,2,4] x) => (float[?,?,?] y) {{ {node} }}", w=normal(2, 2))
    with pytest.raises(ConversionError, match=reason):
        builder.convert(model, standard=True)


def test_blocks_of_channels_are_refused_with_the_level_to_use():
    model = model_from("g (float[1,8,2,2] x) => (float[1,8,2,2] y) { h = com.microsoft.nchwc.Conv(x, x) y = Neg(h) }")
    model.opset_import.add(domain="com.microsoft.nchwc", version=1)
    with pytest.raises(MissingGradientError, match="ORT_ENABLE_EXTENDED"):
        builder.vjp(model, "x", "y")


def test_an_empty_batch_does_not_end_the_process():
    b = Builder.from_onnx(decoder())
    with pytest.raises(FeedError, match="empty batch"):
        b.run(b.outputs["logits"], {name: array[:0] for name, array in prompts().items()})


def test_a_past_counts_without_outputs_for_the_present():
    text = """g (float[1,1,4] x, float[1,1,2,4] past) => (float[1,1,4] y) {
        y = com.microsoft.MultiHeadAttention<num_heads = 1, scale = 1.0>(x, x, x, , , , past, past) }"""
    b, feeds = Builder.from_onnx(model_from(text)), {"x": normal(1, 1, 4), "past": normal(1, 1, 2, 4)}
    keys = np.concatenate([feeds["past"][0], feeds["x"]], 1)
    for found in (b.run(b.outputs["y"], feeds), run_model(b.to_onnx(b.outputs), feeds)["y"]):
        assert_allclose(found, softmax(feeds["x"] @ keys.swapaxes(1, 2)) @ keys, atol=1e-6)


def test_the_command(tmp_path):
    source, result = str(tmp_path / "in.onnx"), str(tmp_path / "out.onnx")
    onnx.save(decoder(), source)
    assert main(["convert", source, "-o", result, "--standard"]) == 0
    assert {node.domain for node in onnx.load(result).graph.node} == {""}
    with pytest.raises(BuildError, match="Give an opset"):
        builder.convert(source)
