"""The files of a remote set that are kept whole in the user's cache: its index, and tars that are asked for."""

import json
import math
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

from tqdm import tqdm

from data_shards._remote.remote import TRANSFERS, Remote
from data_shards.errors import ShardError
from data_shards.files import cache_folder, leaves_folder, locked, read_at, replacing, sha256, write_whole
from data_shards.index import (
    INDEX_FILE,
    INDEX_FOLDER,
    TABLE_FILE,
    ShardSet,
    is_index,
    read_index,
    short_name,
    table_bytes,
)
from data_shards.threads import Detached

type Wanted = Mapping[str, tuple[Callable[[Path], bool], float]]  # each file's check, and the most bytes it may have


def fetch_index(remote: Remote) -> ShardSet | None:
    """The set, without its tars, if it has an index."""
    for prefix in ("", f"{INDEX_FOLDER}/"):
        index = remote.read(prefix + INDEX_FILE, check=json.loads)
        if index and is_index(index):
            break
    else:
        return None
    # Keyed by content: a set that is replaced at its URL gets a new folder, and runs on the old one are not disturbed.
    folder = cache_folder("downloads", index) / short_name(remote.name)
    with locked(folder):
        write_whole(folder / INDEX_FILE, index)
        if not (folder / TABLE_FILE).exists():
            most, intact = table_bytes(folder), partial(has_checksum, json.loads(index).get("samples_sha256"))
            with replacing(folder / TABLE_FILE) as path:
                remote.download(prefix + TABLE_FILE, path, intact, most)
        return read_index(folder, folder)


def download_tars(remote: Remote, shards: ShardSet) -> None:
    """Makes the set's folder whole."""
    with locked(shards.folder):
        wanted = {
            shard.name: (partial(has_checksum, shard.sha256), shard.bytes)
            for shard in shards.shards
            if not (path := shards.folder / shard.name).is_file() or path.stat().st_size != shard.bytes
        }
        download(remote, shards.folder, wanted)


def download_parquet(url: str, folder: Path) -> None:
    remote = Remote(url, url)
    names = [name for name in remote.glob(["**/*.parquet"]) if not leaves_folder(name)]
    if not names:
        raise ShardError(f"found no Parquet file at {url}; if it has tars, train on the URL itself")
    download(remote, folder, dict.fromkeys(names, (_is_parquet, math.inf)))


def download(remote: Remote, folder: Path, wanted: Wanted) -> None:
    def fetch(name: str) -> None:
        with replacing(folder / name) as path:
            remote.download(name, path, *wanted[name])
        bar.update()

    with tqdm(total=len(wanted), desc="downloading", unit="file", disable=None if wanted else True) as bar:
        Detached([partial(fetch, name) for name in wanted], TRANSFERS).wait()


def has_checksum(expected: str, path: Path) -> bool:
    return sha256(path) == expected


def _is_parquet(path: Path) -> bool:
    return ends_with(path, b"PAR1")


def ends_with(path: Path, end: bytes) -> bool:
    with path.open("rb") as file:
        return read_at(file, max(0, path.stat().st_size - len(end)), len(end)) == end
