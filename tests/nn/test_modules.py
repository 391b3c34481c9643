"""Modules: their names, their sharing of weights, and what they refuse."""

import copy
import dataclasses

import numpy as np
import pytest
from safetensors.numpy import save_file

from builder import Builder, BuildError, FeedError, Trainer, Value, nn, optim


class Block(nn.Module):
    def __init__(self, name=None):
        super().__init__(name)
        self.norm, self.fc = nn.LayerNorm(), nn.Linear(4, bias=False)

    def forward(self, x):
        return x + self.fc(self.norm(x)).relu()


def module(forward, **attributes):
    made = type("Net", (nn.Module,), {"forward": forward})()
    for name, item in attributes.items():
        setattr(made, name, item)
    return made


def linear():
    return nn.Linear(4, bias=False)


@pytest.fixture
def x(b):
    return b.input("x", "float32", ["N", 4])


def test_weights_are_named_by_attribute_and_position(b, x):
    class Net(nn.Module):
        def __init__(self):  # with no super().__init__()
            self.blocks = nn.ModuleList([nn.ModuleList([linear()]), Block()])
            self.head = nn.Sequential(Value.relu, nn.BatchNorm(affine=False), nn.Linear(4, bias=False, name="unused"))
            self.plain = {"a": []}
            self.plain["a"].append((linear(),))
            self._name = self._graph = self._weights = "mine"

        def forward(self, x):
            return self.plain["a"][0][0](self.head(self.blocks[1](self.blocks[0][0](x))))

    net = Net()
    net(x), net(x)
    names = ["blocks.0.0.weight", "blocks.1.norm.weight", "blocks.1.norm.bias", "blocks.1.fc.weight", "head.2.weight"]
    assert list(b.params) == [*names, "plain.a.0.0.weight"]
    assert dict(net.named_parameters()).keys() == b.params.keys()
    assert [name for name, _ in net.named_buffers()] == ["head.1.running_mean", "head.1.running_var"]
    assert net.state_dict().keys() == b.get_weights().keys()


@pytest.mark.parametrize(
    "call",
    [
        lambda net, x: net.body[0].fc(x),
        lambda net, x: net.body[0].fc.forward(x),
        lambda net, x: net.body[:1](x),
        lambda net, x: net.forward(x=x),
    ],
)
def test_names_do_not_depend_on_what_is_called_first(b, x, call):
    call(module(lambda self, x: self.body(x), body=nn.Sequential(Block())), x)
    assert "body.0.fc.weight" in b.params


def test_only_a_name_or_a_scope_prefixes_the_outermost_module(b, x):
    Block()(x), Block(name="named")(x)
    with b.scope("scoped"):
        scoped = Block()
    scoped(x)
    names = ["fc.weight", "named.fc.weight", "scoped.fc.weight"]
    assert [name for name in b.params if "fc" in name] == names
    with pytest.raises(BuildError, match="give one a name="):
        Block()(x)
    assert len(b.params) == 9


def test_a_plain_sequential_keeps_numbered_names_and_loads_by_position(b, x):
    nn.Sequential(linear(), Value.relu, nn.Sequential(linear()))(x)
    b.set_weights({"0.weight": np.eye(4), "2.0.weight": 2 * np.eye(4)})
    assert {name: array[0, 0] for name, array in b.get_weights().items()} == {
        "linear_0.weight": 1,
        "linear_1.weight": 2,
    }
    nn.Sequential(linear())(x)
    with pytest.raises(FeedError, match="could be"):
        b.set_weights({"0.weight": np.eye(4)}, strict=False)


def test_a_sequential_of_own_modules_names_by_position(b, x):
    nn.Sequential(linear(), Block(), Block())(x)
    assert {"0.weight", "1.fc.weight", "2.fc.weight"} < b.params.keys()


def test_the_entries_of_a_container_can_be_replaced(b, x):
    net = nn.Sequential({"body": nn.ReLU(), "act": nn.Tanh(), "head": nn.Linear(9)})
    net.head, net[-2] = nn.Linear(2, bias=False), nn.Identity()
    assert net(x).shape == ("N", 2)
    assert [type(layer).__name__ for layer in net] == ["ReLU", "Identity", "Linear"]
    assert list(b.params) == ["head.weight"]


def test_modules_that_are_added_late(b, x):
    def forward(self, x):
        if not self.layers:
            self.layers.append(linear())
            self.last = linear()
        return self.last(self.layers[0](x))

    net = module(forward, layers=[])
    net(net(x))
    assert list(b.params) == ["layers.0.weight", "last.weight"]


