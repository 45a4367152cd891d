"""Labelled images, packed or not, as shards."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from data_shards.index import ShardSet
from data_shards.locate import holds_shards, open_shards
from data_shards.pack import pack

PathLike = str | os.PathLike[str]
Source = ShardSet | PathLike


@contextmanager
def as_shards(source: Source, progress: bool) -> Iterator[ShardSet]:
    """A photo folder or a CSV file is packed into a temporary folder, with no image held out."""
    if isinstance(source, ShardSet):
        yield source
    elif Path(source).exists() and not holds_shards(Path(source)):
        with tempfile.TemporaryDirectory(prefix="nacre-") as scratch:
            yield pack(Path(source), Path(scratch, "shards"), holdout=0, progress=progress)
    else:
        yield open_shards(os.fspath(source))
