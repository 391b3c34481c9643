"""A save loses nothing: no other model's weights, no special or read-only file, and no overlapping save's."""

import errno
import os
import shutil
import signal
import socket
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
from helpers import run_model

import verify
from builder import Builder, BuildError, Trainer, optim
from builder._cli import main
from verify._files import ModelFile

fcntl = pytest.importorskip("fcntl", reason="needs POSIX locks, pipes and signals")

X = np.ones((1, 300), "float32")
USUAL = ["m.onnx", "m.onnx.data"]


@pytest.fixture(autouse=True)
def _in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def filled(number):
    """The bias is small enough to stay in the model's own file, so weights that are mixed show."""
    b = Builder()
    y = b.input("x", "float32", ["N", 300]) @ b.param("w", np.full((300, 1000), number, "float32"))
    return b, {"y": y + b.param("bias", np.full(1000, number, "float32"))}


def save(number, path="m.onnx", external=True):
    b, outputs = filled(number)
    b.save(path, outputs, external_data=external)


def the_number(arrays):
    (number,) = {float(x) for array in arrays for x in np.unique(array)}
    return number


def number_in(path="m.onnx", form=None):
    return the_number(map(onnx.numpy_helper.to_array, onnx.load(path, form).graph.initializer))


def files():
    return sorted(os.listdir())


def at_sync(monkeypatch, index, action):
    """A save over a model syncs four files: the data and the model, and both again for the usual name."""
    calls = iter(range(1000))
    monkeypatch.setattr(os, "fsync", lambda _: next(calls) == index and action())


@pytest.mark.slow
@pytest.mark.parametrize("keep", [os.rename, shutil.copy, os.link])
@pytest.mark.parametrize(
    ("path", "kept", "form"), [("m.onnx", "old.onnx", None), ("m.onnx", ".bak", None), ("é.json", "old", "json")]
)
def test_a_renamed_or_copied_model_keeps_its_weights(keep, path, kept, form):
    save(1, path)
    keep(path, kept)
    for number in (2, 3, 4):
        save(number, path)
        assert (number_in(path), number_in(kept, form), len(files())) == (number, 1, 4)
    os.remove(kept)
    save(5, path)
    assert (number_in(path), files()) == (5, [path, f"{path}.data"])


def test_rotating_models_leaves_one_data_file_for_each():
    save(0)
    for number in range(1, 6):
        os.replace("m.onnx", "previous.onnx")
        save(number)
        assert (number_in(), number_in("previous.onnx"), len(files())) == (number, number - 1, 4)


def test_a_model_whose_data_file_was_renamed_too_gets_no_other_weights():
    save(1)
    os.rename("m.onnx", "old.onnx")
    os.rename("m.onnx.data", "old.onnx.data")
    save(2)
    os.rename("old.onnx.data", "m.onnx.data")
    assert (number_in("old.onnx"), number_in(), len(files())) == (1, 2, 4)


def test_other_files_neither_go_nor_take_the_usual_name():
    save(1, "best_m.onnx")
    Path("log.txt").write_text("saved m.onnx with the location m.onnx.data")
    Path("m.onnx.old.data").write_bytes(b"\x08\x01" + bytes(2**21))
    os.mkfifo("pipe")
    os.symlink("m.onnx", "latest.onnx")
    before = files()
    save(2)
    save(3)
    assert (number_in(), number_in("best_m.onnx"), files()) == (3, 1, sorted(before + USUAL))


@pytest.mark.parametrize("place", ["initializer", "attribute"])
@pytest.mark.parametrize("path", ["b", "a" * 200], ids=["short", "long"])
def test_another_models_data_file_is_found_past_large_embedded_weights(place, path):
    b, outputs = filled(1)
    other = b.to_onnx(outputs)
    tensor = other.graph.initializer.add() if place == "initializer" else other.graph.node[0].attribute.add().t
    tensor.external_data.add(key="location", value=f"{path}.data")
    save(1, path)
    Path("other.onnx").write_bytes(other.SerializeToString())
    before = Path(f"{path}.data").read_bytes()
    save(2, path)
    assert (number_in(path), Path(f"{path}.data").read_bytes() == before, len(files())) == (2, True, 4)


@pytest.mark.parametrize("index", range(4))
def test_a_signal_handler_saves_in_the_middle_of_a_save(monkeypatch, index):
    save(1)
    seen = []
    previous = signal.signal(signal.SIGUSR1, lambda *_: (save(3), seen.append(number_in())))
    at_sync(monkeypatch, index, lambda: signal.raise_signal(signal.SIGUSR1))
    try:
        save(2)
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert (seen, number_in(), files()) == ([3], 2, USUAL)


