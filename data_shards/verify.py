"""Check every byte of a packed set: `python -m data_shards.verify FOLDER`."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from tyro.conf import Positional, arg

from data_shards import cli
from data_shards.errors import ShardError
from data_shards.index import REPAIR, ShardSet
from data_shards.threads import thread_pool


def verify(shards: ShardSet) -> None:
    """Raise a ShardError that names every shard whose SHA-256 differs from the index's."""
    paths = [shards.folder / shard.name for shard in shards.shards]
    with thread_pool() as pool:
        found = list(pool.map(_sha256, paths))
    if damaged := [
        str(path) for path, shard, sha in zip(paths, shards.shards, found, strict=True) if sha != shard.sha256
    ]:
        raise ShardError(f"{', '.join(damaged)}: damaged (the checksum differs from the index's); {REPAIR}")


def _sha256(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise ShardError(f"{path} cannot be read ({error.strerror}); {REPAIR}") from error


@dataclass(frozen=True)
class Command:
    """Check a packed set against the sizes and checksums in its index."""

    folder: Annotated[Positional[Path], arg(metavar="FOLDER")]
    """A folder written by data_shards.pack."""


def main(command: Command) -> None:
    shards = ShardSet.open(command.folder)
    verify(shards)
    print(f"{shards}, all intact")


if __name__ == "__main__":
    cli.run(Command, main, prog="python -m data_shards.verify")
