"""Pack a folder or archive of images, or a CSV file that lists them: `python -m data_shards.pack SOURCE OUT`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from tyro.conf import FlagCreatePairsOff, Positional, arg

from data_shards import cli
from data_shards._sources.listing import HOLDOUT, check_holdout
from data_shards._sources.source import checked, require_source
from data_shards.errors import ShardError
from data_shards.files import replacing, why_not_new
from data_shards.index import ShardSet

SHARD_MB = 256.0


def pack(
    source: Path,
    out: Path,
    *,
    holdout: float = HOLDOUT,
    seed: int = 0,
    skip_bad: bool = False,
    shard_mb: float = SHARD_MB,
    workers: int | None = None,
    progress: bool = True,
) -> ShardSet:
    """Pack `source` into the new or empty folder `out`, which appears whole or not at all.

    The options are those of `Command`. Whatever is left out is logged as a warning.
    """
    check_holdout(holdout)
    if not shard_mb > 0:
        raise ShardError(f"--shard-mb must be positive, not {shard_mb}")
    if workers is not None and workers < 1:
        raise ShardError(f"--workers must be at least 1, not {workers}")
    require_source(source)
    if reason := why_not_new(out):
        raise ShardError(reason)
    target = out.resolve()

    images = checked(source, target, holdout=holdout, seed=seed, skip_bad=skip_bad, workers=workers, progress=progress)
    with images as (good, facts):
        from data_shards.write import write_set  # imports torch through webdataset; bad input need not wait for that

        with replacing(target) as staged:
            staged.mkdir()
            write_set(staged, good, facts, shard_bytes=shard_mb * 1e6, progress=progress)
    return ShardSet.open(out)


@dataclass(frozen=True)
class Command:
    """Pack images into WebDataset shards with an index."""

    source: Annotated[Positional[Path], arg(metavar="SOURCE")]
    """FOLDER/{train,test}/CLASS/* or FOLDER/CLASS/*; a zip or tar archive of either; a CSV file with the columns path,
    label and optionally split; or cifar100, which is downloaded."""
    out: Annotated[Positional[Path], arg(metavar="OUT")]
    """A new or empty folder for the shards."""
    holdout: float = HOLDOUT
    """Share of each class kept for testing, if the source has no splits of its own."""
    seed: int = 0
    """Seed of that hold-out."""
    skip_bad: FlagCreatePairsOff[bool] = False
    """List the files that cannot be packed and go on without them."""
    shard_mb: float = SHARD_MB
    """Start a new shard after this many megabytes."""
    workers: int | None = None
    """Decoding threads; by default one per core, up to 16."""


def _run(command: Command) -> None:
    shards = pack(**vars(command))
    print(shards.summary() + "\nwith no test images, training will evaluate nothing" * (not len(shards.test)))


def main(args: Sequence[str] | None = None, prog: str = "python -m data_shards.pack") -> None:
    cli.run(Command, _run, prog=prog, args=args)


if __name__ == "__main__":
    cli.start(main)
