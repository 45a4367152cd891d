"""The files of a remote set that are kept whole in the user's cache: its index, and tars that are asked for."""

import json
import math
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

from tqdm import tqdm

from data_shards._foreign.indexing import INDEX_FOLDER, Choices
from data_shards._foreign.layout import METADATA, PATTERNS, choose, list_tars, only_tars
from data_shards._remote.remote import TRANSFERS, Remote
from data_shards.errors import ShardError
from data_shards.files import cache_folder, leaves_folder, locked, read_at, replacing, sha256, write_whole
from data_shards.index import INDEX_FILE, TABLE_FILE, ShardSet, is_index, read_index, short_name, table_bytes
from data_shards.tars import END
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
        _download(remote, shards.folder, wanted)


def download_parquet(url: str, folder: Path) -> None:
    remote = Remote(url, url)
    names = [name for name in remote.glob(["**/*.parquet"]) if not leaves_folder(name)]
    if not names:
        raise ShardError(f"found no Parquet file at {url}; if it has tars, train on the URL itself")
    _download(remote, folder, dict.fromkeys(names, (_is_parquet, math.inf)))


def download_unindexed(remote: Remote, choices: Choices | None) -> Path:
    """Tars with no index are needed whole, to make one."""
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
                advice = "`nacre pack` it first" if remote.glob(["**/*.parquet"]) else "check the URL and access"
                raise remote.refusal or ShardError(f"found no {INDEX_FILE} or list of tars at {remote.where}; {advice}")
            choices = choices or Choices()
            names = [tar.name for tar in choose(tars, choices.train, choices.test, remote.where)]
        _download(remote, folder, {name: (_has_end, math.inf) for name in names if not (folder / name).exists()})
    return folder


def _download(remote: Remote, folder: Path, wanted: Wanted) -> None:
    def fetch(name: str) -> None:
        with replacing(folder / name) as path:
            remote.download(name, path, *wanted[name])
        bar.update()

    with tqdm(total=len(wanted), desc="downloading", unit="file", disable=None if wanted else True) as bar:
        Detached([partial(fetch, name) for name in wanted], TRANSFERS).wait()


def has_checksum(expected: str, path: Path) -> bool:
    return sha256(path) == expected


def _is_parquet(path: Path) -> bool:
    return _ends_with(path, b"PAR1")


def _has_end(path: Path) -> bool:
    """All that can be checked with no index. Indexing then reads every header and image."""
    return _ends_with(path, END)


def _ends_with(path: Path, end: bytes) -> bool:
    with path.open("rb") as file:
        return read_at(file, max(0, path.stat().st_size - len(end)), len(end)) == end
