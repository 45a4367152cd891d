"""The user's cache, and writing to folders that several processes share."""

import fcntl
import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath


def cache_folder(kind: str, key: bytes) -> Path:
    """The place in the user's cache for the thing that `key` identifies. It may not exist yet."""
    root = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(root, "nacre", kind, hashlib.sha256(key).hexdigest()[:16])


def leaves_folder(name: str) -> bool:
    """Whether a name that was read from a file is anything but a path below the folder it is joined to."""
    path = PureWindowsPath(name)  # splits at both kinds of slash, and knows drives
    return bool(path.anchor) or ".." in path.parts or "\0" in name


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Create `folder` and wait to be its only writer. The lock ends with the process, however that ends."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / ".lock").open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A file to write, which then becomes `path` in one step. For a folder's only writer."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")  # one fixed name, so that killed processes pile nothing up
    try:
        yield partial
        with partial.open("rb") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_whole(path: Path, data: bytes) -> None:
    with replacing(path) as partial:
        partial.write_bytes(data)
