"""Random access to the encoded images of a set."""

import io
import zlib

import numpy as np
from webdataset.tariterators import tar_file_iterator

from data_shards._sources.check import read_checked
from data_shards._sources.walk import IMAGE_SUFFIXES
from data_shards.errors import ShardError
from data_shards.files import read_at
from data_shards.index import REPAIR, ShardSet


def read_images(shards: ShardSet, samples: np.ndarray) -> list[bytes]:
    """The original bytes of the given rows of `shards.train` or `shards.test`, in that order. Thread-safe."""
    if not len(samples):
        return []
    if shards.files:
        return [read_checked(shards.files[place], crc) for place, crc in samples[["offset", "crc32"]].tolist()]
    # Each sample's byte range holds whole tar records, so any selection of them, joined, is a tar stream.
    stream = io.BytesIO(b"".join(shards.remote.records(samples) if shards.remote else _read_records(shards, samples)))
    members = tar_file_iterator(stream, skip_meta=None, select_files=lambda name: name.lower().endswith(IMAGE_SUFFIXES))
    images = [member["data"] for member in members]
    if len(images) != len(samples):
        names = ", ".join(shards.shards[number].name for number in np.unique(samples["shard"]))
        raise ShardError(f"{shards.folder}: {len(samples)} samples of {names} hold {len(images)} images; {REPAIR}")
    return images


def _read_records(shards: ShardSet, samples: np.ndarray) -> list[bytes]:
    records = [b""] * len(samples)
    for number in np.unique(samples["shard"]):
        path = shards.folder / shards.shards[number].name
        (rows,) = np.nonzero(samples["shard"] == number)
        try:
            with path.open("rb") as file:
                for row, (offset, size, crc) in zip(
                    rows, samples[["offset", "size", "crc32"]][rows].tolist(), strict=True
                ):
                    records[row] = read_at(file, offset, size)
                    if zlib.crc32(records[row]) != crc:
                        raise ShardError(f"{path} is damaged in the sample at byte {offset:,}; {REPAIR}")
        except OSError as error:
            raise ShardError(f"{path} cannot be read ({error.strerror}); {REPAIR}") from error
    return records
