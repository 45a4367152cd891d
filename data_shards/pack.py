"""Pack a folder of images, or a CSV file that lists them: `python -m data_shards.pack SOURCE OUT`."""

import logging
import signal
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from tyro.conf import FlagCreatePairsOff, Positional, arg

from data_shards import cli
from data_shards.check import check_images
from data_shards.errors import ShardError
from data_shards.folders import list_folder
from data_shards.index import ShardSet
from data_shards.listing import Entry, hold_out
from data_shards.manifest import list_csv

log = logging.getLogger(__name__)

HOLDOUT = 0.2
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
    if not 0 <= holdout < 1:
        raise ShardError(f"--holdout must be at least 0 and below 1, not {holdout}")
    if not shard_mb > 0:
        raise ShardError(f"--shard-mb must be positive, not {shard_mb}")
    if workers is not None and workers < 1:
        raise ShardError(f"--workers must be at least 1, not {workers}")
    if not source.exists():
        raise ShardError(f"{source} does not exist; give a folder of images or a CSV file")
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise ShardError(f"{out} already exists and is never overwritten; choose another folder, or delete it first")
    target = out.resolve()
    if target.is_mount() or target == Path.cwd():
        raise ShardError(f"{out} is a mount point or the current folder; give a new folder inside it")

    entries = list_folder(source) if source.is_dir() else list_csv(source)
    _check_classes(entries)
    facts = check_images(entries, skip_bad=skip_bad, workers=workers, progress=progress)
    good = [entry for entry in entries if entry.path in facts]
    _check_classes(good)
    if lost := sorted({entry.label for entry in entries if entry.label} - {entry.label for entry in good}):
        log.warning("classes left out, with no good image: %s", ", ".join(map(repr, lost)))
    if good[0].split is None:
        good = hold_out(good, holdout, seed)

    from data_shards.write import write_set  # imports webdataset and with it torch, which bad input need not wait for

    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".packing-", dir=target.parent) as scratch:
        staged = Path(scratch) / "set"  # a temporary folder itself is private to its owner
        staged.mkdir()
        write_set(staged, good, facts, shard_bytes=shard_mb * 1e6, progress=progress)
        staged.rename(target)  # atomic, and fails if anything has been put there meanwhile
    return ShardSet.open(out)


def _check_classes(entries: Sequence[Entry]) -> None:
    trained = {entry.label for entry in entries if entry.label and entry.split != "test"}
    if orphans := sorted({entry.label for entry in entries if entry.label} - trained):
        raise ShardError(
            f"classes with test images but no usable training image: {', '.join(map(repr, orphans))}; "
            "spell each the same in both splits, add training images, or remove it"
        )
    for name in trained:
        if any("\ud800" <= character <= "\udfff" for character in name):  # how Python holds undecodable bytes
            raise ShardError(f"the class name {name!r} is not valid UTF-8; rename its folder")


@dataclass(frozen=True)
class Command:
    """Pack images into WebDataset shards with an index."""

    source: Annotated[Positional[Path], arg(metavar="SOURCE")]
    """FOLDER/{train,test}/CLASS/*, FOLDER/CLASS/*, or a CSV file with the columns path, label and optionally split."""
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
