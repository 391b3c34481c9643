"""Locks on file names, between threads and processes. None waits, so none can deadlock, even in a signal handler."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path


@contextmanager
def try_lock(path: Path) -> Iterator[bool]:
    """Says whether the block has the name `path` to itself. The lock is a hidden file, and ends with its process."""
    with ExitStack() as stack:
        yield _acquire(path.with_name(f".{path.name[-50:]}.lock"), stack)


if sys.platform == "win32":

    def _acquire(lock: Path, stack: ExitStack) -> bool:
        try:
            stack.callback(os.close, os.open(lock, os.O_CREAT | os.O_EXCL | os.O_TEMPORARY))
        except (FileExistsError, PermissionError):
            return False
        return True

else:
    import fcntl

    def _acquire(lock: Path, stack: ExitStack) -> bool:
        try:
            file, is_new = stack.enter_context(lock.open("xb+")), True
        except FileExistsError:  # its holder may have been killed
            try:
                file, is_new = stack.enter_context(lock.open("rb+")), False
            except OSError:
                return False
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            # On a file system without flock, as some clusters have, whoever made the file holds the lock.
            if isinstance(error, BlockingIOError) or not is_new:
                return False
        with suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(file.fileno()), lock.stat()):  # else its last holder has just removed it
                stack.callback(lock.unlink, missing_ok=True)
                return True
        return False
