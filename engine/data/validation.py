"""`--validation`: training images that stand in for the test split."""

import dataclasses

import numpy as np

from data_shards.index import ShardSet
from engine.errors import NacreError


def shuffled_members(shards: ShardSet) -> list[np.ndarray]:
    """Each class's training rows, in an order that its name and size decide."""
    labels = shards.train["label"]
    members = np.split(labels.argsort(kind="stable"), np.bincount(labels, minlength=len(shards.classes)).cumsum()[:-1])
    pairs = zip(shards.classes, members, strict=True)
    return [np.random.default_rng(list(name.encode())).permutation(rows) for name, rows in pairs]


def held_out(shards: ShardSet, share: float) -> ShardSet:
    """`share` of each class's training images as the test split: at least one, unless that is the class's only one.

    The choice depends on the class's name and size alone, so runs with any seeds, tasks or methods can be compared.
    """
    held = np.zeros(len(shards.train), bool)
    for rows in shuffled_members(shards):
        held[rows[: min(max(1, round(share * len(rows))), len(rows) - 1)]] = True
    if not held.any():
        raise NacreError(f"--validation has nothing to hold out: no class in {shards.folder} has two training images")
    return dataclasses.replace(shards, train=shards.train[~held], test=shards.train[held])