def test_a_reference_to_the_parent_is_no_child(b, x):
    net = module(lambda self, x: self.block(x), block=Block())
    net.block.parent = net
    net(x)
    assert [name for name, _ in net.named_modules()] == ["", "block", "block.norm", "block.fc"]


def test_a_dataclass_is_a_module(b, x):
    @dataclasses.dataclass
    class Net(nn.Module):
        fc: nn.Module

        def forward(self, x):
            return self.fc(x)

    Net(linear())(x)
    assert list(b.params) == ["fc.weight"]


def test_a_shared_module_loads_under_either_name(b, x):
    shared = linear()
    net = module(lambda self, x: self.first(self.second(x)), first=shared, second=shared)
    net(x)
    assert (list(b.params), list(net.state_dict())) == (["first.weight"], ["first.weight", "second.weight"])
    for load in (b.set_weights, net.load_state_dict):
        load({"first.weight": np.eye(4), "second.weight": np.eye(4)})
        load({"second.weight": np.ones((4, 4))})
        with pytest.raises(FeedError, match="differ, but the model has one weight"):
            load({"first.weight": np.eye(4), "second.weight": -np.eye(4)})
        assert (b.get_weights()["first.weight"] == 1).all()


@pytest.mark.parametrize(("source", "largest"), [("words", (1, 9)), ("head", (0, 0.5))])
def test_tied_weights_start_as_those_of_their_source(b, source, largest):
    class Net(nn.Module):
        def __init__(self):
            self.words, self.head = nn.Embedding(50, 4), nn.Linear(50, bias=False)
            self.words.weight = self.head.weight = getattr(self, source).weight

        def forward(self, tokens):
            return self.head(self.words(tokens))

    net = Net()
    y = net(b.constant([3]))
    ((name, table),) = b.get_weights().items()
    assert name == "words.weight"
    assert net.head.weight is net.words.weight
    assert largest[0] < abs(table).max() <= largest[1]
    np.testing.assert_allclose(b.run(y), table[[3]] @ table.T, atol=1e-5)


def test_own_weights_are_made_once_wherever_they_are_asked_for(b, x):
    class Net(nn.Module):
        def __init__(self):
            self.shift = self.param("shift", nn.init.normal(), shape=[4])

        def scaled(self, x):
            calls = self.state("calls", 0)
            b.assign(calls, calls + 1)
            return x * self.param("gain", 2.0) + self.shift

    net = module(lambda self, x: self.inner.scaled(x), inner=Net())
    with b.if_(x.sum() > 0) as cond:
        cond.yield_(net.inner.scaled(x))
    with cond.else_():
        cond.yield_(x)
    with b.loop(2, carry=[cond.result()]) as loop:
        loop.yield_(net(loop.carried[0]))
    shift = b.get_weights()["inner.shift"]
    np.testing.assert_allclose(b.run(loop.result(), {"x": [[1] * 4]}), [8 + 7 * shift], rtol=1e-5)
    Trainer(loop.result().sum(), optim.SGD(lr=0.5), updates="*").step({"x": [[1] * 4]})
    assert list(b.params) == ["inner.shift", "inner.gain"]
    assert b.get_weights()["inner.calls"] == 3
    np.testing.assert_allclose(b.get_weights()["inner.shift"], shift - 3.5, rtol=1e-5)


def test_a_failed_call_changes_nothing(b, x):
    net = module(lambda self, x: self.block(x) * self.param("w", np.ones(4, "float32")), block=Block())
    with pytest.raises(ValueError, match="Add"):
        net(b.input("other", "float32", ["N", 3]))
    assert not b.params
    assert net(Builder().input("x", "float32", ["N", 4])).shape == ("N", 4)
    with pytest.raises(BuildError, match="another builder"):
        net(x)


def test_layers_constructed_in_forward_serve_one_call(b, x):
    net = module(lambda self, x: nn.Sequential(nn.Dropout(), linear())(x))
    net(x)
    assert [name for name, _ in net.named_parameters()] == list(b.params) == ["sequential_0.1.weight"]
    with pytest.raises(BuildError, match="would not share their weights"):
        net(x)
    weightless = module(lambda self, x: nn.Dropout()(x))
    assert weightless(weightless(x)).shape == x.shape


def test_an_overridden_forward_is_called(b, x):
    class Doubled(nn.Linear):
        def forward(self, x, factor=2):
            return super().forward(x[:, :2]) * factor

    class Plain(nn.Linear):
        def forward(self, x):
            return x @ self.weight.T

    ones = {"x": np.ones((1, 4))}
    assert b.run(Doubled(1, weight_init=1, bias_init=0)(x), ones) == 4
    assert b.run(Plain(1, weight_init=1, bias_init=9)(x), ones) == 4
    assert list(b.params) == ["doubled_0.weight", "doubled_0.bias", "plain_0.weight", "plain_0.bias"]


