"""Which axis `fit`, `evaluate` and `predict` cut."""

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose

from builder import Builder, FeedError, Trainer, losses, nn, optim

RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.normal(size=shape).astype("float32")


def assert_cut(b, loss, data, steps, **options):
    """Batches of 4 rows take `steps` steps, and give the loss of all the data."""
    trainer, expected = Trainer(loss, optim.SGD(0.0)), b.run(loss, data)
    assert_allclose(trainer.fit(data, batch_size=4, **options)["loss"], [expected], rtol=1e-5)
    assert trainer.state()["optim.step"] == steps
    assert_allclose(trainer.evaluate(data, 4, **options)["loss"], expected, rtol=1e-5)
    return trainer


@pytest.mark.slow
@pytest.mark.parametrize("names", ["TN", "SM", ["sequence_length", "batch_size"], [None, None], [9, "M"]], ids=str)
def test_time_major_sequences_are_cut_along_their_second_axis(b, names):
    y, last = nn.GRU(3, batch_first=False)(b.input("x", "float32", [*names, 2]))
    data = {"x": normal(9, 10, 2), "y": normal(9, 10, 3)}
    trainer = assert_cut(b, losses.mse_loss(y, b.input("y", "float32", [*names, 3])), data, steps=3)
    for value in (y, last, last[0], y.swapaxes(0, 1), y.reshape(-1, 3)):
        assert_allclose(trainer.predict(value, data, 4), b.run(value, data), atol=1e-6, strict=True)


@pytest.mark.slow
def test_time_major_sequences_with_a_label_each(b):
    pooled = nn.Linear(3)(b.input("x", "float32", ["S", "M", 2])).mean(0)
    loss = losses.cross_entropy(pooled, b.input("y", "int64", ["M"]))
    assert_cut(b, loss, {"x": normal(10, 10, 2), "y": np.arange(10) % 3}, steps=3)


def test_a_fixed_batch_is_cut_where_the_data_is_longer(b):
    y = nn.GRU(3, batch_first=False)(b.input("x", "float32", [4, 4, 2]))[0]
    data = {"x": normal(4, 12, 2)}
    expected = np.concatenate([b.run(y, {"x": x}) for x in np.split(data["x"], 3, axis=1)], axis=1)
    trainer = Trainer((y * y).mean(), optim.SGD(0.0))
    assert_allclose(trainer.predict(y, data, 4), expected)
    assert_allclose(trainer.fit(data, batch_size=4)["loss"], [np.mean(expected**2)], rtol=1e-5)


