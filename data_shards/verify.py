"""Check every byte of a set: `python -m data_shards.verify LOCATION`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from tyro.conf import Positional, arg

from data_shards import cli
from data_shards.errors import ShardError
from data_shards.files import sha256
from data_shards.index import REPAIR, ShardSet
from data_shards.locate import open_shards
from data_shards.threads import thread_pool


def verify(shards: ShardSet) -> None:
    """Raise a ShardError that names every shard whose SHA-256 differs from the index's. A remote set is fetched."""
    if shards.remote:
        shards.remote.download()
    paths = [shards.folder / shard.name for shard in shards.shards]
    with thread_pool() as pool:
        found = list(pool.map(_sha256, paths))
    if damaged := [
        str(path) for path, shard, sha in zip(paths, shards.shards, found, strict=True) if sha != shard.sha256
    ]:
        raise ShardError(f"{', '.join(damaged)}: damaged (the checksum differs from the index's); {REPAIR}")


def _sha256(path: Path) -> str:
    try:
        return sha256(path)
    except OSError as error:
        raise ShardError(f"{path} cannot be read ({error.strerror}); {REPAIR}") from error


@dataclass(frozen=True)
class Command:
    """Check a set against the sizes and checksums in its index."""

    location: Annotated[Positional[str], arg(metavar="LOCATION")]
    """A folder or URL of shards."""


def _run(command: Command) -> None:
    shards = open_shards(command.location)
    verify(shards)
    print(f"{shards}, all intact")


def main(args: Sequence[str] | None = None, prog: str = "python -m data_shards.verify") -> None:
    cli.run(Command, _run, prog=prog, args=args)


if __name__ == "__main__":
    cli.start(main)