def test_copies_make_their_own_weights(b, x):
    block = Block()
    net = nn.Sequential(block, copy.deepcopy(block))
    net(x)
    assert len(b.params) == 6
    with pytest.raises(BuildError, match="load_state_dict"):
        copy.deepcopy(block)
    net[1].load_state_dict(block.state_dict())
    np.testing.assert_array_equal(*(b.get_weights()[f"{i}.fc.weight"] for i in (0, 1)))


def test_a_copy_keeps_its_ties_to_itself(b, x):
    class Tied(nn.Module):
        def __init__(self):
            self.first, self.second, self.gain = linear(), linear(), self.param("gain", 1.0)
            self.second.weight = self.first.weight

        def forward(self, x):
            return self.second(self.first(x)) * self.gain

    tied = Tied()
    nn.Sequential(tied, copy.deepcopy(tied))(x)
    assert sorted(b.params) == ["0.first.weight", "0.gain", "1.first.weight", "1.gain"]


def test_a_layer_takes_an_assigned_value_as_its_weight(b, x):
    layer = nn.GRU(4, batch_first=True, bias=False, name="gru")
    layer.weight_hh_l0 = mine = b.param("mine", np.zeros((12, 4), "float32"))
    layer(x[None])
    assert list(b.params) == ["mine", "gru.weight_ih_l0"]
    with pytest.raises(BuildError, match="has made its own"):
        layer.weight_ih_l0 = mine


def test_a_layer_without_weights_serves_several_builders():
    activation = nn.ReLU()
    for b in (Builder(), Builder()):
        y = module(lambda self, x: self.act(self.fc(x)), fc=nn.Linear(1, weight_init=-1, bias_init=0), act=activation)
        assert b.run(y(b.constant([[1.0], [-1.0]]))).tolist() == [[0], [1]]


def test_a_module_makes_its_weights_under_vmap(b, x):
    block = Block()
    mapped, plain = b.run([b.vmap(block)(x), block(x)], {"x": np.eye(4)})
    assert len(b.params) == 3
    np.testing.assert_allclose(mapped, plain, atol=1e-6)


def test_a_safetensors_file_loads_by_any_path(b, x, tmp_path):
    trainer = Trainer(nn.Sequential(linear())(x).sum(), optim.SGD())
    save_file({"0.weight": np.eye(4, dtype="float32")}, tmp_path / "twin")
    trainer.load_weights(tmp_path / "twin")
    assert (b.get_weights()["linear_0.weight"] == np.eye(4)).all()
    with pytest.raises(FeedError, match="until its first call"):
        b.set_weights({"0.weight": np.eye(4), "never_called.weight": np.eye(4)})


def test_nodes_are_named_after_their_module(b, x):
    assert module(lambda self, x: self.block(x), block=Block())(x).name == "block.Add_0"


def test_repr(x):
    net = nn.Sequential(Block(), Value.relu, nn.Conv(8, 3, stride=2))
    net[0](x)
    assert repr(net).splitlines() == [
        "Sequential(",
        "  (0): Block(",
        "    (norm): LayerNorm()",
        "    (fc): Linear(in_features=4, out_features=4, bias=False)",
        "  )",
        "  (1): relu",
        "  (2): Conv(out_channels=8, kernel_size=3, stride=2)",
        ")",
    ]


