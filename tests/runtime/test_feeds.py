"""Feeds and weights that come from pandas and PyTorch."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from builder import Builder, FeedError, Trainer, losses, nn, optim


@pytest.fixture
def pd():
    return pytest.importorskip("pandas")


def fed(data, dtype="float32"):
    b = Builder()
    return b.run(+b.input("x", dtype, None), {"x": data})


def mixed(pd):
    return pd.DataFrame(
        {
            "flag": [True, False],
            "count": pd.array([3, 4], "Int64"),
            "share": pd.array([0.5, 0.25], "Float64"),
            "member": pd.array([False, True], "boolean"),
            "age": [1.5, np.nan],
            "grade": pd.Categorical([7, 9]),
        }
    )


def test_a_frame_of_mixed_columns_is_a_matrix(pd):
    expected = np.float32([[1, 3, 0.5, 0, 1.5, 7], [0, 4, 0.25, 1, np.nan, 9]])
    frame = mixed(pd)
    assert_array_equal(fed(frame), expected, strict=True)
    assert_array_equal(fed(frame.to_numpy()), expected, strict=True)
    assert_array_equal(fed(frame.iloc[0]), expected[0], strict=True)
    assert fed(frame.iloc[:0]).shape == (0, 6)
    for position, label in enumerate(frame):
        assert_array_equal(fed(frame[label]), expected[:, position], strict=True)


def test_integer_and_bool_columns_stay_exact(pd):
    frame = pd.DataFrame({"id": pd.array([2**60 + 1], "Int64"), "flag": pd.array([True], "boolean")})
    assert fed(frame, "int64").tolist() == [[2**60 + 1, 1]]
    assert fed(frame[["flag", "flag"]], "bool").tolist() == [[True, True]]


@pytest.mark.parametrize("dtype", ["Int64", "Float64", "boolean"])
def test_a_missing_value_is_nan_and_only_floats_hold_it(pd, dtype):
    column = pd.Series([1, None], dtype=dtype)
    assert_array_equal(fed(column), [1, np.nan])
    assert_array_equal(fed(pd.DataFrame({"a": column, "b": [True, False]})), [[1, 1], [np.nan, 0]])
    for declared in ("int64", "bool"):
        with pytest.raises(FeedError, match=r"missing values.*fillna"):
            fed(column, declared)


def test_columns_that_are_not_numbers_are_named(pd):
    frame = pd.DataFrame({"age": [1.5], "zip": ["10115"], "day": pd.to_datetime(["2020-01-01"])})
    with pytest.raises(FeedError, match=r"columns \['zip', 'day'\], which are not numbers"):
        fed(frame)
    with pytest.raises(FeedError, match="is string, but must be float32"):
        fed(frame["zip"])
    with pytest.raises(FeedError, match="mixes text with numbers or missing values"):
        fed(pd.Series(["a", None]), "string")
    with pytest.raises(FeedError, match="holds None"):
        fed([1.0, None])
    assert fed(frame[["zip"]], "string").tolist() == [["10115"]]


def test_a_frame_trains_as_its_numbers_do(pd):
    def trained(x, y):
        b = Builder()
        loss = losses.mse_loss(nn.Linear(1)(b.input("x", "float32", ["N", 5])).ravel(), b.input("y", "float32", ["N"]))
        Trainer(loss, optim.SGD(0.01)).fit({"x": x, "y": y}, 2, batch_size=1, progress=False)
        return b.get_weights()["linear_0.weight"]

    frame = mixed(pd).drop(columns="age").set_axis([5, 2])
    assert_array_equal(trained(frame, frame["count"]), trained([[1, 3, 0.5, 0, 7], [0, 4, 0.25, 1, 9]], [3, 4]))


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize("names", [[], ["0.weight"], ["0.num_batches_tracked"]])
def test_arrays_that_match_no_name_are_refused(names, strict):
    b = Builder()
    trainer = Trainer(b.param("w", 1.0) ** 2, optim.SGD())
    for load in (b.set_weights, trainer.load_state):
        with pytest.raises(FeedError, match=r"No name matches.*'w'"):
            load(dict.fromkeys(names, 2.0), strict=strict)


def test_a_model_without_weights_takes_none():
    b = Builder()
    b.set_weights(b.get_weights())
    with pytest.raises(FeedError, match="until its first call"):
        b.set_weights({"w": 1.0}, strict=False)
    with pytest.raises(FeedError, match="not a list"):
        b.set_weights([np.ones(3)])


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "bfloat16"])
@pytest.mark.parametrize("keep_vars", [False, True])
def test_set_weights_takes_a_state_dict(dtype, keep_vars):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    twin = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4))
    rows = torch.randn(5, 3)
    twin(rows)
    b = Builder()
    y = nn.BatchNorm(name="1")(nn.Linear(4, name="0")(b.input("x", "float32", ["N", 3])))
    b.set_weights(twin.to(getattr(torch, dtype)).state_dict(keep_vars=keep_vars))
    assert_allclose(b.run(y, {"x": rows}), twin.float().eval()(rows).detach(), atol=1e-6)
