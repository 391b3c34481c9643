"""Losses of logits `z` [N, 3], an input `x` [N, 3] and labels [N]."""

from builder import losses


def ctc(z, x, label):
    log_probs = (z[None] * z.builder.constant([1.0, -1.0, 2.0, 0.5], z.dtype)[:, None, None]).log_softmax(-1)
    return losses.ctc_loss(log_probs, label[:, None] % 2 + [[1, 1]], 4 - label // 2, label)


LOSSES = {
    "l1": lambda z, x, label: losses.l1_loss(z, x, reduction="sum"),
    "huber": lambda z, x, label: losses.huber_loss(z, x, delta=0.5),
    "nll": lambda z, x, label: losses.nll_loss(z.log_softmax(), label, weight=[1.0, 2.0, 3.0], ignore_index=1),
    "kl_div": lambda z, x, label: losses.kl_div(z.log_softmax(), x.softmax(), reduction="batchmean"),
    "ctc": ctc,
}
