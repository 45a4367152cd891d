"""Remote tars that have no index, which are needed whole to make one."""

import math
from pathlib import Path

from data_shards._foreign.indexing import Choices
from data_shards._foreign.layout import METADATA, PATTERNS, choose, list_tars, only_tars
from data_shards._remote.mirror import download, ends_with
from data_shards._remote.remote import Remote
from data_shards.errors import ShardError
from data_shards.files import cache_folder, locked, write_whole
from data_shards.index import INDEX_FILE, INDEX_FOLDER, read_index, short_name
from data_shards.tars import END


def download_unindexed(remote: Remote, choices: Choices | None) -> Path:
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
        download(remote, folder, {name: (_has_end, math.inf) for name in names if not (folder / name).exists()})
    return folder


def _has_end(path: Path) -> bool:
    """All that can be checked with no index. Indexing then reads every header and image."""
    return ends_with(path, END)
