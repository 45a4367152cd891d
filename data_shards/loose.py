"""Images that are read where they lie, as a set that has no shards."""

import hashlib
import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from data_shards._sources.check import fingerprint
from data_shards._sources.source import checked, require_source
from data_shards.index import SAMPLE, SPLITS, ShardSet


@contextmanager
def open_loose(
    source: Path, *, holdout: float, skip_bad: bool = False, progress: bool = True, near: Path | None = None
) -> Iterator[ShardSet]:
    """The classes and samples that packing `source` would give, in the same order.

    Only an archive is copied: beside `near`, or else into the system's temporary folder.
    """
    require_source(source)
    near = (near or Path(tempfile.gettempdir(), "nacre")).resolve()
    images = checked(source, near, holdout=holdout, seed=0, skip_bad=skip_bad, workers=None, progress=progress)
    with images as (entries, facts):
        entries = sorted(entries, key=lambda entry: str(entry.label))
        labels = {name: label for label, name in enumerate(dict.fromkeys(str(entry.label) for entry in entries))}
        table = np.zeros(len(entries), SAMPLE)
        table["offset"] = np.arange(len(entries))
        table["split"] = [SPLITS.index(str(entry.split)) for entry in entries]
        table["label"] = [labels[str(entry.label)] for entry in entries]
        for field in ("crc32", "height", "width"):
            table[field] = [getattr(facts[entry.path], field) for entry in entries]
        digest = hashlib.sha256(json.dumps(list(labels)).encode() + table.tobytes()).hexdigest()
        train, test = (table[table["split"] == split] for split in range(len(SPLITS)))
        files = tuple(entry.path for entry in entries)
        prints = {(0, place): fingerprint(facts[path].content) for place, path in enumerate(files)}
        yield ShardSet(source, tuple(labels), (), train, test, digest, None, files, fingerprints=prints)
