"""`--shots` and `--long-tail`: fewer training images, the same ones for every seed, order and method."""

import dataclasses
import hashlib

import numpy as np

from data_shards.index import ShardSet
from engine.data.tasks import class_order
from engine.data.validation import shuffled_members
from engine.settings import ORDER_SEED


def thinned(shards: ShardSet, shots: int | None, long_tail: float | None) -> ShardSet:
    """`long_tail` is the factor by which the limit falls, geometrically, along the default class order."""
    if not (shots or long_tail):
        return shards
    members = shuffled_members(shards)
    most = min(shots or len(shards.train), max(map(len, members)))
    sizes = np.geomspace(most, most / (long_tail or 1), len(members)).round().clip(min=1).astype(int)
    limits = dict(zip(class_order(shards.classes, ORDER_SEED), sizes, strict=True))
    kept = np.concatenate([rows[: limits[name]] for name, rows in zip(shards.classes, members, strict=True)])
    digest = hashlib.sha256(f"{shards.digest} {shots} {long_tail}".encode()).hexdigest()
    return dataclasses.replace(shards, train=shards.train[np.sort(kept)], digest=digest)
