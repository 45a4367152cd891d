"""A folder of limited size that processes share. What was used longest ago goes first, and may go at any moment."""

import hashlib
import os
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from data_shards.files import cache_folder, locked, naming

UNFINISHED = ".part"
STALE_SECONDS = 3600  # after which an unfinished file is taken for a killed writer's
SLACK = 1 / 16  # of the size, which a process writes between two looks at the folder


class DiskCache:
    def __init__(self, limit: float) -> None:
        self.limit, self.folder = limit, cache_folder("ranges", b"").parent
        self._credit, self._counting = 0.0, threading.Lock()

    def path(self, *key: object) -> Path:
        return self.folder / hashlib.sha256(repr(key).encode()).hexdigest()[:32]

    def filling(self, path: Path) -> AbstractContextManager[None]:
        """Keeps every other thread and process from filling `path` meanwhile."""
        return locked(self.folder / "locks" / path.name[:2])

    @contextmanager
    def adding(self, path: Path, size: int) -> Iterator[Path]:
        """Within `filling`: where to write what then becomes `path`. One larger than the cache stays until the next."""
        with self._counting:
            self._credit -= size
            if self._credit < 0:
                self._evict((1 - SLACK) * self.limit - size)
                self._credit = SLACK * self.limit
        unfinished = path.with_suffix(UNFINISHED)
        try:
            with naming(self.folder):
                yield unfinished
                unfinished.replace(path)
        finally:
            unfinished.unlink(missing_ok=True)

    def _evict(self, target: float) -> None:
        files = []
        with os.scandir(self.folder) as scan:
            for entry in scan:
                with suppress(FileNotFoundError):
                    if entry.is_file():
                        files.append((entry.stat().st_mtime, entry.stat().st_size, Path(entry)))
        total = sum(size for _, size, _ in files)
        for used, size, path in sorted(files):
            if total <= target:
                break
            if path.suffix != UNFINISHED or used < time.time() - STALE_SECONDS:
                with suppress(OSError):  # another process was quicker or, on Windows, is reading it
                    path.unlink()
                total -= size
