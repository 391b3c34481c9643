"""A builder and its trainers under other threads and under signal handlers."""

import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import count

import numpy as np
import pytest

from builder import Builder, BuildError, Trainer, optim

SIZE = 50_000
FEEDS = {"x": np.ones(1, "float32")}


def counting(size=SIZE, b=None):
    """Each step takes 1 from every element of both weights, so that a state of two moments shows."""
    b = b or Builder()
    if not b.params:
        b.input("x", "float32", ["N"])
        b.param("u", np.zeros(size, "float32"))
        b.param("v", np.zeros(size, "float32"))
    return b, Trainer((b.params["u"] + b.params["v"]).sum() * b.inputs["x"].mean(), optim.SGD(1.0), threads=1)


def steps_in(arrays):
    (number,) = {*np.unique(arrays["u"]), *np.unique(arrays["v"]), -float(arrays.get("optim.step", -arrays["u"][0]))}
    return -number


@pytest.mark.slow
def test_other_threads_read_whole_steps(tmp_path):
    (b, trainer), (_, other), done = counting(), counting(), threading.Event()

    def read():
        try:
            for _ in range(15):
                trainer.save_checkpoint(tmp_path / "c")
                other.load_checkpoint(tmp_path / "c")
                b.save(tmp_path / "m.onnx", {"y": both}, external_data=True)
                saved, run = Builder.from_onnx(tmp_path / "m.onnx").get_weights(), b.run(dict(b.params))
                predicted = trainer.predict(scaled, {"x": np.ones(64)}, batch_size=2)
                assert len(set(predicted)) == 1
                yield [steps_in(arrays) for arrays in (other.state(), saved, run, trainer.state(), b.get_weights())]
        finally:
            done.set()

    both, scaled = b.params["u"] + b.params["v"], b.inputs["x"] * b.params["u"][0]
    with ThreadPoolExecutor() as pool:
        reading = pool.submit(lambda: np.ravel(list(read())))
        while not done.is_set():
            trainer.step(FEEDS)
    assert (np.diff(reading.result()) >= 0).all()
    assert reading.result()[-1] > reading.result()[0]


def test_no_thread_loses_a_step():
    b, first = counting()
    _, second = counting(b=b)
    jobs = [
        lambda: [first.step(FEEDS) for _ in range(100)],
        lambda: first.fit({"x": np.ones(50)}, epochs=2, batch_size=1, progress=False),
        lambda: [second.step(FEEDS) for _ in range(100)],
    ]
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda job: job(), jobs))
    assert (steps_in(b.get_weights()), first.state()["optim.step"], second.state()["optim.step"]) == (300, 200, 100)


def test_a_callback_and_a_generator_may_wait_for_another_thread():
    _, trainer = counting(4)
    with ThreadPoolExecutor() as pool:

        def batches():
            pool.submit(trainer.step, FEEDS).result(timeout=60)
            yield FEEDS

        trainer.evaluate(batches())
        trainer.fit(batches(), on_step=lambda *_: pool.submit(trainer.state).result(timeout=60), progress=False)
    assert steps_in(trainer.state()) == 3


def interrupted(call, line, handler):
    """Runs `handler` before the `line`th line that `call` executes, as a signal would. Gives whether it ran."""
    lines = count()

    def trace(frame, event, _):
        if event == "line" and next(lines) == line:
            handler()
        return trace

    sys.settrace(trace)
    try:
        call()
    finally:
        sys.settrace(None)
    return next(lines) > line


@pytest.mark.parametrize("fetched", [False, True])
def test_a_handler_may_save_at_any_line_of_a_step(tmp_path, fetched):
    (b, trainer), (_, other) = counting(4), counting(4)
    for line in count():
        before = trainer.step(FEEDS) / -8 + 1
        if fetched:
            b.get_weights()
        if not interrupted(lambda: trainer.step(FEEDS), line, lambda: trainer.save_checkpoint(tmp_path / "c")):
            break
        other.load_checkpoint(tmp_path / "c")
        assert steps_in(other.state()) in (before, before + 1)
        assert steps_in(trainer.state()) == before + 1
    assert line > 30


def test_a_handlers_change_is_made_or_refused():
    b, trainer = counting(4)
    outcomes = set()

    def reset():
        with suppress(BuildError):
            b.set_weights({"u": np.full(4, 100), "v": np.full(4, 100)})
            made.append(True)

    for line in count():
        made = []
        b.set_weights({"u": np.zeros(4), "v": np.zeros(4)})
        if not interrupted(lambda: trainer.step(FEEDS), line, reset):
            break
        outcomes.add((bool(made), steps_in(b.get_weights())))
    assert outcomes == {(True, -99), (False, 1), (True, -100)}


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs POSIX timers")
def test_ctrl_c_frees_the_lock():
    _, trainer = counting(4)

    def step_until_interrupted(seconds):
        signal.setitimer(signal.ITIMER_REAL, seconds)
        while True:
            trainer.step(FEEDS)

    earlier = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for seconds in np.linspace(1e-4, 2e-3, 300):
            with pytest.raises(KeyboardInterrupt):
                step_until_interrupted(seconds)
            reader = threading.Thread(target=trainer.state, daemon=True)
            reader.start()
            reader.join(60)
            assert not reader.is_alive()
    finally:
        signal.signal(signal.SIGALRM, earlier)
    assert steps_in(trainer.state()) > 0