@pytest.mark.parametrize("index", range(4))
def test_ctrl_c_leaves_one_whole_model(monkeypatch, index):
    save(1)
    at_sync(monkeypatch, index, lambda: signal.default_int_handler(signal.SIGINT, None))
    with pytest.raises(KeyboardInterrupt):
        save(2)
    assert (number_in(), len(files())) == (1 if index < 2 else 2, 2)


def in_process(code):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    return subprocess.Popen([sys.executable, "-c", f"from test_save_safety import *\n{code}"], env=environment)


@pytest.mark.slow
def test_the_next_save_clears_up_after_a_killed_one():
    save(1)
    assert in_process("os.fsync = lambda _: os._exit(9)\nsave(2)").wait() == 9
    assert (number_in(), len(files())) == (1, 4)
    save(3)
    assert (number_in(), files()) == (3, USUAL)


@pytest.mark.slow
def test_threads_and_processes_save_to_one_path():
    def save_and_read(number):
        save(number)
        return the_number(Builder.from_onnx("m.onnx").get_weights().values())

    with in_process("for n in range(20): save(9)") as other, ThreadPoolExecutor(3) as pool:
        while other.poll() is None:
            assert set(pool.map(save_and_read, range(6))) <= {*range(6), 9}
    assert other.returncode == 0
    assert number_in() in {*range(6), 9}
    save(7)
    assert files() == USUAL


def test_a_save_in_the_middle_of_an_import_mixes_nothing(monkeypatch):
    save(1)
    read, saves = ModelFile._read, [2]
    monkeypatch.setattr(ModelFile, "_read", lambda *arguments: (saves and save(saves.pop()), read(*arguments))[1])
    assert the_number(Builder.from_onnx("m.onnx").get_weights().values()) == 2


def test_a_file_system_without_locks(monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", flock)
    save(1)
    at_sync(monkeypatch, 1, lambda: save(3))
    save(2)
    assert (number_in(), files()) == (2, USUAL)


def make_socket(path):
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(path)


def make_read_only(path):
    Path(path).write_text("mine")
    os.chmod(path, 0o444)


def link_to_a_pipe(path):
    os.mkfifo("pipe")
    os.symlink("pipe", path)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        *((make, "pipe, a socket or a device") for make in (os.mkfifo, make_socket, link_to_a_pipe)),
        (make_read_only, "read-only"),
        (os.mkdir, "directory"),
    ],
)
def test_no_save_replaces_a_special_or_read_only_file(make, words, capsys):
    b, outputs = filled(1)
    b.save("in.onnx", outputs)
    trainer = Trainer(outputs["y"].mean(), optim.SGD())
    make("out.data")
    before = files(), os.stat("out.data")[:7]
    for attempt in (
        lambda: b.save("out.data", outputs),
        lambda: b.save("out.data", outputs, external_data=True),
        lambda: b.save("out", outputs, external_data=True),
        lambda: trainer.save_checkpoint("out.data"),
        lambda: trainer.fit({"x": X}, checkpoint="out.data", progress=False),
    ):
        with pytest.raises(OSError, match=f"{words}.*out.data"):
            attempt()
    assert main(["simplify", "in.onnx", "-o", "out.data"]) == 2
    assert words in capsys.readouterr().err
    assert (files(), os.stat("out.data")[:7]) == before
    assert the_number(b.get_weights().values()) == 1


def test_a_read_only_backup_does_not_stop_a_save():
    save(1)
    os.rename("m.onnx", "old.onnx")
    for name in files():
        os.chmod(name, 0o444)
    save(2)
    save(3)
    assert (number_in("old.onnx"), number_in(), len(files())) == (1, 3, 4)


def test_links_permissions_and_owners_stay():
    save(1, external=False)
    os.chmod("m.onnx", 0o640)
    owner = (12, 34) if os.getuid() == 0 else (os.getuid(), os.getgid())
    os.chown("m.onnx", *owner)
    os.symlink("m.onnx", "link.onnx")
    for number in (2, 3):
        save(number, "link.onnx")
        assert (number_in(), files(), os.path.islink("link.onnx")) == (number, ["link.onnx", *USUAL], True)
        assert {(stat.S_IMODE(s.st_mode), s.st_uid, s.st_gid) for s in map(os.stat, USUAL)} == {(0o640, *owner)}


