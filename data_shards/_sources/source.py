"""From any source of labelled images to its checked files, each with its class and split."""

import logging
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from data_shards._sources import archive, cifar, parquet
from data_shards._sources.check import Facts, check_images
from data_shards._sources.layout import list_folder, list_table
from data_shards._sources.listing import Entry, check_classes, split_up, warn_of_look_alikes
from data_shards._sources.walk import Tree
from data_shards.errors import ShardError
from data_shards.files import naming

log = logging.getLogger(__name__)


def is_source(source: Path) -> bool:
    return source.exists() or str(source) == cifar.NAME or _on_hub(source)


def _on_hub(source: Path) -> bool:
    return source.parts[:1] == ("hf:",)


def require_source(source: Path) -> None:
    if not is_source(source):
        raise ShardError(f"{source} does not exist; give a folder or archive of images, a CSV file, or {cifar.NAME}")


@contextmanager
def checked(
    source: Path, near: Path, *, holdout: float, seed: int, skip_bad: bool, workers: int | None, progress: bool
) -> Iterator[tuple[list[Entry], dict[str, Facts]]]:
    """The good images, and their facts by path. An archive is unpacked, for the time being, on the disk of `near`."""
    with _listed(source, near) as entries:
        check_classes(entries)
        warn_of_look_alikes(entries)
        facts = check_images(entries, skip_bad=skip_bad, workers=workers, progress=progress)
        good = [entry for entry in entries if entry.path in facts]
        check_classes(good)
        if lost := sorted({entry.label for entry in entries if entry.label} - {entry.label for entry in good}):
            log.warning("classes left out, with no good image: %s", ", ".join(map(repr, lost)))
        yield split_up(good, [facts[entry.path].content for entry in good], holdout, seed), facts


@contextmanager
def _listed(source: Path, near: Path) -> Iterator[list[Entry]]:
    tree, name = Tree(source), source.name.lower()
    if source.is_dir() and not parquet.image_sets(tree):
        yield list_folder(tree, archived=False)
    elif source.is_file() and not name.endswith((*archive.SUFFIXES, parquet.SUFFIX)):
        yield list_table(source)
    else:
        with tempfile.TemporaryDirectory(prefix=".packing-", dir=next(filter(Path.exists, near.parents))) as scratch:
            unpacked, images = Path(scratch, "unpacked"), Path(scratch, "images")
            unpacked.mkdir()
            images.mkdir()
            try:
                with naming(near.parent):
                    entries = _written_out(tree, unpacked, images)
                yield entries
            except ShardError as error:  # name the files as the user knows them
                message = str(error).replace(str(unpacked), str(source))
                raise ShardError(
                    message.replace(str(images), str(source.parent if source.is_file() else source))
                ) from error


def _written_out(tree: Tree, unpacked: Path, images: Path) -> list[Entry]:
    source = tree.root
    if source.suffix.lower() == parquet.SUFFIX and source.is_file():
        return parquet.list_parquet(source.parent, [source], images)
    if not source.is_dir():
        if source.exists():
            archive.unpack(source, unpacked)
        elif _on_hub(source):
            from data_shards._remote.mirror import download_parquet

            download_parquet("hf://" + "/".join(source.parts[1:]), unpacked)
        else:
            cifar.write_cifar100(unpacked)
        tree = Tree(unpacked)
    files = parquet.image_sets(tree)
    return parquet.list_parquet(tree.root, files, images) if files else list_folder(tree, archived=True)
