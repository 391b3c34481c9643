"""The arguments of vmap, and what keeps its meaning under it."""

import numpy as np
import pytest
from helpers import choose, op_types, run_model, sample
from numpy.testing import assert_allclose, assert_array_equal
from row_loops import check_vmap

from builder import Builder, BuildError, FeedError, nn
from builder._ops.assertions import runtime_assert

X = sample(4, 3)


def test_axes_and_nested_arguments(b):
    def function(pair, table, scale):
        return {"sum": pair[0] + pair[1] * scale, "more": (table["w"].sum(), 1.5)}

    x = b.constant(X)
    found = b.vmap(function, ((0, -1), None, None), {"sum": 1, "more": 0})((x, X.T), {"w": x}, 2)
    assert_allclose(b.run(found["sum"]), 3 * X.T)
    assert_allclose(b.run(found["more"]), [[X.sum()] * 4, [1.5] * 4])


def test_nested_maps_give_all_pairs(b):
    x = b.input("x", "float64", ["N", 3])
    distances = b.vmap(lambda p: b.vmap(lambda q: ((p - q) ** 2).sum())(x))(x)
    assert distances.shape == ("N", "N")
    assert_allclose(b.run(distances, {"x": X}), ((X[:, None] - X) ** 2).sum(2))


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda b, x: b.vmap(x), "takes a function"),
        (lambda b, x: b.vmap(max)(x, key=x), "by position"),
        (lambda b, x: b.vmap(max, None)(x), "no rows"),
        (lambda b, x: b.vmap(max, (0, 0))(x), "one for each"),
        (lambda b, x: b.vmap(max, "N")(x), "no axis"),
        (lambda b, x: b.vmap(max, 2)(x), "no axis 2"),
        (lambda b, x: b.vmap(max, (0, 1))(x, x), "has 4 rows, but .* has 3"),
        (lambda b, x: b.vmap(nn.Linear(2), out_axes=2)(x), "no axis 2"),
        (lambda b, x: b.vmap(lambda row: None)(x), "Return at least one value"),
        (lambda b, x: b.vmap(lambda row: b.assign(b.state("s", X[0]), row) or row)(x), "assigns the state 's'"),
        (lambda b, x: b.vmap(lambda row: nn.BatchNorm()(row[None]))(x), "eval_mode"),
    ],
)
def test_a_refused_call_changes_nothing(b, call, words):
    x = b.input("x", "float64", [4, 3])
    with pytest.raises(BuildError, match=words):
        call(b, x)
    assert list(b.values) == ["x"]


def test_symbolic_row_counts_are_compared_at_run_time(b):
    y = b.vmap(lambda p, q: p + q)(b.input("p", "float32", ["N"]), b.input("q", "float32", ["M"]))
    assert b.run(y, {"p": [1, 2], "q": [3, 4]}).tolist() == [4, 6]
    with pytest.raises(FeedError, match="number of rows"):
        b.run(y, {"p": [1, 2], "q": [3]})


def test_a_row_cannot_leave_the_function(b):
    rows = []
    b.vmap(lambda row: rows.append(row) or row)(b.constant(X))
    with pytest.raises(BuildError, match="outside its function under vmap"):
        rows[0] + 1


def test_batch_norm_with_running_statistics_or_with_each_row_s_own():
    norms = nn.BatchNorm(), nn.BatchNorm(track_running_stats=False)

    def function(b, x):
        with b.eval_mode():
            return [norm(x) for norm in norms]

    check_vmap(function, sample(2, 3, 4, dtype="float32"))


def test_a_gradient_for_each_row_reaches_weights_before_the_map(b):
    w = b.param("w", [1.0, 2.0, 3.0], "float64")
    (slopes,) = b.vmap(lambda row: b.grad((row * row).sum(), [w]))(b.constant(X) * w)
    assert_allclose(b.run(slopes), 2 * X * X * [1, 2, 3])


def test_gradients_of_a_cnn_for_each_example():
    conv, head = nn.Conv(2, 3, stride=2, padding=1), nn.Linear(1)

    def slopes(b, image):
        return b.grad(head(conv(image[None]).tanh().max_pool([2, 2]).ravel()).sum(), b.params.values())

    check_vmap(slopes, sample(3, 2, 6, 6, dtype="float32"), gradients=False)


@pytest.mark.parametrize(
    "draw",
    [
        lambda b, x: nn.Dropout()(b.ones([64])),
        lambda b, x: b.op.Dropout(b.ones([64]), 0.5, True),
        lambda b, x: b.op.RandomNormal(shape=[64]),
        lambda b, x: b.rand([64]),
        lambda b, x: b.op.Multinomial(np.zeros((1, 9), "float32"), sample_size=64)[0],
        lambda b, x: choose(b, x[0] > 0, lambda: nn.Dropout()(b.ones([64])), lambda: b.randn([64])),
        lambda b, x: nn.Dropout()(b.ones([64])) + x[x > 9].sum().astype("float32"),
        lambda b, x: b.vmap(lambda _: choose(b, x[0] > -9, lambda: nn.Dropout()(b.ones([64])), lambda: b.ones([64])))(
            x
        ),
    ],
)
def test_each_row_draws_its_own_numbers(b, draw):
    drawn = b.run(b.vmap(lambda row: draw(b, row))(b.input("x", "float64", ["N", 3])), {"x": X}, training=True)
    rows = drawn.reshape(-1, 64)
    assert len(np.unique(rows, axis=0)) == len(rows)


