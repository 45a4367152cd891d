"""The user's cache, and the lock and the atomic write that everything else uses."""

import glob
import hashlib
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PureWindowsPath
from tempfile import TemporaryDirectory
from typing import BinaryIO

PARTIAL = ".nacre-partial"  # ends the name of a folder that holds something being written


def cache_folder(kind: str, key: bytes) -> Path:
    """The place in the user's cache for the thing that `key` identifies. It may not exist yet."""
    root = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(root, "nacre", kind, hashlib.sha256(key).hexdigest()[:16])


def leaves_folder(name: str) -> bool:
    """Whether a name that was read from a file is anything but a path below the folder it is joined to."""
    path = PureWindowsPath(name)  # splits at both kinds of slash, and knows drives
    return bool(path.anchor) or ".." in path.parts or "\0" in name


def sha256(path: Path) -> str:
    with naming(path), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def why_not_new(folder: Path) -> str | None:
    """What keeps a finished folder from being renamed to `folder`, if anything does."""
    target = folder.resolve()
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        return f"{folder} already exists and is never overwritten; choose another folder, or delete it first"
    if target.is_mount() or target == Path.cwd():
        return f"{folder} is a mount point or the current folder; give a new folder inside it"
    return None


def require_writable(path: Path) -> None:
    """Raises now the OSError that making `path` would raise after all the work."""
    parent = next(filter(Path.exists, path.resolve().parents))
    with naming(path), TemporaryDirectory(PARTIAL, ".", parent):
        pass


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """Puts `path` into an OSError that names no file, as after a failed write, or only a temporary one."""
    try:
        yield
    except OSError as error:
        if error.errno and (error.filename is None or PARTIAL in str(error.filename)):
            error.filename = str(path)
        raise


@contextmanager
def locked(folder: Path, wait: bool = True) -> Iterator[None]:
    """Create `folder` and be its only writer; without `wait`, or raise BlockingIOError. It ends with the process."""
    import portalocker  # readers need not wait for its import

    folder.mkdir(parents=True, exist_ok=True)
    with (folder / ".lock").open("a") as file:
        try:
            portalocker.lock(file, portalocker.LOCK_EX if wait else portalocker.LOCK_EX | portalocker.LOCK_NB)
        except portalocker.LockException as error:
            kind = BlockingIOError if isinstance(error, portalocker.AlreadyLocked) else OSError
            raise kind(f"cannot lock {folder}: {error.strerror}") from error
        yield


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Where to write a file or a folder, which then becomes `path` in one step. It replaces only an empty folder.

    That place is in a temporary folder, which also catches a library's own temporary files. If a killed writer leaves
    it behind, the next writer of `path` removes it.
    """
    prefix = f".{path.name[:50]}."
    path.parent.mkdir(parents=True, exist_ok=True)
    for earlier in path.parent.glob(f"{glob.escape(prefix)}{'?' * 8}{PARTIAL}"):
        with suppress(OSError), locked(earlier, wait=False):
            shutil.rmtree(earlier)
    with naming(path), TemporaryDirectory(PARTIAL, prefix, path.parent) as scratch, locked(Path(scratch)):
        yield (partial := Path(scratch, "new"))
        _sync(partial)
        if partial.is_dir() and path.is_dir():
            path.rmdir()  # Windows renames nothing onto a folder
        partial.replace(path)
        _sync(path.parent)


def write_whole(path: Path, data: bytes) -> None:
    with replacing(path) as partial:
        partial.write_bytes(data)


def read_at(file: BinaryIO, offset: int, size: int) -> bytes:
    file.seek(offset)
    return file.read(size)


def _sync(path: Path) -> None:
    if os.name == "nt" and path.is_dir():  # Windows opens no folder, and flushes only what is open for writing
        return
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
