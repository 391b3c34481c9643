"""Files that are replaced whole or not at all."""

import errno
import os
import re
import secrets
import stat
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

TEMPORARY = re.compile(r"\.[0-9a-f]{8}\.tmp\.")  # how the name of an unfinished file starts
# That cache names each file by its checksum, and links to it from every revision of the repository.
_CACHED = re.compile(r"/(models|datasets|spaces)--[^/]+/blobs/[^/]+$")


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Gives a temporary path beside `path`. What the block writes there replaces `path`, unless the block raises.

    As with `open(path, "w")`, a symbolic link is followed, and the permissions are the old file's or the umask's.
    """
    check_replaceable(path)
    target = Path(os.path.realpath(path))
    temporary = target.with_name(f".{secrets.token_hex(4)}.tmp.{target.name[-50:]}")
    try:
        with _reported_as(path):
            temporary.touch(exist_ok=False)
        status = (target if target.exists() else temporary).stat()
        temporary.chmod(0o600)
        yield temporary
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        set_access(temporary, status)
        check_replaceable(path)
        with _reported_as(path):
            temporary.replace(target)
    finally:
        with suppress(OSError):
            temporary.unlink()


def set_access(path: Path, status: os.stat_result) -> None:
    """Gives a file the permissions in `status`, and its group and owner as far as this user may."""
    if sys.platform != "win32":
        with suppress(OSError):
            os.chown(path, -1, status.st_gid)
            os.chown(path, status.st_uid, -1)
    path.chmod(stat.S_IMODE(status.st_mode))


def check_replaceable(path: str | os.PathLike[str]) -> None:
    """Refuses a folder, a pipe, a device, a read-only file or a cached one. A rename would replace all but a folder."""
    name = os.fspath(path)
    if not os.path.basename(name) or os.path.isdir(name):
        raise IsADirectoryError(errno.EISDIR, "Is a directory. Give the path of a file", name)
    if _CACHED.search(Path(os.path.realpath(name)).as_posix()):
        raise PermissionError(errno.EACCES, "Belongs to Hugging Face's cache. Save under another path", name)
    try:
        mode = os.stat(name).st_mode
    except FileNotFoundError:
        return
    if not stat.S_ISREG(mode):
        raise OSError(errno.EINVAL, "Is a pipe, a socket or a device. Save to a regular file", name)
    if not mode & 0o222 or not os.access(name, os.W_OK):  # root has access to every file
        raise PermissionError(errno.EACCES, "Is read-only. Make it writable, or save under another path", name)


def check_writable(path: str | os.PathLike[str]) -> None:
    """Raises the error that saving to `path` would raise, so that it comes before a long run and not after."""
    check_replaceable(path)
    with _reported_as(path):
        tempfile.TemporaryFile(dir=os.path.dirname(os.path.realpath(path))).close()


@contextmanager
def _reported_as(path: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