@pytest.mark.parametrize("drop", [lambda b, x: nn.Dropout()(x), lambda b, x: b.op.Dropout(x, 0.5, True)])
def test_gradients_see_the_mask_of_the_forward_pass(b, drop):
    def function(row):
        dropped = drop(b, row)
        y = choose(b, row[0] > 0, lambda: drop(b, dropped), lambda: row)
        return y, *b.grad(y, [row])

    x = b.input("x", "float64", ["N", 16])
    y, inside = b.vmap(function)(x)
    y, *slopes = b.run([y, inside, *b.grad(y, [x])], {"x": sample(6, 16)}, training=True)
    assert_allclose(slopes, [y / sample(6, 16)] * 2)


def test_an_assertion_judges_only_the_rows_of_its_branch(b):
    table, x = nn.Embedding(3, 2), b.input("x", "int64", ["N"])
    y = b.vmap(lambda i: choose(b, i >= 0, lambda: table(i), lambda: b.zeros([2])))(x)
    assert_array_equal(b.run(y, {"x": [-1, 2]})[1], b.run(table.weight)[2])
    with pytest.raises(FeedError, match="out of range"):
        b.run(y, {"x": [-1, 3]})


def test_a_run_time_assertion_fails_if_any_row_does(b):
    x = b.input("x", "int64", ["N"])
    y = b.vmap(lambda i: choose(b, i > 0, lambda: runtime_assert(i % 2 == 0, "it is even.", i[None])[0], lambda: i))(x)
    assert b.run(y, {"x": [3, -2]}).tolist() == [3, -2]
    assert "Loop" not in op_types(b.to_onnx({"y": y}))
    with pytest.raises(FeedError, match="it is even"):
        b.run(y, {"x": [3, 2]})


def test_custom_and_stopped_gradients_apply_to_each_row():
    def function(b, x, w):
        clipped = b.custom_gradient(w, [w], lambda g: g.clip(-0.1, 0.1))
        rounded = b.custom_gradient(w.round(), [w], lambda g: g * 2)
        scaled = b.custom_gradient(w * 1, [w], lambda g: g * x)
        return (
            b.custom_gradient(x.sin(), [x, w], lambda g: [g * w, g]) * b.stop_gradient(x)
            + (clipped + rounded + scaled) * x
        )

    check_vmap(function, X, X[0], in_axes=(0, None))
    check_vmap(lambda b, x, w: choose(b, x[0] > 0, lambda: function(b, x, w), lambda: x), X, X[0], in_axes=(0, None))


def test_a_file_for_one_image_gets_a_batch_axis(b):
    one = Builder(opset=11)
    features = nn.Conv(2, 3)(one.input("image", "float32", [1, 1, 4, 4])).relu()
    model = one.to_onnx({"scores": nn.Linear(3)(features.reshape(1, 8)).softmax()})
    images = sample(5, 1, 4, 4, dtype="float32")

    scores = b.vmap(lambda image: b.inline(model, {"image": image[None]})["scores"][0])(
        b.input("x", "float32", ["N", 1, 4, 4])
    )
    batched = b.to_onnx({"scores": scores})
    expected = [run_model(model, {"image": image[None]})["scores"][0] for image in images]
    assert_allclose(run_model(batched, {"x": images})["scores"], expected, rtol=1e-5)
    assert "Loop" not in op_types(batched)


def test_constant_conditions_and_other_dtypes(b):
    x = b.constant(X, "float16")
    y, sign, word = b.vmap(lambda row: [
        choose(b, row[0] > 9, lambda: row.sqrt() * row, lambda: row * 2),
        choose(b, row[0] > 0, lambda: row > 0, lambda: row < 0),
        choose(b, row[0] > 0, lambda: b.constant("up"), lambda: b.constant("down")),
    ])(x)  # fmt: skip
    assert_array_equal(b.run(b.grad(y, [x])[0]), np.full((4, 3), 2, "float16"), strict=True)
    assert_array_equal(b.run(sign), (X > 0) == (X[:, :1] > 0))
    assert b.run(word).tolist() == ["up" if row[0] > 0 else "down" for row in X]


def test_a_custom_op_gets_its_gradient_before_or_after_the_map(b):
    def inverse(matrix):
        return b.custom_op("com.microsoft", "Inverse", [matrix], outputs=[("float32", [1, 1])])[0]

    x = b.constant([[[2.0]], [[4.0]]])
    before = b.vmap(inverse)(x)
    b.register_gradient("com.microsoft", "Inverse", lambda node, g: [-g * node.outputs[0] ** 2])
    for y in (before, b.vmap(inverse)(x)):
        assert_allclose(np.ravel(b.run([y, *b.grad(y, [x])])), [1 / 2, 1 / 4, -1 / 4, -1 / 16])
