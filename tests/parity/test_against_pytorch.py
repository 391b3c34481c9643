"""Whole training runs beside PyTorch's. Optional: they skip where torch is not installed."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from builder import Builder, Trainer, losses, nn, optim

pytestmark = pytest.mark.slow

torch = pytest.importorskip("torch", reason="the comparison needs PyTorch")
F = torch.nn.functional


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {"lr": 0.05, "momentum": 0.9, "dampening": 0.1, "weight_decay": 0.01}),
        ("Adam", {"lr": 0.01, "amsgrad": True, "weight_decay": 0.01}),
        ("AdamW", {"lr": 0.01}),
        ("RMSprop", {"lr": 0.001}),
        ("RMSprop", {"lr": 0.001, "centered": True, "momentum": 0.5, "weight_decay": 0.1}),
    ],
)
@pytest.mark.parametrize("trimmings", [False, True], ids=["plain", "groups-schedule-clipping-accumulation"])
def test_the_same_losses_and_weights(name, options, trimmings):
    theirs = torch.nn.ModuleDict(
        {
            "table": torch.nn.Embedding(7, 4, padding_idx=1),
            "conv": torch.nn.Conv2d(4, 6, (3, 2), stride=(2, 1), padding=1, groups=2, bias=False),
            "bn": torch.nn.BatchNorm2d(6),
            "norm": torch.nn.LayerNorm(24),
            "odd": torch.nn.Linear(24, 3),
            "even": torch.nn.Linear(24, 3),
        }
    )
    loss_options = {"label_smoothing": 0.1, "ignore_index": 2}
    class_weights = [1.0, 2.0, 0.5]

    def their_loss(ids, label):
        h = theirs.bn(theirs.conv(theirs.table(ids).permute(0, 3, 1, 2))).relu()
        h = F.avg_pool2d(F.max_pool2d(h, 2, 1), 2, 2, 1, count_include_pad=False).flatten(1)
        z = theirs.odd(F.gelu(theirs.norm(h))) if ids[0, 0, 0] % 2 else theirs.even(h)
        soft = (label == 0).float()
        extra = F.binary_cross_entropy_with_logits(z[:, 0], soft) + F.mse_loss(z[:, 1], soft)
        return F.cross_entropy(z, label, weight=torch.tensor(class_weights), **loss_options) + extra

    b = Builder()
    ids, label = b.input("ids", "int64", ["N", 6, 3]), b.input("label", "int64", ["N"])
    h = nn.Embedding(7, 4, padding_idx=1, name="table")(ids).transpose(0, 3, 1, 2)
    h = nn.BatchNorm(name="bn")(nn.Conv(6, (3, 2), stride=(2, 1), padding=1, groups=2, bias=False, name="conv")(h))
    h = h.relu().max_pool([2, 2]).avg_pool([2, 2], strides=[2, 2], pads=[1] * 4).flatten()
    with b.if_(ids[0, 0, 0] % 2 == 1) as cond:
        cond.yield_(nn.Linear(3, name="odd")(nn.LayerNorm(name="norm")(h).gelu()))
    with cond.else_():
        cond.yield_(nn.Linear(3, name="even")(h))
    z, soft = cond.result(), (label == 0).astype("float32")
    extra = losses.binary_cross_entropy_with_logits(z[:, 0], soft) + losses.mse_loss(z[:, 1], soft)
    loss = losses.cross_entropy(z, label, weight=class_weights, **loss_options) + extra

    theirs.load_state_dict({key: torch.from_numpy(array) for key, array in b.get_weights().items()}, strict=False)
    if trimmings:
        own, every = {"lr": options["lr"] / 3, "weight_decay": 0.2}, 2
        extras = {"schedule": optim.Cosine(7, final=0.1), "clip_norm": 1.5, "accumulate": every}
        trainer = Trainer(loss, getattr(optim, name)(**options), ["*", {"params": "odd.*", **own}], **extras)
        rest = [weight for key, weight in theirs.named_parameters() if not key.startswith("odd.")]
        optimizer = getattr(torch.optim, name)(
            [{"params": rest}, {"params": theirs.odd.parameters(), **own}], **options
        )
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda t: 0.1 + 0.45 * (1 + np.cos(np.pi * t / 7)))
    else:
        trainer, every = Trainer(loss, getattr(optim, name)(**options)), 1
        optimizer = getattr(torch.optim, name)(theirs.parameters(), **options)
    rng = np.random.default_rng(0)
    for step in range(1, 13):
        feeds = {"ids": rng.integers(7, size=(9, 6, 3)), "label": rng.integers(3, size=9)}
        expected = their_loss(*map(torch.from_numpy, feeds.values()))
        (expected / every).backward()
        if step % every == 0:
            torch.nn.utils.clip_grad_norm_(theirs.parameters(), 1.5 if trimmings else np.inf)
            optimizer.step()
            optimizer.zero_grad()
            if trimmings:
                scheduler.step()
        assert_allclose(trainer.step(feeds), expected.item(), rtol=1e-4)
    for key, array in b.get_weights().items():
        assert_allclose(array, theirs.state_dict()[key], atol=1e-4, err_msg=key)
