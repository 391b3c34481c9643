"""What the tests of training share."""

import itertools
import sys

import numpy as np

from builder import Builder, losses, nn


def classifier(opset=21, seed=0):
    """Has running statistics, dropout, and a head for each branch of a conditional."""
    b = Builder(opset=opset, seed=seed)
    ids, label = b.input("ids", "int64", ["N", 6]), b.input("label", "int64", ["N"])
    h = nn.Conv(4, 3, padding=1)(nn.Embedding(5, 3, name="table")(ids).swapaxes(1, 2))
    h = nn.Dropout(0.2)(nn.BatchNorm(name="bn")(h).relu().max_pool([3], strides=[2]).flatten())
    with b.if_(ids[0, 0] > 2) as cond:
        cond.yield_(nn.Linear(2, name="high")(nn.LayerNorm()(h)))
    with cond.else_():
        cond.yield_(nn.Linear(2, name="low")(h))
    logits = cond.result()
    return b, logits, losses.cross_entropy(logits, label), (logits.argmax(1) == label).mean()


IDS = np.random.default_rng(0).integers(5, size=(40, 6))
DATA = {"ids": IDS, "label": (IDS[:, 1] > 1).astype("int64")}


def batch(index):
    return {name: array[4 * index : 4 * index + 4] for name, array in DATA.items()}


def interrupt_at(count, call):
    """Raises KeyboardInterrupt before the `count`-th bytecode of the training code. Gives whether it got there."""
    counter = itertools.count()

    def trace(frame, event, _):
        if not any(part in frame.f_code.co_filename for part in ("_train", "buffers.py")):
            return None
        frame.f_trace_opcodes = True
        if event == "opcode" and next(counter) == count:
            raise KeyboardInterrupt
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(previous)
    return False
