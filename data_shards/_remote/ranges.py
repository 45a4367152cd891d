"""Reads an indexed remote set piece by piece, through the disk cache.

A piece is a run of one class's samples in a tar. Pieces follow from the index alone, so all processes agree on them.
"""

import functools
import io
import logging
import os
import zlib
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import numpy as np

from data_shards._remote.cache import DiskCache
from data_shards._remote.mirror import download_tars, has_checksum
from data_shards._remote.remote import TRANSFERS, RangesIgnored, Remote
from data_shards.files import read_at
from data_shards.index import ShardSet
from data_shards.threads import Detached

PIECE_BYTES = 2_000_000
GAP_BYTES = 8192  # that a piece may span between two samples: other tools put labels there
FETCHES = 2  # of one piece, after which the cache is too small to be worth it, and only the samples are fetched
THRASHING = "%s ignores ranges, and %s keeps leaving the cache; raise --disk-cache-gb, or run `nacre verify` on it"

log = logging.getLogger(__name__)


def _places(samples: np.ndarray) -> np.ndarray:
    return samples["shard"].astype(np.int64) << 42 | samples["offset"]


def _cut(file: BinaryIO, start: int, samples: np.ndarray) -> list[bytes]:
    """The samples' records, from a file that holds their tar from byte `start` on."""
    return [read_at(file, offset - start, size) for offset, size in samples[["offset", "size"]].tolist()]


def _extent(samples: np.ndarray) -> tuple[int, int, int]:
    """The shard, first byte and size of a run of samples."""
    first, last = samples[[0, -1]]
    return int(first["shard"]), int(first["offset"]), int(last["offset"] + last["size"] - first["offset"])


def _sound(records: Sequence[bytes], samples: np.ndarray) -> bool:
    return list(map(zlib.crc32, records)) == samples["crc32"].tolist()


class Ranges:
    def __init__(self, remote: Remote, shards: ShardSet, cache: DiskCache) -> None:
        self._remote, self._set, self._cache = remote, shards, cache
        table = np.concatenate([shards.train, shards.test])
        self._table = table = table[_places(table).argsort()]
        places = _places(table)
        first = np.r_[True, (np.diff(table["label"]) != 0) | (np.diff(places) - table["size"][:-1] > GAP_BYTES)]
        steps = (places - np.maximum.accumulate(np.where(first, places, 0))) // PIECE_BYTES
        self._bounds = np.r_[np.flatnonzero(first | (np.diff(steps, prepend=0) != 0)), len(table)]
        self._starts = places[self._bounds[:-1]]
        self._fetches: Counter[int | str] = Counter()  # of each piece, and each whole tar
        self._whole_tars = False  # if the server ignores ranges

    def records(self, samples: np.ndarray) -> list[bytes]:
        pieces, records = self._pieces_of(samples), [b""] * len(samples)

        def fill(piece: int, fetch: bool) -> bool:
            rows = np.flatnonzero(pieces == piece)
            found = (self._fetched if fetch else self._stored)(piece, samples[rows])
            for row, record in zip(rows, found or (), strict=False):
                records[row] = record
            return found is not None

        missing = [piece for piece in np.unique(pieces).tolist() if not fill(piece, fetch=False)]
        Detached([functools.partial(fill, piece, fetch=True) for piece in missing], TRANSFERS).wait()
        return records

    def prefetch(self, samples: np.ndarray) -> None:
        """Starts on as many of the samples as fill half of the cache. A failure shows when they are read."""
        pieces, room = dict.fromkeys(self._pieces_of(samples).tolist()), self._cache.limit / 2
        ahead = [piece for piece in pieces if (room := room - self._span(piece)[2]) >= 0]
        Detached([functools.partial(self._obtain, piece) for piece in ahead], TRANSFERS)

    def download(self) -> None:
        download_tars(self._remote, self._set)

    def _pieces_of(self, samples: np.ndarray) -> np.ndarray:
        return np.searchsorted(self._starts, _places(samples), side="right") - 1

    def _samples(self, piece: int) -> np.ndarray:
        return self._table[self._bounds[piece] : self._bounds[piece + 1]]

    def _span(self, piece: int) -> tuple[int, int, int]:
        return _extent(self._samples(piece))

    def _homes(self, piece: int) -> tuple[Path, Path, Path]:
        """Where it may be: alone in the cache, in a whole tar there, or in a set that was fetched for use offline."""
        number, start, size = self._span(piece)
        shard = self._set.shards[number]
        return (
            self._cache.path(shard.sha256, start, size),
            self._cache.path(shard.sha256),
            self._set.folder / shard.name,
        )

    def _stored(self, piece: int, samples: np.ndarray) -> list[bytes] | None:
        for path, start in zip(self._homes(piece), (self._span(piece)[1], 0, 0), strict=True):
            with suppress(FileNotFoundError), path.open("rb") as file:
                records = _cut(file, start, samples)
                if _sound(records, samples):
                    with suppress(OSError):
                        os.utime(path)
                    return records
        return None

    def _fetched(self, piece: int, samples: np.ndarray) -> list[bytes]:
        size = self._span(piece)[2]
        if self._fetches[piece] < FETCHES or 2 * samples["size"].sum() > size or self._whole_tars:
            whole = dict(zip(self._samples(piece)["offset"].tolist(), self._obtain(piece), strict=True))
            return [whole[offset] for offset in samples["offset"].tolist()]
        return [self._from_server(sample) for sample in samples[:, None]]

    def _from_server(self, samples: np.ndarray) -> bytes:
        """The bytes from the first of the samples to the last."""
        shard, start, size = _extent(samples)
        name = self._set.shards[shard].name
        return self._remote.part(
            name, start, size, lambda data: _sound(_cut(io.BytesIO(data), start, samples), samples)
        )

    def _obtain(self, piece: int) -> list[bytes]:
        """The piece's records. Only one thread of one process fetches them, and the others wait for that."""
        samples, (alone, tar, _) = self._samples(piece), self._homes(piece)
        if not self._whole_tars:
            with suppress(RangesIgnored), self._cache.filling(alone):
                if (records := self._stored(piece, samples)) is None:
                    data = self._from_server(samples)
                    with self._cache.adding(alone, len(data)) as path:
                        path.write_bytes(data)
                    records = _cut(io.BytesIO(data), self._span(piece)[1], samples)
                    self._fetches[piece] += 1
                return records
            self._whole_tars = True
        with self._cache.filling(tar):
            if (records := self._stored(piece, samples)) is None:
                shard = self._set.shards[self._span(piece)[0]]
                self._fetches[shard.name] += 1
                if self._fetches[shard.name] == FETCHES + 1:
                    log.warning(THRASHING, self._remote.where, shard.name)
                with self._cache.adding(tar, shard.bytes) as path:
                    self._remote.download(shard.name, path, functools.partial(has_checksum, shard.sha256), shard.bytes)
                    with path.open("rb") as file:
                        records = _cut(file, 0, samples)
            return records
