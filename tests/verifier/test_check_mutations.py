"""A model with mutated fields or bytes never crashes the check."""

from contextlib import suppress

import onnx
import pytest
from google.protobuf.message import Message
from hypothesis import given, settings
from hypothesis import strategies as st
from legal_models import LEGAL
from rule_cases import ERRORS, MODELS, WARNINGS
from single_nodes import as_model

import verify
from verify._schemas import op_names

INTS = [0, 1, -1, 2, 3, 7, 9, -9, 13, 18, 100, 2**31 - 1, -(2**31), 2**62, 2**63 - 1, -(2**63)]
FLOATS = [0.0, -1.0, 0.5, 1e30, float("inf"), float("nan")]
SMALL = [model for model in [*LEGAL.values(), *(case[2] for case in MODELS)] if len(model.functions) < 5]
SEEDS = [model for model in SMALL if len(str(model.graph.node[:1])) < 5000]


def messages(proto):
    found = [proto]
    for message in found:
        for _, value in message.ListFields():
            items = [value] if isinstance(value, Message | str | bytes | int | float) else value
            found += (item for item in items if isinstance(item, Message))
    return found


def mutate(model, random):
    """Changes one field somewhere in `model`, most often one that is set."""
    everything = messages(model)
    message = random.choice(everything)
    used = [field for field, _ in message.ListFields()]
    field = random.choice(used if used and random.random() < 0.8 else list(message.DESCRIPTOR.fields))
    names = [value for other in everything for _, value in other.ListFields() if isinstance(value, str)]
    old = getattr(message, field.name)
    if random.random() < 0.1:
        return message.ClearField(field.name)
    if field.message_type:
        donors = [other for other in everything if other.DESCRIPTOR is field.message_type]
        data = random.choice(donors).SerializeToString() if donors else b""
        return (old if isinstance(old, Message) else old.add()).MergeFromString(data)
    if field.type == field.TYPE_STRING:
        new = random.choice(op_names() if field.name == "op_type" else [*names, "", "\x1b\n", "ai.onnx"])
    elif field.type == field.TYPE_BYTES:
        new = random.choice([b"", b"\xff\x00", random.randbytes(len(old))])
    else:
        new = random.choice(FLOATS if field.type in (field.TYPE_FLOAT, field.TYPE_DOUBLE) else INTS)
    with suppress(ValueError):  # the number does not fit the field
        if isinstance(old, str | bytes | int | float):
            return setattr(message, field.name, new)
        start = random.randint(0, len(old))
        old[start : start + random.randint(0, 1)] = [new] * random.choice([0, 1, 1, 1])
    return None


def assert_calm(findings):
    for finding in findings:
        assert "broke down" not in finding.message
        assert finding.node.isprintable()


def seed_model(random):
    if random.random() < 0.5:
        return as_model(*random.choice(ERRORS + WARNINGS)[2:])
    return onnx.ModelProto.FromString(random.choice(SEEDS).SerializeToString())


@pytest.mark.slow
@settings(max_examples=10 * settings().max_examples)
@given(st.randoms(use_true_random=True), st.integers(1, 4), st.sampled_from([None, None, 7, 13]))
def test_mutated_fields(random, count, opset):
    for _ in range(10):
        model = seed_model(random)
        for _ in range(count):
            mutate(model, random)
        assert_calm(verify.check(model, opset=opset))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["m.onnx", "m.onnxtxt", "m.textproto", "m.json"])
@given(random=st.randoms(use_true_random=True))
def test_mutated_bytes(tmp_path_factory, name, random):
    path = tmp_path_factory.getbasetemp() / name
    onnx.save(random.choice([model for model in LEGAL.values() if model in SEEDS]), path)
    clean = path.read_bytes()
    for _ in range(10):
        data = bytearray(clean)
        data[random.randrange(len(data))] = random.choice([random.randrange(256), random.choice(clean)])
        path.write_bytes(data)
        with suppress(verify.ModelFileError):
            assert_calm(verify.check(path))
