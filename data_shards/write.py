"""Write checked images as WebDataset tars with their index."""

import hashlib
import mmap
import os
import zlib
from collections import deque
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from tqdm import tqdm
from webdataset import TarWriter

from data_shards._sources.check import Facts, read_checked
from data_shards._sources.listing import Entry
from data_shards.index import SAMPLE, SPLITS, Shard, write_index
from data_shards.threads import thread_pool


def write_set(
    folder: Path, entries: Sequence[Entry], facts: Mapping[str, Facts], *, shard_bytes: float, progress: bool
) -> None:
    """Fill `folder`. Each split is written class by class, so that a task's samples lie together."""
    classes = sorted({str(entry.label) for entry in entries})
    labels = {name: label for label, name in enumerate(classes)}
    tables: list[np.ndarray] = []
    sealed = []
    with (
        thread_pool() as pool,
        tqdm(desc="writing", total=len(entries), unit="image", disable=None if progress else True) as bar,
    ):
        key = 0
        for split, split_name in enumerate(SPLITS):
            waiting = deque(sorted((e for e in entries if e.split == split_name), key=lambda e: str(e.label)))
            first = len(tables)
            while waiting:
                path, rows = folder / f"{split_name}-{len(tables) - first:06}.tar", []
                with path.open("wb") as file, TarWriter(file, encoder=False, mtime=0, format="USTAR_FORMAT") as tar:
                    while waiting and (offset := tar.tarstream.offset) < shard_bytes:
                        entry = waiting.popleft()
                        known, label = facts[entry.path], labels[str(entry.label)]
                        data = read_checked(entry.path, known.crc32)
                        tar.write({"__key__": f"{key:09}", known.extension: data, "cls": b"%d" % label})
                        size = tar.tarstream.offset - offset
                        rows.append((offset, size, len(tables), 0, split, label, known.height, known.width))
                        key += 1
                        bar.update()
                tables.append(np.array(rows, dtype=SAMPLE))
                sealed.append(pool.submit(_seal, path, tables[-1]))
        shards = [job.result() for job in sealed]
    write_index(folder, classes, shards, np.concatenate(tables))


def _seal(path: Path, table: np.ndarray) -> Shard:
    """Flush a finished tar to the disk, fill in its samples' CRCs, and describe it."""
    with path.open("r+b") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        os.fsync(file.fileno())
        table["crc32"] = [zlib.crc32(data[start : start + size]) for start, size in table[["offset", "size"]].tolist()]
        return Shard(path.name, len(data), len(table), hashlib.sha256(data).hexdigest())
