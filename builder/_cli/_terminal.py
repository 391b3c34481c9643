"""Output that is safe for any terminal or pipe, whatever the names in a model hold."""

import os
import sys
from typing import TextIO

from verify._exports import as_text

FAULTY, UNREADABLE = 1, 2  # exit statuses


def printable(text: str) -> str:
    """`text` on one line, with its control characters as escapes."""
    return as_text(text)


def say(text: str = "", *, end: str = "\n") -> None:
    """Prints `text`, which keeps its line breaks. Pass each name in it through `printable` first."""
    _write(sys.stdout, text, end)


def complain(text: str) -> None:
    _write(sys.stderr, f"onnxwright: {text}", "\n")


def _write(stream: TextIO | None, text: str, end: str) -> None:
    if stream is None:
        return
    encoding = stream.encoding or "utf-8"
    text = "\n".join(map(printable, text.split("\n"))).encode(encoding, "backslashreplace").decode(encoding)
    try:
        print(text, end=end, file=stream, flush=True)
    except BrokenPipeError:
        # The reader has seen enough, but the exit status still counts.
        with open(os.devnull, "w") as sink:
            os.dup2(sink.fileno(), stream.fileno())
