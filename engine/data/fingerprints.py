"""One 64-bit hash per image file, by which a model knows what it has learnt already."""

import dataclasses
import itertools
import logging
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from data_shards._sources.check import content_key, fingerprint
from data_shards.index import ShardSet
from data_shards.read import read_images
from data_shards.text import counted
from engine.errors import NacreError

CHUNK = 32  # files in memory at a time

log = logging.getLogger(__name__)


def fingerprints(shards: ShardSet, samples: np.ndarray) -> np.ndarray:
    keys, known = samples[["shard", "offset"]].tolist(), shards.fingerprints
    missing = [n for n, key in enumerate(keys) if key not in known]
    if shards.remote:
        shards.remote.prefetch(samples[missing])
    for rows in map(list, itertools.batched(missing, CHUNK)):
        for row, data in zip(rows, read_images(shards, samples[rows]), strict=True):
            known[keys[row]] = fingerprint(content_key(data))
    return np.array([known[key] for key in keys], np.int64)


def unseen(
    shards: ShardSet, samples: np.ndarray, seen: np.ndarray, classes: Sequence[str], former: Mapping[str, str]
) -> np.ndarray:
    """Those of the samples that are not in `seen`, nor a copy of an earlier one.

    `seen` has a row for each learnt image: its fingerprint, and its place in `classes`. `former` has the names that
    those classes once had.
    """
    homes, fresh = {mark: classes[place] for mark, place in seen.tolist()}, []
    moved: Counter[tuple[str, str]] = Counter()
    for row, (mark, label) in enumerate(zip(fingerprints(shards, samples).tolist(), samples["label"], strict=True)):
        if mark not in homes:
            homes[mark] = shards.classes[label]
            fresh.append(row)
        elif homes[mark] != shards.classes[label]:
            moved[shards.classes[label], homes[mark]] += 1
    for (here, there), count in moved.items():
        if former.get(here) == there and any(shards.classes[label] == here for label in samples["label"][fresh]):
            raise NacreError(f"the source's class {here!r} has become {there!r} in the model; call it that there too")
        if former.get(here) != there:
            log.warning(
                "left out %s of %r: learnt as %r, and a file is learnt once", counted(count, "image"), here, there
            )
    return samples[fresh]


def unlearnt_tests(shards: ShardSet, learnt: np.ndarray) -> ShardSet:
    """Without the test images whose fingerprints are among `learnt`."""
    return dataclasses.replace(shards, test=shards.test[~np.isin(fingerprints(shards, shards.test), learnt)])