@pytest.mark.parametrize(
    ("mistake", "error", "hint"),
    [
        (lambda x: nn.Linear(4, 8), TypeError, r"is nn.Linear\(8\)"),
        (lambda x: nn.Linear(in_features=4, out_features=8), TypeError, r"is nn.Linear\(8\)"),
        (lambda x: nn.Conv(3, 8, kernel_size=3), TypeError, r"is nn.Conv\(8, 5"),
        (lambda x: nn.Conv2d(3, 8, 3), AttributeError, r"is nn.Conv\(8, 5"),
        (lambda x: nn.BatchNorm(8), TypeError, r"is nn.BatchNorm\(\)"),
        (lambda x: nn.LSTM(4, 8, batch_first=True), TypeError, r"is nn.LSTM\(8"),
        (lambda x: nn.CrossEntropyLoss(), AttributeError, "losses.cross_entropy"),
        (lambda x: nn.Parameter(1), AttributeError, "self.param"),
        (lambda x: nn.init.normal_, AttributeError, r"weight_init=nn.init.normal\(\)"),
        (lambda x: nn.ReLU(inplace=True), TypeError, "leave out inplace"),
        (lambda x: nn.MaxPool(2, padding=2)(x[None]), BuildError, "at most half"),
        (lambda x: nn.Upsample(2, mode="bilinear")(x[None]), BuildError, "for 2 spatial axes"),
        (lambda x: Block().eval(), AttributeError, "eval_mode"),
        (lambda x: Block().parameters(), BuildError, "until its first call"),
        (lambda x: nn.Module()(x), BuildError, "no method `forward`"),
        (lambda x: nn.ModuleList([linear()])(x), BuildError, "no method `forward`"),
        (lambda x: nn.ModuleList([nn.Linear]), BuildError, "Give it layers"),
        (lambda x: x + Block().param("w", 1.0), BuildError, "does not exist until"),
        (lambda x: module(lambda self, x: self.param("w", [1]))(x), BuildError, "no gradient"),
        (lambda x: module(lambda self, x: self.param("w", 1.0) * self.param("w", [1.0]))(x), BuildError, "earlier"),
        (lambda x: nn.Linear(2, weight_init=np.ones(4))(x), BuildError, r"Give it \[2, 4\]"),
        (lambda x: nn.Linear(2, weight_init=nn.init.normal)(x), BuildError, "Call it"),
        (lambda x: nn.Linear(2, bias_init=nn.init.orthogonal())(x), BuildError, "two axes"),
    ],
)
def test_mistakes_get_a_hint(x, mistake, error, hint):
    with pytest.raises(error, match=hint):
        mistake(x)


@pytest.mark.parametrize(
    ("init", "std"),
    [
        (nn.init.normal(std=0.02), 0.02),
        (nn.init.uniform(-3, 3), 3**0.5),
        (nn.init.trunc_normal(), 0.8796),
        (nn.init.xavier_uniform(2), 2 * (2 / (90 + 360)) ** 0.5),
        (nn.init.xavier_normal(), (2 / (90 + 360)) ** 0.5),
        (nn.init.kaiming_uniform(), (2 / 90) ** 0.5),
        (nn.init.kaiming_normal(1, "fan_out"), (1 / 360) ** 0.5),
        (nn.init.orthogonal(), (1 / 90) ** 0.5),
    ],
    ids=repr,
)
def test_initializers(b, init, std):
    nn.Conv(40, 3, weight_init=init, bias_init=0.5)(b.input("x", "float32", [1, 10, 5, 5]))
    weight, bias = b.get_weights().values()
    assert weight.std() == pytest.approx(std, rel=0.04)
    assert (bias == 0.5).all()


@pytest.mark.parametrize("where", ["constructor", "forward"])
def test_assigning_to_the_attribute_of_a_state_assigns_the_state(b, where):
    class Centred(nn.Module):
        def __init__(self):
            if where == "constructor":
                self.mean = self.state("mean", 0.0)

        def forward(self, x):
            if where == "forward":
                self.mean = self.state("mean", 0.0)
            self.mean += (x.mean() - self.mean) / 2
            return (x - self.mean) * self.param("gain", 1.0)

    model = Centred()
    trainer = Trainer(model(b.input("x", "float32", [2])).sum(), optim.SGD(lr=0))
    assert [trainer.step({"x": [7, 9]}) for _ in range(2)] == [8, 4]
    assert model.state_dict() == {"mean": 6, "gain": 1}


def test_an_assignment_that_would_have_no_effect_is_refused(x):
    model = module(lambda self, x: self.drop(self.fc(x)) * self.param("gain", 1.0) * self.state("scale", 2.0))
    model.drop, model.fc = nn.Dropout(), nn.Linear(3)
    model(x)
    for part, name, hint in [
        (model, "gain", "load_state_dict"),
        (model, "scale", "load_state_dict"),
        (model.drop, "p", "constructor"),
        (model.drop, "training", "b.training"),
        (model.fc, "in_features", "constructor"),
    ]:
        with pytest.raises(BuildError, match=hint):
            setattr(part, name, 0)
    assert (model.drop.p, model.fc.in_features, model.fc.out_features) == (0.5, 4, 3)


def test_a_dataclass_ties_weights_after_its_constructor(b, x):
    @dataclasses.dataclass
    class Tied(nn.Module):
        width: int

        def __post_init__(self):
            self.first, self.second = nn.Linear(self.width, bias=False), nn.Linear(self.width, bias=False)
            self.second.weight = self.first.weight

        def forward(self, x):
            return self.second(self.first(x))

    Tied(4)(x)
    assert list(b.params) == ["first.weight"]
