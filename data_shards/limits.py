"""The limits on what is read, all far above what people bring, and the memory that threads share for decoding."""

import shutil
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from data_shards.errors import ShardError

MAX_FILE_BYTES = 1_000_000_000  # of an image or a table
MAX_LONG_SIDE = 16_384  # of a decoded picture
MAX_MEMBERS = 20_000_000
MAX_EXPANSION, FREE_BYTES = 100, 1_000_000_000  # an archive may hold this many times its size, and this much more


class Allowance:
    """An amount that threads borrow from. One that needs more than there is waits for all of it."""

    def __init__(self, amount: int) -> None:
        self._amount, self._left, self._changed, self._turn = amount, amount, threading.Condition(), threading.Lock()

    @contextmanager
    def borrowed(self, amount: int) -> Iterator[None]:
        if amount < self._amount // 64:  # not worth the locks
            yield
            return
        amount = min(amount, self._amount)
        with self._turn, self._changed:  # in turn, lest small ones keep a large one waiting
            self._changed.wait_for(lambda: self._left >= amount)
            self._left -= amount
        try:
            yield
        finally:
            with self._changed:
                self._left += amount
                self._changed.notify_all()


class Expansion:
    """Refuses an archive of `size` bytes as soon as what it holds is too much, for it or for the disk of `folder`."""

    def __init__(self, archive: Path, size: int, folder: Path) -> None:
        self._archive, self._limit = archive, MAX_EXPANSION * size + FREE_BYTES
        self._room, self._bytes, self._members = shutil.disk_usage(folder).free, 0, 0

    def add(self, size: int) -> None:
        self._bytes, self._members = self._bytes + size, self._members + 1
        if self._bytes > self._limit or self._members > MAX_MEMBERS:
            limit = f"{MAX_MEMBERS:,} files" if self._members > MAX_MEMBERS else f"{MAX_EXPANSION} times its size"
            raise ShardError(
                f"{self._archive} holds more than {limit}; if that is right, unpack it and give the folder"
            )
        if self._bytes > self._room:
            raise ShardError(f"{self._archive} holds more than the {self._room / 1e9:,.1f} GB that the disk has free")


def shortened(one: int, other: int) -> tuple[int, int]:
    """The sides of a picture, with the longer one capped."""
    scale = min(1.0, MAX_LONG_SIDE / max(one, other))
    return max(1, round(one * scale)), max(1, round(other * scale))


def read_text(file: Path) -> str:
    """UTF-8, or whatever its byte-order mark says."""
    import webencodings  # only tables need it

    if file.stat().st_size > MAX_FILE_BYTES:
        raise ShardError(f"{file} has more than {MAX_FILE_BYTES:,} bytes, and so is no table of images")
    try:
        return webencodings.decode(file.read_bytes(), "utf-8", errors="strict")[0]
    except UnicodeDecodeError:
        raise ShardError(f'{file} is not UTF-8 text; save it as "CSV UTF-8", or move it away') from None
