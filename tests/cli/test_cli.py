"""The command: its output, its exit status, and its calm with bad files and terminals."""

import json
import os
import subprocess
import sys
import warnings

import onnx
import pytest
from rule_cases.parsing import parse

from builder import BuildError
from builder._cli import check, main

GOOD = "g (float[N, 3, H, W] x) => (y) { y = MaxPool <kernel_shape = [5, 5]> (x) }"
BAD = "g (float[1, 3, 8] x, float[2, 4, 3] w) => (y) { [head] y = Conv (x, w) }"
RISKY = "g (float[2] x) => (y) { [n] t = Neg (x) [n] y = Neg (t) }"


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in {"good.onnx": GOOD, "bad.onnx": BAD, "risky.onnx": RISKY}.items():
        onnx.save(parse(text), name)
    (tmp_path / "empty.onnx").touch()


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        ("good.onnx", 0, "good.onnx: no findings"),
        ("good.onnx bad.onnx", 1, "bad.onnx: error at head [conv.channels]\n  "),
        ("bad.onnx --ignore conv.channels", 0, "no findings (1 ignored)"),
        ("bad.onnx risky.onnx --strict --ignore conv.*,graph.node_name", 0, "risky.onnx: no findings"),
        ("risky.onnx", 0, "risky.onnx: 1 warning"),
        ("risky.onnx --strict", 1, "1 warning"),
        ("good.onnx --shape x=1,3,32,32", 0, "no findings"),
        ("good.onnx --shape x=?,3,2,2 --strict", 1, "MaxPool#0(y)"),
        ("good.onnx --shape x=1x4x8x8", 1, "[input.shape]"),
        ("good.onnx --opset 11", 0, "[target.opset]"),
        ("empty.onnx bad.onnx", 2, "bad.onnx: 1 error"),
    ],
)
def test_status_and_report(capsys, arguments, status, words):
    assert main(["check", *arguments.split()]) == status
    assert words in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "words"),
    [("empty.onnx", "empty.onnx is empty"), ("absent", "does not exist"), ("good.onnx --shape z=1", "inputs are: x")],
)
def test_a_failure_is_one_line(capsys, arguments, words):
    assert main(["check", *arguments.split()]) == 2
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert words in err


@pytest.mark.parametrize(
    ("option", "words"),
    [
        ("--shape=1,2", "x=1,3,32,32"),
        ("--shape=x=1,a", "no shape"),
        ("--opset=0", "Choose from 1"),
        ("--ignore=conv.chanels", "Did you mean conv.channels"),
        ("--\x1b[2J", "\\x1b[2J"),
    ],
)
def test_a_bad_option(capsys, option, words):
    with pytest.raises(SystemExit, match="2"):
        main(["check", "good.onnx", option])
    assert words in capsys.readouterr().err


def test_json(capsys):
    assert main(["check", "--json", "bad.onnx", "empty.onnx"]) == 2
    bad, empty = json.loads(capsys.readouterr().out)
    (finding,) = bad["findings"]
    assert (bad["file"], bad["failure"], empty["findings"]) == ("bad.onnx", None, [])
    assert list(finding.items())[:3] == [("severity", "error"), ("rule", "conv.channels"), ("node", "head")]
    assert "is empty" in empty["failure"]


@pytest.mark.parametrize("options", [[], ["--json"]])
def test_control_characters_stay_out_of_the_terminal(capsys, options):
    model, name = parse(BAD), "a\x1b[2J\x07\r\nforged\x7f\x9b\u202e"
    model.graph.node[0].name = model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = name
    model.graph.node.add(op_type=name, input=[name], output=["z"])
    model.graph.node.add(op_type="Relu", input=["x"], output=[name + "2"]).attribute.add(name=name)
    onnx.save(model, name)
    assert main(["check", name, name + "?", *options]) == 2
    out, err = capsys.readouterr()
    assert all(line.isprintable() and not line.startswith("forged") for line in (out + err).split("\n"))
    assert json.loads(out)[0]["file"] == name if options else "a\\x1b[2J" in out


@pytest.mark.parametrize(
    ("error", "status"), [(BuildError("why"), 1), (OSError("why"), 2), (KeyError("why"), 2), (UserWarning("why"), 0)]
)
def test_what_any_subcommand_raises_is_one_line(capsys, monkeypatch, error, status):
    def run(arguments):
        if not isinstance(error, Warning):
            raise error
        warnings.simplefilter("always")
        warnings.warn(error, stacklevel=1)
        return 0

    monkeypatch.setattr(check, "run", run)
    assert main(["check", "good.onnx"]) == status
    (line,) = capsys.readouterr().err.splitlines()
    assert "why" in line


def command(*arguments, **options):
    environment = {**os.environ, "PYTHONIOENCODING": "ascii"}
    program = [sys.executable, "-m", "builder._cli", "check", *arguments]
    return subprocess.run(program, env=environment, stderr=subprocess.PIPE, **options)


@pytest.mark.slow
def test_an_ascii_terminal():
    os.rename("good.onnx", "mon modèle.onnx")
    done = command("mon modèle.onnx", stdout=subprocess.PIPE)
    assert (done.returncode, done.stdout, done.stderr) == (0, b"mon mod\\xe8le.onnx: no findings\n", b"")


@pytest.mark.slow
def test_a_closed_pipe_keeps_the_status():
    reader, writer = os.pipe()
    os.close(reader)
    done = command("good.onnx", "bad.onnx", stdout=writer)
    os.close(writer)
    assert (done.returncode, done.stderr) == (1, b"")
