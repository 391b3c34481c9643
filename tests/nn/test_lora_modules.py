"""LoRA on a module: which layers it adapts, what trains, and the files of its adapters."""

import json

import numpy as np
import pytest
from helpers import run_model
from lora_checks import ALPHA, RANK, assert_close, randomize
from quantized_models import integers, normal
from safetensors.numpy import load_file, save_file

import builder
from builder import Builder, BuildError, CheckpointError, Trainer, losses, nn, optim

# Modules and targets


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.q_proj, self.v_proj, self.my_q_proj = nn.Linear(8), nn.Linear(8), nn.Linear(8)

    def forward(self, x):
        return x + self.my_q_proj((self.q_proj(self.q_proj(x)) * self.v_proj(x)).tanh())


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.layers, self.head = nn.Embedding(10, 8), nn.ModuleList([Block(), Block()]), nn.Linear(10)

    def forward(self, ids):
        x = self.words(ids)
        for layer in self.layers:
            x = layer(x)
        return self.head(x) + x @ self.words.weight.T


IDS = {"ids": integers(12, 3, dtype="int64", high=10)}


def built(targets="q_proj", rank=RANK, alpha=ALPHA, **options):
    b = Builder()
    y = Model()(b.input("ids", "int64", ["N", "T"]))
    return b, y, nn.LoRA(y, targets, rank, alpha, **options)


def adapters_of(lora):
    return [name.removesuffix(".lora_A.weight") for name, _ in lora.named_parameters()[::2]]


