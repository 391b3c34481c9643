"""Every public name has a docstring, and the examples in the docstrings run."""

import doctest
import inspect
import re

import numpy as np
import onnx
import pytest

import builder
import builder.testing
import verify
import verify.strategies
from builder import Builder, losses, nn, optim

MODULES = [builder, nn, losses, optim, builder.testing, verify, verify.strategies]
# Python's own docstrings say all there is to say about these, and a class documents its constructor.
PLAIN = re.compile(r"__(init|new|repr|str|hash|dir|reduce|(get|set)state|(set|del)attr|replace|attrs_\w+)__")


def members(cls):
    """The public methods, operators and properties of a class, with those that it inherits from our own classes."""
    ours = [base for base in cls.__mro__ if base.__module__.split(".")[0] in ("builder", "verify")]
    for name, member in {name: member for base in reversed(ours) for name, member in vars(base).items()}.items():
        is_operator = name.endswith("__") and not PLAIN.fullmatch(name)
        if (is_operator or not name.startswith("_")) and (inspect.isroutine(member) or isinstance(member, property)):
            yield name, getattr(cls, name)


def public_objects():
    found = {"builder.Builder.op": type(Builder().op)}
    for module in MODULES:
        found[module.__name__] = module
        for name in module.__all__:
            found[f"{module.__name__}.{name}"] = item = getattr(module, name)
            if inspect.isclass(item):
                found |= {f"{module.__name__}.{name}.{key}": member for key, member in members(item)}
    return found


PUBLIC = public_objects()
EXAMPLES = {name: item.__doc__ for name, item in PUBLIC.items() if ">>>" in (item.__doc__ or "")}


def test_every_public_name_has_a_docstring():
    assert [name for name, item in PUBLIC.items() if not (item.__doc__ or "").strip()] == []


def test_the_main_names_have_an_example():
    classes = ["Builder", "Value", "Dim", "Trainer"]
    methods = [f"Builder.{name}" for name in ("input", "param", "if_", "loop", "scan", "grad", "run", "to_onnx")]
    main = [f"builder.{name}" for name in (*classes, *methods, "convert", "simplify", "vjp")]
    main += [f"{module.__name__}.{name}" for module in (nn, losses, optim) for name in module.__all__]
    assert [name for name in main if name not in EXAMPLES] == []


@pytest.mark.parametrize("name", [name for name, item in PUBLIC.items() if "Args:" in (item.__doc__ or "")])
def test_the_documented_arguments_exist(name):
    section = re.search(r"^Args:\n((?: .*\n?)+)", inspect.getdoc(PUBLIC[name]), re.MULTILINE)[1]
    assert set(re.findall(r"^    \**(\w+):", section, re.MULTILINE)) <= set(inspect.signature(PUBLIC[name]).parameters)


@pytest.mark.parametrize("name", EXAMPLES)
def test_the_example_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {key: getattr(builder, key) for key in builder.__all__} | {"np": np, "onnx": onnx}
    example = doctest.DocTestParser().get_doctest(EXAMPLES[name], names, name, None, 0)
    report = []
    assert not doctest.DocTestRunner(verbose=False).run(example, out=report.append).failed, "".join(report)