@pytest.mark.parametrize("size", [10, "C", None])
def test_class_weights_go_whole_although_they_are_as_long_as_the_rows(b, size):
    weight = b.input("weight", "float32", [size])
    logits = nn.Linear(10)(b.input("x", "float32", ["M", 3]))
    loss = losses.cross_entropy(logits, b.input("y", "int64", ["M"]), weight=weight)
    assert_cut(b, loss, {"x": normal(10, 3), "y": np.arange(10) // 2, "weight": np.arange(1, 11)}, steps=3)


def test_a_summary_of_another_feed_is_of_all_of_it(b):
    context = b.input("context", "float32", ["M", 2]).mean(0)
    loss = ((nn.Linear(2)(b.input("x", "float32", ["N", 2])) + context) ** 2).mean()
    assert_cut(b, loss, {"x": normal(10, 2), "context": normal(10, 2)}, steps=3)


def test_tables_go_whole(b):
    table, centres = b.input("table", "float32", ["V", 3]), b.input("centres", "float32", ["K", 3])
    h = nn.Linear(3)(table[b.input("ids", "int64", ["N"])])
    data = {"table": normal(10, 3), "centres": normal(10, 3), "ids": np.arange(10) // 3}
    assert_cut(b, ((h @ centres.T) ** 2).mean(), data, steps=3)


@pytest.mark.parametrize("names", [[None] * 3, ["batch", "N", "labels"]], ids=str)
def test_sizes_need_not_share_a_name(b, names):
    x, mask = b.input("x", "float32", [names[0], "T", 2]), b.input("mask", "float32", [names[1], None, 1])
    logits = nn.Linear(3)((x * mask).sum(1))
    data = {"x": normal(10, 10, 2), "mask": normal(10, 10, 1), "y": np.arange(10) % 3}
    assert_cut(b, losses.cross_entropy(logits, b.input("y", "int64", [names[2]])), data, steps=3)


def adjacency(b, h):
    return b.input("a", "float32", ["N", "N"]) @ h, {"a": normal(40, 40)}


def unnamed_adjacency(b, h):
    return h + b.input("a", "float32", [None, None]) @ h, {"a": normal(40, 40)}


def stored_adjacency(b, h):
    return b.constant(normal(40, 40)) @ h, {}


def edge_list(b, h):
    source, target = b.input("source", "int64", ["E"]), b.input("target", "int64", ["E"])
    summed = b.op.ScatterND(h, target[:, None], h[source], reduction="add")
    return summed, {"source": RNG.integers(40, size=40), "target": RNG.integers(40, size=40)}


def edges_with_self_loops(b, h):
    edges, nodes = b.input("edges", "int64", [2, "E"]), b.op.Range(0, h.length(0), 1)
    source, target = (b.op.Concat(edges[end], nodes, axis=0) for end in (0, 1))
    return b.op.ScatterND(h, target[:, None], h[source], reduction="add"), {"edges": RNG.integers(40, size=(2, 40))}


def one_hot_neighbours(b, h):
    chosen = b.input("neighbour", "int64", ["N"])[:, None] == b.op.Range(0, h.length(0), 1)
    return chosen.astype("float32") @ h, {"neighbour": RNG.integers(40, size=40)}


def einsum_adjacency(b, h):
    return b.op.Einsum(b.constant(normal(40, 40)), h, equation="ij,j...->i..."), {}


def neighbours(b, h):
    return h.reshape(-1, 2, 3)[:, ::-1].reshape(-1, 3), {}


def positions(b, h):
    return h + nn.Embedding(40, 3)(b.op.Range(0, h.length(0), 1)), {}


def one_sequence(b, h):
    return nn.GRU(3, batch_first=True)(h[None])[0][0], {}


@pytest.mark.slow
@pytest.mark.parametrize(
    "mix",
    [
        adjacency,
        unnamed_adjacency,
        stored_adjacency,
        edge_list,
        edges_with_self_loops,
        one_hot_neighbours,
        einsum_adjacency,
        neighbours,
        positions,
        one_sequence,
        lambda b, h: (h.cumsum(0), {}),
    ],
)
def test_rows_whose_order_matters_are_refused_or_taken_whole(b, mix):
    logits, data = mix(b, nn.Linear(3)(b.input("x", "float32", ["N", 2])))
    loss = losses.cross_entropy(logits, b.input("y", "int64", ["N"]))
    data |= {"x": normal(40, 2), "y": np.arange(40) % 3}
    trainer, expected = Trainer(loss, optim.SGD(0.0)), b.run(loss, data)
    for call in (trainer.fit, lambda data: trainer.evaluate(data, 8), lambda data: trainer.predict(logits, data, 8)):
        with pytest.raises(FeedError, match=r"rows are unclear.*rows=\{\}"):
            call(data)
    assert trainer.state()["optim.step"] == 0
    for options in ({"rows": {}}, {"batch_size": 40}):
        assert_allclose(trainer.fit(data, 2, **options)["loss"], [expected] * 2, rtol=1e-5)
    assert_allclose(trainer.fit([data, data])["loss"], [expected], rtol=1e-5)
    assert_allclose([trainer.evaluate(given)["loss"] for given in (data, [data, data])], expected, rtol=1e-5)
    assert_allclose(trainer.predict(logits, data), b.run(logits, data), atol=1e-5)


def test_the_steps_of_one_sequence_are_not_rows(b):
    pooled = nn.Linear(3)(b.input("x", "float32", ["T", 2])).max(0)
    trainer = Trainer(losses.mse_loss(pooled, b.input("y", "float32", [3])), optim.SGD())
    with pytest.raises(FeedError, match="rows are unclear"):
        trainer.fit({"x": normal(40, 2), "y": normal(3)})


def test_a_contrastive_loss_and_dropout_leave_the_rows_free(b):
    x = b.input("x", "float32", ["N", 2])
    u, v = nn.Linear(3)(nn.Dropout()(x)), nn.Linear(3)(nn.BatchNorm()(x))
    trainer = Trainer(losses.cross_entropy(u @ v.T, b.op.Range(0, x.length(0), 1)), optim.SGD())
    trainer.fit({"x": normal(12, 2)}, batch_size=4)
    assert trainer.state()["optim.step"] == 3


def test_a_batch_of_graphs_is_cut_between_the_graphs(b):
    h = b.input("a", "float32", ["G", "N", "N"]) @ nn.Linear(3)(b.input("x", "float32", ["G", "N", 2]))
    assert_cut(b, (h * h).mean(), {"a": normal(10, 5, 5), "x": normal(10, 5, 2)}, steps=3)


def test_links_are_cut_and_their_nodes_are_not(b):
    h, pairs = nn.Linear(3)(b.input("x", "float32", ["N", 2])), b.input("pairs", "int64", [2, "E"])
    loss = losses.mse_loss((h[pairs[0]] * h[pairs[1]]).sum(1), b.input("y", "float32", ["E"]))
    assert_cut(b, loss, {"x": normal(10, 2), "pairs": RNG.integers(10, size=(2, 10)), "y": normal(10)}, steps=3)


def test_rows_may_be_picked_by_their_own_positions(b):
    x, y = b.input("x", "float32", ["N", 2]), b.input("y", "int64", ["N"])
    places = b.op.Concat(b.op.Range(0, x.length(0), 1)[:, None], y[:, None], axis=1)
    loss = -b.op.GatherND(nn.Linear(3)(x).log_softmax(1), places).mean()
    assert_cut(b, loss, {"x": normal(10, 2), "y": np.arange(10) % 3}, steps=3)


def test_users_can_state_the_rows(b):
    x, scale = b.input("x", "float32", ["P", "Q"]), b.input("scale", "float32", ["K"])
    y = x * b.param("w", 2.0)
    loss, data = (y * y).mean() * scale.mean(), {"x": normal(4, 10), "scale": normal(3)}
    for rows, steps in [("Q", 3), ({"x": -1}, 3), ({"x": 0, "scale": None}, 1), ({"scale": None}, 1)]:
        trainer = assert_cut(b, loss, data, steps, rows=rows)
        assert_allclose(trainer.predict(y, data, 3, rows=rows), 2 * data["x"])
    assert Trainer(loss, optim.SGD(), rows="Q").evaluate(data, 3)["loss"] == pytest.approx(b.run(loss, data))
    for rows, message in [
        (None, r"same number of rows.*rows="),
        ("N", r"called \['K', 'P', 'Q'\]"),
        ({"xs": 0}, "names no input"),
        ({"x": 2}, "Give an axis"),
        (1, "rows is 1"),
        ({}, "Leave out batch_size"),
    ]:
        with pytest.raises(FeedError, match=message):
            trainer.fit(data, batch_size=2, rows=rows)
    with pytest.raises(FeedError, match="'scale' is as long as the rows"):
        trainer.fit(data | {"scale": normal(10)}, rows="Q")


def test_a_square_feed_is_never_cut_along_one_axis(b):
    trainer = Trainer(b.input("a", "float32", ["N", "N"]).sum() * b.param("w", 1.0), optim.SGD())
    with pytest.raises(FeedError, match="cannot be cut along one axis"):
        trainer.fit({"a": normal(4, 4)}, rows="N")


def test_an_imported_model_whose_sizes_are_lost_is_cut_along_its_first_axis():
    text = "g (float[batch_size, length, 2] x, int64[3] shape) => (float[a, b, c] y) { y = Reshape(x, shape) }"
    b = Builder.from_onnx(onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> {text}'))
    y = b.outputs["y"] * b.param("w", 2.0)
    data = {"x": normal(10, 4, 2), "shape": [0, 0, -1]}
    assert_allclose(assert_cut(b, (y * y).mean(), data, steps=3).predict(y, data, 4), 2 * data["x"])


def test_data_frames_are_data(b):
    pandas = pytest.importorskip("pandas")
    columns = {"age": np.arange(10) / 2, "flag": np.arange(10) > 3, "count": pandas.array(range(10), "Int64")}
    frame = pandas.DataFrame(columns).sample(frac=1, random_state=0)
    x, y = b.input("x", "float32", ["N", 3]), b.input("count", "int64", ["N"])
    total = x.sum(1) * b.param("w", 1.0)
    trainer = Trainer(losses.mse_loss(total, y.astype("float32")), optim.SGD(0.0))
    order, data = frame.index.to_numpy(), {"x": frame, "count": frame["count"]}
    expected = np.mean((order / 2 + (order > 3)) ** 2)
    assert_allclose(trainer.predict(total, data, 4), order * 1.5 + (order > 3))
    assert_allclose(list(trainer.fit(data, 1, 4, validation=data).values()), [[expected]] * 2, rtol=1e-6)
    assert_allclose(trainer.evaluate([data])["loss"], expected, rtol=1e-6)
    assert_allclose(trainer.predict(y * 2, frame, 4), order * 2)
