"""A model's strings are UTF-8. protobuf's parser lets other bytes through."""

from collections.abc import Iterator
from typing import Any

from onnx import AttributeProto, ModelProto, NodeProto, TensorProto

from verify._catalogue import error
from verify._model.functions import call_key
from verify._model.scope import Scope, domain_of

error("model.text", [], "Each name, doc string, string attribute and element of a string tensor is UTF-8 text.")

_MAX_REPORTED = 20
_ATTRIBUTE_STRINGS = {AttributeProto.DESCRIPTOR.fields_by_name[name] for name in ("s", "strings")}
_TENSOR_STRINGS = TensorProto.DESCRIPTOR.fields_by_name["string_data"]


def check_text(scope: Scope, model: ModelProto) -> None:
    """Reports each faulty string at its first place, apart from the names of values, which have their finding."""
    named = "".join(note.finding.message for note in scope.notes if note.finding.rule == "graph.name")
    seen: set[bytes] = set()
    for place, text in _faulty_strings(scope, model):
        if text not in seen and len(seen) < _MAX_REPORTED:
            seen.add(text)
            if repr(text) not in named:
                problem = f"{place:.200} is {text!r:.80}, which is not UTF-8."
                scope.report("model", "model.text", problem, "Encode it as UTF-8, or export the model again.")


def _faulty_strings(scope: Scope, model: ModelProto) -> Iterator[tuple[str, bytes]]:
    pending: list[tuple[str, Any, bool]] = [("model", model, False)]
    while pending:
        path, message, is_custom = pending.pop()
        if isinstance(message, NodeProto):  # a custom op may keep binary data in a string attribute
            is_custom = domain_of(message) not in ("", "ai.onnx.ml") and call_key(message) not in scope.run.functions
        inner = []
        for field, value in message.ListFields():
            is_text = field is _TENSOR_STRINGS or (field in _ATTRIBUTE_STRINGS and not is_custom)
            if not (is_text or field.type in (field.TYPE_STRING, field.TYPE_MESSAGE)) or isinstance(value, str):
                continue
            is_single = isinstance(value, bytes) or hasattr(value, "ListFields")
            for index, item in enumerate([value] if is_single else value):
                if isinstance(item, str) or (isinstance(item, bytes) and _is_utf8(item)):
                    continue
                place = f"{path}.{field.name}" if is_single else f"{path}.{field.name}[{index}]"
                if isinstance(item, bytes):
                    yield place, item
                else:
                    inner.append((place, item, is_custom))
        pending += reversed(inner)


def _is_utf8(text: bytes) -> bool:
    return text.decode(errors="ignore").encode() == text
