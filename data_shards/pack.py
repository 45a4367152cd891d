"""Pack a folder or archive of images, or a CSV file that lists them: `python -m data_shards.pack SOURCE OUT`."""

import logging
import signal
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from tyro.conf import FlagCreatePairsOff, Positional, arg

from data_shards import cli
from data_shards._sources import archive, cifar
from data_shards._sources.check import check_images
from data_shards._sources.folders import list_folder
from data_shards._sources.listing import HOLDOUT, check_classes, check_holdout, hold_out
from data_shards._sources.manifest import list_csv
from data_shards.errors import ShardError
from data_shards.files import naming, replacing, why_not_new
from data_shards.index import ShardSet

log = logging.getLogger(__name__)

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
    if not source.exists() and str(source) != cifar.NAME:
        raise ShardError(f"{source} does not exist; give a folder or archive of images, a CSV file, or {cifar.NAME}")
    if reason := why_not_new(out):
        raise ShardError(reason)
    target = out.resolve()

    with _as_files(source, target) as files:
        entries = list_folder(files) if files.is_dir() else list_csv(files)
        check_classes(entries)
        facts = check_images(entries, skip_bad=skip_bad, workers=workers, progress=progress)
        good = [entry for entry in entries if entry.path in facts]
        check_classes(good)
        if lost := sorted({entry.label for entry in entries if entry.label} - {entry.label for entry in good}):
            log.warning("classes left out, with no good image: %s", ", ".join(map(repr, lost)))
        if good[0].split is None:
            good = hold_out(good, holdout, seed)

        from data_shards.write import write_set  # imports torch through webdataset; bad input need not wait for that

        with replacing(target) as staged:
            staged.mkdir()
            write_set(staged, good, facts, shard_bytes=shard_mb * 1e6, progress=progress)
    return ShardSet.open(out)


@contextmanager
def _as_files(source: Path, target: Path) -> Iterator[Path]:
    """The source as a folder or a CSV file. Any other is written out, for the time being, on the target's disk."""
    if source.is_dir() or (source.exists() and not source.name.lower().endswith(archive.SUFFIXES)):
        yield source
        return
    with tempfile.TemporaryDirectory(prefix=".packing-", dir=next(filter(Path.exists, target.parents))) as scratch:
        folder = Path(scratch, source.name)
        folder.mkdir()
        try:
            with naming(target.parent):
                files = archive.unpack(source, folder) if source.exists() else cifar.write_cifar100(folder)
            yield files
        except ShardError as error:  # name the files as the user knows them
            raise ShardError(str(error).replace(str(folder), str(source))) from error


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


def main(command: Command) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # clean up as after Ctrl-C
    shards = pack(**vars(command))
    print(shards if len(shards.test) else f"{shards}; with no test images, training will evaluate nothing")


if __name__ == "__main__":
    cli.run(Command, main, prog="python -m data_shards.pack")
