"""Keep a copy of a remote set in the user's cache."""

import json
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

from tqdm import tqdm

from data_shards._foreign.indexing import INDEX_FOLDER, Choices
from data_shards._foreign.layout import METADATA, PATTERNS, choose, list_tars, only_tars
from data_shards._remote.remote import Remote
from data_shards.errors import ShardError
from data_shards.files import cache_folder, locked, read_at, sha256, write_whole
from data_shards.index import INDEX_FILE, TABLE_FILE, is_index, read_index, short_name
from data_shards.tars import END
from data_shards.threads import thread_pool

TRANSFERS = 4  # at a time


def mirror(remote: Remote, choices: Choices | None) -> Path:
    """A local folder with the remote's files. Only those that it lacks are downloaded."""
    for prefix in ("", f"{INDEX_FOLDER}/"):
        index = remote.read(prefix + INDEX_FILE, check=json.loads)
        if index and is_index(index):
            return _indexed(remote, prefix, index)
    return _unindexed(remote, choices)


def _indexed(remote: Remote, prefix: str, index: bytes) -> Path:
    # Keyed by content: a set that is replaced at its URL gets a new folder, and runs on the old one are not disturbed.
    folder = cache_folder("downloads", index) / short_name(remote.name)
    with locked(folder):
        write_whole(folder / INDEX_FILE, index)
        if not (folder / TABLE_FILE).exists():
            intact = partial(_has_checksum, json.loads(index).get("samples_sha256"))
            remote.download(prefix + TABLE_FILE, folder / TABLE_FILE, intact)
        wanted = {
            shard.name: partial(_has_checksum, shard.sha256)
            for shard in read_index(folder, folder).shards
            if not (path := folder / shard.name).is_file() or path.stat().st_size != shard.bytes
        }
        _download(remote, folder, wanted)
    return folder


def _unindexed(remote: Remote, choices: Choices | None) -> Path:
    folder = cache_folder("downloads", remote.where.encode()) / short_name(remote.name)
    with locked(folder):
        if choices is None and (folder / INDEX_FOLDER / INDEX_FILE).exists():
            names = [shard.name for shard in read_index(folder, folder / INDEX_FOLDER).shards]
        else:
            for name in METADATA:
                if (data := remote.read(name)) is not None:
                    write_whole(folder / name, data)
            tars = list_tars(folder, only_tars(remote.glob(PATTERNS)))
            if not tars:
                raise ShardError(f"found no {INDEX_FILE} or list of tars at {remote.where}; check the URL and access")
            choices = choices or Choices()
            names = [tar.name for tar in choose(tars, choices.train, choices.test, remote.where)]
        _download(remote, folder, {name: _has_end for name in names if not (folder / name).exists()})
    return folder


def _download(remote: Remote, folder: Path, wanted: Mapping[str, Callable[[Path], bool]]) -> None:
    with thread_pool(TRANSFERS) as pool:
        jobs = [pool.submit(remote.download, name, folder / name, intact) for name, intact in wanted.items()]
        for job in tqdm(jobs, desc="downloading", unit="tar", disable=None if jobs else True):
            job.result()


def _has_checksum(expected: str, path: Path) -> bool:
    return sha256(path) == expected


def _has_end(path: Path) -> bool:
    """All that can be checked with no index. Indexing then reads every header and image."""
    with path.open("rb") as file:
        return read_at(file, max(0, path.stat().st_size - len(END)), len(END)) == END