@pytest.mark.parametrize("name", ["M.JSON", "m.TextProto", "m.ONNXTXT", "m.onnxtext", "M.ONNX", ".json", "m.bin", "m"])
@pytest.mark.parametrize("external", [False, True])
def test_what_is_saved_can_be_read(b, name, external):
    x, w = b.input("x/0", "float32", [2]), np.linspace(0, 1, 2000, dtype="float32").reshape(-1, 2)
    with b.if_(x.sum() > 0) as cond:
        cond.yield_(x * b.param("w", w))
    with cond.else_():
        cond.yield_(x - b.params["w"])
    b.save(name, {"y": cond.result()}, external_data=external)
    assert verify.check(name) == []
    assert main(["simplify", name, "-o", name]) == 0
    back = Builder.from_onnx(name)
    assert np.array_equal(run_model(back.to_onnx(back.outputs), {"x/0": np.float32([2, 2])})["y"], 2 * w)


def test_the_format_of_links_and_misnamed_files():
    os.symlink("m.JSON", "latest")
    save(1, "latest", external=False)
    save(2, external=False)
    os.rename("m.onnx", "binary.json")
    assert number_in("m.JSON", "json") == 1
    found = [the_number(Builder.from_onnx(name).get_weights().values()) for name in ("latest", "binary.json")]
    assert found == [1, 2]


def test_what_could_not_be_read_is_not_saved(b):
    y = b.op.DequantizeLinear(np.ones(2000, ml_dtypes.int4), b.input("scale", "float32", []))
    with pytest.raises(BuildError, match="back from the onnxtxt format"):
        b.save("m.onnxtxt", {"y": y})
    with pytest.raises(BuildError, match="not UTF-8"):
        save(1, os.fsdecode(b"\xff.onnx"))
    assert files() == []


@pytest.fixture
def mapped(monkeypatch):
    """Tells whether a file is mapped, and makes it an error to delete or replace such a file, as on Windows."""
    if not os.path.exists("/proc/self/maps"):
        pytest.skip("needs /proc")

    def is_mapped(path):
        return f" {os.path.realpath(path)}\n" in Path("/proc/self/maps").read_text()

    def guarded(function):
        def call(*paths, **options):
            if any(map(is_mapped, paths)):
                raise PermissionError(errno.EACCES, "The file is in use")
            return function(*paths, **options)

        return call

    for name in ("unlink", "replace"):
        monkeypatch.setattr(os, name, guarded(getattr(os, name)))
    return is_mapped


def test_saving_over_an_import_closes_its_map(mapped):
    b, outputs = filled(1)
    y = outputs["y"] + b.constant(np.full((2, 1000), 5, "float32"))
    b.save("m.onnx", {"y": y, "unsaved": y * b.param("v", np.full((2, 1000), 2, "float32"))}, external_data=True)
    b, other = Builder.from_onnx("m.onnx"), Builder.from_onnx("m.onnx")
    trainer = Trainer(b.outputs["y"].mean(), optim.SGD(lr=1000), params=["w", "bias"])
    assert (trainer.step({"x": X}), b.run(b.outputs["y"], {"x": X})[0, 0]) == pytest.approx((306, 5), abs=1e-3)
    b.save("elsewhere.onnx", b.outputs, external_data=True)
    assert mapped("m.onnx.data")
    b.save("m.onnx", {"y": b.outputs["y"]}, external_data=True)
    assert not mapped("m.onnx.data")
    assert files()[2:] == USUAL
    assert b.run(b.outputs["unsaved"], {"x": X}) == pytest.approx(10, abs=1e-3)
    assert trainer.step({"x": X}) == pytest.approx(5, abs=1e-3)
    assert other.run(other.outputs["y"], {"x": X}) == pytest.approx(306)


def test_a_command_closes_the_map_of_its_input(mapped, monkeypatch):
    monkeypatch.setattr("builder._models.saving.model._MAX_EMBEDDED_BYTES", 0)
    save(1)
    assert main(["convert", "m.onnx", "--opset", "18", "-o", "m.onnx"]) == 0
    assert (number_in(), files()) == (1, USUAL)


def test_a_data_file_that_stays_mapped_goes_with_a_later_save(mapped):
    save(1)
    view = np.memmap("m.onnx.data", "float32", "r")
    save(2)
    assert (number_in(), view[0], len(files())) == (2, 1, 3)
    del view
    save(3)
    assert (number_in(), files()) == (3, USUAL)


def test_a_trainer_lets_go_of_frozen_weights_that_are_mapped(mapped):
    save(1)
    b = Builder.from_onnx("m.onnx")
    trainer = Trainer(b.outputs["y"].mean(), optim.SGD(lr=1000), params="bias")
    for loss in (301, 300):
        assert trainer.step({"x": X}) == pytest.approx(loss)
        b.get_weights()
    b.save("m.onnx", b.outputs, external_data=True)
    assert (mapped("m.onnx.data"), files()) == (False, USUAL)
    assert trainer.step({"x": X}) == pytest.approx(299)