@pytest.mark.parametrize(
    ("targets", "expected"),
    [
        ("q_proj", ["layers.0.q_proj", "layers.1.q_proj"]),
        (["*.q_proj", "1.q_proj"], ["layers.0.q_proj", "layers.1.q_proj"]),
        ("*.head", ["head"]),
        ("layers.1.v_proj.weight", ["layers.1.v_proj"]),
        (["layers.0.*", "!*q_proj"], ["layers.0.v_proj"]),
        ("words.weight", ["words.weight"]),
    ],
)
def test_targets(targets, expected):
    b, y, lora = built(targets)
    assert adapters_of(lora) == expected
    assert np.array_equal(*b.run([y, lora.outputs], IDS))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((["q_proj", "v_prj"],), r"'v_prj' matches no product.*Did you mean 'v_proj'.*'layers\.\*\.q_proj'"),
        (("layers.0",), r"Did you mean 'layers\.0\.\*'"),
        (("words",), "only a module with the ops .*Gather"),
        (("!head",), "leave nothing"),
        (([],), "Give names or globs"),
        (("head", 0), "rank is 0"),
        (("head", 2, float("nan")), "alpha is nan"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(BuildError, match=message):
        built(*arguments)


def test_a_failure_adds_no_weights_and_a_scope_allows_a_second_set():
    b, y, lora = built("head")
    before = list(b.params)
    with pytest.raises(BuildError, match="is taken"):
        nn.LoRA(y, ["q_proj", "head"])
    assert list(b.params) == before
    with b.scope("second"):
        assert adapters_of(nn.LoRA(lora.outputs, "head")) == ["second.head"]


def test_only_the_adapters_train_and_the_merged_model_can_be_trained_again():
    b, y, lora = built(["q_proj", "head", "words.weight"], dropout=0.1)
    before, original = b.get_weights(), b.run(y, IDS)
    loss = losses.cross_entropy(lora.outputs[:, -1], b.input("label", "int64", ["N"]))
    trainer = Trainer(loss, optim.Adam(lr=0.03), params=lora.parameters())
    history = trainer.fit(IDS | {"label": IDS["ids"][:, -1] // 2}, epochs=40)
    assert history["loss"][-1] < history["loss"][0] / 5
    changed = {name for name, array in b.get_weights().items() if not np.array_equal(array, before[name])}
    assert changed == dict(lora.named_parameters()).keys()
    merged = b.to_onnx({"y": lora.merged()})
    assert_close(run_model(merged, IDS)["y"], b.run(lora.outputs, IDS))
    assert np.array_equal(b.run(y, IDS), original)
    assert b.get_weights().keys() == before.keys()
    assert len(Builder.from_onnx(merged).params) == len(before) - len(changed) + 1  # the tie is gone


def test_running_statistics_go_on_with_the_adapted_model_after_a_merge():
    b = Builder()
    model = nn.Sequential(nn.Linear(3, name="fc"), nn.BatchNorm(momentum=1.0, name="norm"))
    lora, x = nn.LoRA([model(b.input("x", "float32", ["N", 4]))], "fc", RANK, ALPHA), normal(8, 4)
    (change,), weights = randomize(b, lora), b.get_weights()
    lora.merged()
    Trainer(lora.outputs[0].mean(), optim.SGD(0.1), params=lora.parameters()).step({"x": x})
    assert_close(
        b.get_weights()["norm.running_mean"], (x @ (weights["fc.weight"] + change).T + weights["fc.bias"]).mean(0)
    )


def test_an_old_opset_and_an_empty_batch():
    b, _, lora = built()
    randomize(b, lora)
    assert_close(run_model(builder.convert(b.to_onnx({"y": lora.outputs}), 11), IDS)["y"], b.run(lora.outputs, IDS))
    assert b.run(lora.outputs, {"ids": IDS["ids"][:0]}).shape == (0, 3, 10)


# Files


@pytest.fixture
def saved(tmp_path):
    """A folder with adapters, and their model's result."""
    b, _, lora = built()
    randomize(b, lora)
    lora.save(tmp_path / "adapter")
    return tmp_path / "adapter", b.run(lora.outputs, IDS)


def edit_config(folder, **changes):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(folder, edit):
    save_file(edit(load_file(folder / "adapter_model.safetensors")), folder / "adapter_model.safetensors")


def loaded(path, *arguments):
    b, _, lora = built(*arguments)
    lora.load(path)
    return b.run(lora.outputs, IDS)


def test_the_folder_has_pefts_layout(saved):
    shapes = {name: array.shape for name, array in load_file(saved[0] / "adapter_model.safetensors").items()}
    assert shapes == {
        f"base_model.model.layers.{layer}.q_proj.lora_{letter}.weight": shape
        for layer in (0, 1)
        for letter, shape in (("A", (RANK, 8)), ("B", (8, RANK)))
    }
    assert json.loads((saved[0] / "adapter_config.json").read_text()) == {
        **{"peft_type": "LORA", "peft_version": "0.22.0", "r": RANK, "lora_alpha": ALPHA, "lora_dropout": 0},
        "target_modules": ["layers.0.q_proj", "layers.1.q_proj"],
    }


def test_a_file_gives_its_own_results_whatever_the_alpha(saved, tmp_path):
    folder, expected = saved
    assert np.array_equal(loaded(folder), expected)
    b = Builder()
    lora = nn.LoRA.from_file(Model()(b.input("ids", "int64", ["N", "T"])), folder / "adapter_model.safetensors")
    lora.save(tmp_path / "one.safetensors")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["adapter", "one.safetensors"]
    assert_close(loaded(tmp_path / "one.safetensors", "q_proj", RANK, 16), expected)
    edit_config(folder, use_rslora=True, lora_alpha=99, alpha_pattern={"q_proj": ALPHA / RANK**0.5})
    assert_close(loaded(folder), expected)


def test_attention_is_saved_as_peft_wraps_it_and_an_old_file_counts_its_output_twice(tmp_path):
    b = Builder()
    y, _ = nn.MultiheadAttention(2, batch_first=True, name="attn")(b.input("x", "float32", ["N", "T", 4]))
    lora = nn.LoRA(y, "attn", RANK)
    randomize(b, lora)
    lora.save(tmp_path)
    arrays = load_file(tmp_path / "adapter_model.safetensors")
    edit_config(tmp_path, peft_version="0.9.1")
    lora.load(tmp_path)
    for ours, theirs, factor in (("attn", "attn", 1), ("attn.out_proj", "attn.base_layer.out_proj", 2)):
        expected = factor * arrays[f"base_model.model.{theirs}.lora_B.weight"]
        assert np.array_equal(b.get_weights()[f"{ours}.lora_B.weight"], expected)


def test_a_file_that_peft_would_read_only_in_part_has_a_type_that_it_refuses(tmp_path):
    b, _, lora = built(["head", "words.weight"])
    randomize(b, lora)
    lora.save(tmp_path)
    assert json.loads((tmp_path / "adapter_config.json").read_text())["peft_type"] == "ONNX_LORA"
    assert np.array_equal(loaded(tmp_path, ["head", "words.weight"]), b.run(lora.outputs, IDS))


def test_a_file_of_a_model_that_wraps_this_one(saved):
    edit_tensors(saved[0], lambda arrays: {k.replace(".layers", ".bert.layers"): v for k, v in arrays.items()})
    assert np.array_equal(loaded(saved[0]), saved[1])


@pytest.mark.parametrize(
    ("arguments", "config", "edit", "message"),
    [
        (("q_proj", 4), {}, dict, "Its rank is 2"),
        (("v_proj",), {}, dict, "has adapters for .*q_proj"),
        ((["q_proj", "head"],), {}, dict, r"no adapters for \['head'\]"),
        ((), {"use_dora": True}, dict, "use_dora=True"),
        ((), {"init_lora_weights": "pissa"}, dict, "unchanged model"),
        ((), {"lora_alpha": "8"}, dict, "is damaged"),
        ((), {}, lambda arrays: arrays | {"head.bias": normal(10)}, "'head.bias', which is no factor"),
        ((), {}, lambda arrays: dict(list(arrays.items())[1:]), "only one of the two"),
        ((), {}, lambda arrays: {name: array * np.nan for name, array in arrays.items()}, "has a NaN"),
    ],
)
def test_a_file_that_does_not_fit_changes_nothing(saved, arguments, config, edit, message):
    edit_config(saved[0], **config)
    edit_tensors(saved[0], edit)
    b, y, lora = built(*arguments)
    with pytest.raises(CheckpointError, match=message):
        lora.load(saved[0])
    assert np.array_equal(*b.run([y, lora.outputs], IDS))
