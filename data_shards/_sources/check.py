"""Decode every image of a source before anything is written."""

import contextlib
import hashlib
import io
import logging
import os
import stat
import zlib
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from tqdm import tqdm

from data_shards._sources.listing import Entry
from data_shards._sources.walk import UNSUPPORTED_SUFFIXES
from data_shards.decode import has_image_header, probe
from data_shards.errors import ShardError
from data_shards.limits import MAX_FILE_BYTES, Allowance
from data_shards.text import visible
from data_shards.threads import thread_pool

log = logging.getLogger(__name__)

_TINY_BYTES = 6000
_SNIFFED_BYTES = 30_000_000  # a larger file must start like an image before it is read
_READING = Allowance(500_000_000)  # the bytes that all threads hold
_QUEUED = 4096  # jobs at a time: a million futures would take gigabytes


class Facts(NamedTuple):
    """What decoding showed about a file."""

    extension: str
    height: int
    width: int
    crc32: int
    content: bytes  # equal for identical files. PNGs' CRCs collide too often for that


def check_images(entries: Sequence[Entry], *, skip_bad: bool, workers: int | None, progress: bool) -> dict[str, Facts]:
    """The facts of each good file, by path. Bad files are all listed: in a warning with `skip_bad`, else an error."""
    good, bad = {}, []
    with thread_pool(workers) as pool:
        results = _check_all(entries, pool)
        bar = tqdm(results, desc="checking", total=len(entries), unit="image", disable=None if progress else True)
        for result, entry in zip(bar, entries, strict=True):
            if isinstance(result, Facts):
                good[entry.path] = result
            else:
                bad.append(f"\n  {visible(entry.path)}: {result}")
    if bad:
        count, listed = f"{len(bad):,} of {len(entries):,} files", "".join(bad)
        if not good:
            raise ShardError(f"no file can be used:{listed}")
        if not skip_bad:
            raise ShardError(f"{count} cannot be used; fix them, or leave them out with --skip-bad:{listed}")
        log.warning("skipped %s:%s", count, listed)
    return good


@contextlib.contextmanager
def image_file(path: str) -> Iterator[bytes]:
    """Its bytes. Raises a ShardError that gives the reason; the caller knows the file's name."""
    try:
        status = os.stat(path)  # noqa: PTH116 (a Path takes as long to make as a small file to read)
        if not stat.S_ISREG(status.st_mode):
            raise FileNotFoundError
        if path.lower().endswith(UNSUPPORTED_SUFFIXES):  # a raw photo would open as a TIFF of its thumbnail
            raise ShardError("unsupported format; convert it to JPEG or PNG")
        if status.st_size > MAX_FILE_BYTES:
            raise ShardError(f"more than {MAX_FILE_BYTES:,} bytes; scale it down")
        if status.st_size > _SNIFFED_BYTES and not has_image_header(Path(path)):
            raise ShardError("not an image in a supported format")
        with _READING.borrowed(status.st_size):
            yield _read(path)
    except (FileNotFoundError, NotADirectoryError):
        raise ShardError("no such file") from None
    except OSError as error:
        raise ShardError(str(error.strerror)) from error


def _read(path: str) -> bytes:
    with io.FileIO(path) as file:
        return file.readall()


def content_key(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()[:16]


def fingerprint(content: bytes) -> int:
    """A `content_key` in the 64 bits that a model keeps."""
    return int.from_bytes(content[:8], signed=True)


def read_checked(path: str, crc32: int) -> bytes:
    """The file as it was when it was checked."""
    data = _read(path)
    if zlib.crc32(data) != crc32:
        raise ShardError(f"{visible(path)} changed while it was being read; start again")
    return data


def _check_all(entries: Sequence[Entry], pool: Executor) -> Iterator[Facts | str]:
    # Threads that decode tiny files mostly pass the GIL around, and are slower together than one alone.
    tiny = fmean(_size(entry) for entry in entries[:: len(entries) // 100 + 1]) < _TINY_BYTES
    for start in range(0, len(entries), _QUEUED):
        batch = entries[start : start + _QUEUED]
        yield from map(_check, batch) if tiny else pool.map(_check, batch)


def _check(entry: Entry) -> Facts | str:
    """The file's facts, or why it cannot be packed."""
    try:
        with image_file(entry.path) as data:
            if entry.label is None:
                return "not in a class folder, and no label is given"
            return Facts(*probe(data), zlib.crc32(data), content_key(data))
    except ShardError as error:
        return str(error)


def _size(entry: Entry) -> int:
    with contextlib.suppress(OSError):  # `_check` reports it
        return Path(entry.path).stat().st_size
    return 0
