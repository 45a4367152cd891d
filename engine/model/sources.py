"""Labelled images, packed or not, as shards."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from data_shards._sources.source import is_source
from data_shards.index import ShardSet
from data_shards.locate import DISK_CACHE_GB, holds_shards, open_shards
from data_shards.loose import open_loose

PathLike = str | os.PathLike[str]
Source = ShardSet | PathLike


@contextmanager
def as_shards(
    source: Source,
    progress: bool,
    *,
    holdout: float = 0,
    skip_bad: bool = False,
    near: Path | None = None,
    disk_cache_gb: float = DISK_CACHE_GB,
) -> Iterator[ShardSet]:
    """The options are `open_loose`'s, for a source that is not packed, and `open_shards`'s."""
    if isinstance(source, ShardSet):
        yield source
    elif "://" not in os.fspath(source) and is_source(Path(source)) and not holds_shards(Path(source)):
        with open_loose(Path(source), holdout=holdout, skip_bad=skip_bad, progress=progress, near=near) as shards:
            yield shards
    else:
        yield open_shards(os.fspath(source), disk_cache_gb=disk_cache_gb)
