"""From what the user typed to a set on local files."""

from pathlib import Path
from urllib.parse import urlsplit

from data_shards._foreign.indexing import Choices, index_home, open_foreign
from data_shards._foreign.layout import list_tars, tar_names
from data_shards.errors import ShardError
from data_shards.index import INDEX_FILE, TABLE_FILE, ShardSet, is_index


def open_shards(location: str, choices: Choices | None = None) -> ShardSet:
    """The set in a folder or at a URL. It is downloaded and indexed as needed, once for all the processes that ask.

    With `choices`, tars from elsewhere are indexed anew.
    """
    where = without_credentials(location)
    if "://" in location:
        from data_shards._remote.mirror import mirror  # imports fsspec, which local sets need not wait for
        from data_shards._remote.remote import Remote

        folder = mirror(Remote(location, where), choices)
    else:
        folder = Path(location)
    if _is_foreign(folder):
        return open_foreign(folder, choices, where)
    shards = ShardSet.open(folder)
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
