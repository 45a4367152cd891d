"""One 64-bit hash per image file, by which a model knows what it has learnt already."""

import hashlib
import itertools
import logging
from collections import Counter
from collections.abc import Sequence

import numpy as np

from data_shards.index import ShardSet
from data_shards.read import read_images
from data_shards.text import counted

CHUNK = 32  # files in memory at a time

log = logging.getLogger(__name__)


def fingerprints(shards: ShardSet, samples: np.ndarray) -> np.ndarray:
    keys, known = samples[["shard", "offset"]].tolist(), shards.fingerprints
    for rows in map(list, itertools.batched((n for n, key in enumerate(keys) if key not in known), CHUNK)):
        for row, data in zip(rows, read_images(shards, samples[rows]), strict=True):
            known[keys[row]] = int.from_bytes(hashlib.sha256(data).digest()[:8], signed=True)
    return np.array([known[key] for key in keys], np.int64)


def unseen(shards: ShardSet, samples: np.ndarray, seen: np.ndarray, classes: Sequence[str]) -> np.ndarray:
    """Those of the samples that are not in `seen`, nor a copy of another in their class.

    `seen` has a row for each learnt image: its fingerprint, and its place in `classes`.
    """
    prints, learnt_as = fingerprints(shards, samples), dict(seen.tolist())
    pairs = np.column_stack([prints, samples["label"]])
    moved = Counter(
        (shards.classes[label], classes[learnt_as[mark]]) for mark, label in pairs.tolist() if mark in learnt_as
    )
    for (here, there), count in moved.items():
        if here != there:
            log.warning(
                "left out %s of %r that the model has learnt as %r; to move them, remove that class and learn it again",
                counted(count, "image"), here, there,
            )  # fmt: skip
    firsts = np.sort(np.unique(pairs, axis=0, return_index=True)[1])
    return samples[firsts[~np.isin(prints[firsts], seen[:, 0])]]
