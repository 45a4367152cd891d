"""From any source of labelled images to its checked files, each with its class and split."""

import logging
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from data_shards._sources import archive, cifar
from data_shards._sources.check import Facts, check_images
from data_shards._sources.folders import list_folder
from data_shards._sources.listing import Entry, check_classes, hold_out
from data_shards._sources.manifest import list_csv
from data_shards.errors import ShardError
from data_shards.files import naming

log = logging.getLogger(__name__)


def is_source(source: Path) -> bool:
    return source.exists() or str(source) == cifar.NAME


def require_source(source: Path) -> None:
    if not is_source(source):
        raise ShardError(f"{source} does not exist; give a folder or archive of images, a CSV file, or {cifar.NAME}")


@contextmanager
def checked(
    source: Path, near: Path, *, holdout: float, seed: int, skip_bad: bool, workers: int | None, progress: bool
) -> Iterator[tuple[list[Entry], dict[str, Facts]]]:
    """The good images, and their facts by path. An archive is unpacked, for the time being, on the disk of `near`."""
    with _as_files(source, near) as files:
        entries = list_folder(files) if files.is_dir() else list_csv(files)
        check_classes(entries)
        facts = check_images(entries, skip_bad=skip_bad, workers=workers, progress=progress)
        good = [entry for entry in entries if entry.path in facts]
        check_classes(good)
        if lost := sorted({entry.label for entry in entries if entry.label} - {entry.label for entry in good}):
            log.warning("classes left out, with no good image: %s", ", ".join(map(repr, lost)))
        yield hold_out(good, holdout, seed) if good[0].split is None else good, facts


@contextmanager
def _as_files(source: Path, target: Path) -> Iterator[Path]:
    """The source as a folder or a CSV file."""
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
