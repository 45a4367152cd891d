"""From what the user typed to a set on local files."""

import dataclasses
from pathlib import Path
from urllib.parse import urlsplit

from data_shards._foreign.indexing import Choices, index_home, open_foreign
from data_shards._foreign.layout import list_tars, tar_names
from data_shards.errors import ShardError
from data_shards.index import INDEX_FILE, TABLE_FILE, ShardSet, is_index

DISK_CACHE_GB = 20.0


def open_shards(location: str, choices: Choices | None = None, disk_cache_gb: float = DISK_CACHE_GB) -> ShardSet:
    """The set in a folder or at a URL. It is fetched and indexed as needed, once for all the processes that ask.

    With `choices`, tars from elsewhere are indexed anew.
    """
    where, folder, shards = without_credentials(location), Path(location), None
    if "://" in location:
        # Local sets need not wait for these imports.
        from data_shards._foreign.download import download_unindexed
        from data_shards._remote.cache import DiskCache
        from data_shards._remote.mirror import fetch_index
        from data_shards._remote.ranges import Ranges
        from data_shards._remote.remote import Remote

        if shards := fetch_index(remote := Remote(location, where)):
            shards = dataclasses.replace(shards, remote=Ranges(remote, shards, DiskCache(disk_cache_gb * 1e9)))
        else:
            folder = download_unindexed(remote, choices)
    if not shards and _is_foreign(folder):
        return open_foreign(folder, choices, where)
    shards = shards or ShardSet.open(folder)
    if choices:
        raise ShardError(f"{where} comes with its own index, which is never replaced; use it as it is")
    return shards


def holds_shards(folder: Path) -> bool:
    return folder.is_dir() and ((folder / TABLE_FILE).exists() or _is_foreign(folder))


def without_credentials(location: str) -> str:
    """`location` as it may be shown or stored: a URL loses its user, password and query."""
    if "://" not in location:
        return location
    try:
        url = urlsplit(location)
        _ = url.port  # fails on a password with a bare / ? or #, which would otherwise pass for the host
    except ValueError:
        raise ShardError("the URL is malformed; percent-encode any special characters in its password") from None
    return f"{url.scheme}://{url.netloc.rpartition('@')[2]}{url.path.rstrip('/')}"


def _is_foreign(folder: Path) -> bool:
    """Either file of our own index rules it out: packed tars alone would pass for a set with numbered classes."""
    index = folder / INDEX_FILE
    if (folder / TABLE_FILE).exists() or (index.is_file() and is_index(index.read_bytes())):
        return False
    return (index_home(folder) / INDEX_FILE).exists() or bool(list_tars(folder, tar_names(folder)))
