"""Compiles C into a shared library, which is cached in the user's cache folder."""

import hashlib
import os
import platform
import shlex
import subprocess
from functools import cache
from pathlib import Path

from platformdirs import user_cache_path

from builder._util.atomic import replacing
from builder._util.errors import RunError

# No flag lets the compiler assume finite numbers, reorder arithmetic or contract it. Signed ints wrap, as in ONNX.
_FLAGS = "-std=gnu11 -O2 -ftree-vectorize -fopenmp-simd -ffp-contract=off -fno-math-errno -fno-trapping-math -fwrapv"
_IS_X86 = platform.machine().lower() in ("x86_64", "amd64")
_TARGET = "-march=native -mprefer-vector-width=512" if _IS_X86 else "-mcpu=native"


def find_compiler() -> tuple[str, ...]:
    """Returns the command that compiles for this processor, and refuses a compiler that does not run."""
    command = (*shlex.split(os.environ.get("CC") or "cc"), *_FLAGS.split(), *_TARGET.split(), "-x", "c")
    _identity(command)
    return command


def shared_library(source: str) -> Path:
    command = find_compiler()
    folder = user_cache_path("onnxwright", appauthor=False)
    path = folder / f"{hashlib.sha256(f'{_identity(command)}{source}'.encode()).hexdigest()[:32]}.so"
    if not path.exists():
        try:
            folder.mkdir(0o700, parents=True, exist_ok=True)
            with replacing(path) as temporary:
                _run([*command, "-shared", "-fPIC", "-", "-o", str(temporary)], source)
        except OSError as error:
            raise RunError(
                f"compile=True cannot store its kernels: {error}. Set XDG_CACHE_HOME to a folder of yours."
            ) from None
    return path


@cache
def _identity(command: tuple[str, ...]) -> str:
    """The compiler's macros tell its version and the processor's instructions, so machines can share a cache."""
    return f"{command}{sorted(_run([*command, '-dM', '-E', '-'], '').splitlines())}"


def _run(command: list[str], source: str) -> str:
    try:
        return subprocess.run(command, input=source, capture_output=True, text=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError) as error:
        reason = getattr(error, "stderr", None) or str(error)
        raise RunError(
            f"compile=True needs a C compiler, but {command[0]!r} failed. Install GCC or Clang, name one in the "
            f"environment variable CC, or leave out compile=True.\n{reason.strip():.2000}"
        ) from None
