"""Decodes samples, once only if several runs share the set."""

from dataclasses import dataclass, field

import numpy as np

from data_shards._sources.check import content_key, fingerprint
from data_shards.decode import decode
from data_shards.index import ShardSet
from data_shards.read import read_images


@dataclass(frozen=True, eq=False)
class RememberingSet(ShardSet):
    """A set that keeps the pixels of the shards in `kept`, by shard and offset."""

    kept: frozenset[int] = frozenset()
    pixels: dict[tuple[int, int], np.ndarray] = field(default_factory=dict)

    @staticmethod
    def of(shards: ShardSet, room: float) -> "RememberingSet":
        """Keeps as many shards as fit, decoded, into `room` bytes."""
        if isinstance(shards, RememberingSet):
            return shards
        samples = np.concatenate([shards.train, shards.test])
        sizes = np.bincount(samples["shard"], 3.0 * samples["height"] * samples["width"])
        return RememberingSet(**vars(shards), kept=frozenset(np.flatnonzero(sizes.cumsum() <= room).tolist()))


def decode_samples(shards: ShardSet, samples: np.ndarray) -> list[np.ndarray]:
    """Each sample's RGB bytes, flat."""
    kept, known = (shards.kept, shards.pixels) if isinstance(shards, RememberingSet) else (frozenset(), {})
    keys = samples[["shard", "offset"]].tolist()
    missing = [n for n, key in enumerate(keys) if key not in known]
    files = dict(zip((keys[n] for n in missing), read_images(shards, samples[missing]), strict=True))
    if shards.remote:  # they may have left the cache by the time that a method asks
        shards.fingerprints.update({key: fingerprint(content_key(data)) for key, data in files.items()})
    fresh = {key: decode(data).ravel() for key, data in files.items()}
    known.update({key: pixels for key, pixels in fresh.items() if key[0] in kept})
    return [fresh[key] if key in fresh else known[key] for key in keys]
