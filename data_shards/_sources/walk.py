"""The images and tables below a folder, and the image that a table's cell names."""

import functools
import os
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from data_shards._sources.names import is_clutter
from data_shards.decode import EXTENSIONS, has_image_header

# A file with one of these names is meant as a picture: if it does not decode, it is reported, not passed over.
_UNSUPPORTED = ("arw", "cr2", "cr3", "dng", "nef", "orf", "raf", "rw2", "jxl", "psd", "svg", "eps", "tga", "exr", "dcm")
_OTHER_SPELLINGS = ("jpeg", "jpe", "jfif", "tiff", "heif", "pgm", "pbm", "pnm")
UNSUPPORTED_SUFFIXES = tuple(f".{extension}" for extension in _UNSUPPORTED)
IMAGE_SUFFIXES = tuple(f".{extension}" for extension in (*EXTENSIONS.values(), *_OTHER_SPELLINGS, *_UNSUPPORTED))
TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".txt", ".parquet")

type Parts = tuple[str, ...]


def find_images(folder: Path) -> list[Path]:
    """Every image file at any depth under `folder`, sorted, without hidden files and system clutter."""
    return [folder.joinpath(*parts) for parts in Tree(folder).images]


class Tree:
    """It is walked only when it has to be."""

    def __init__(self, root: Path) -> None:
        self.root = root

    @functools.cached_property
    def _files(self) -> list[tuple[Parts, bool]]:
        return list(_walk(str(self.root), (), frozenset()))

    @functools.cached_property
    def images(self) -> list[Parts]:
        return [parts for parts, is_image in self._files if is_image]

    @property
    def tables(self) -> list[Path]:
        return [self.root.joinpath(*parts) for parts, is_image in self._files if not is_image]

    @functools.cached_property
    def _by_name(self) -> dict[str, list[Parts]]:
        found = defaultdict(list)
        for parts in self.images:
            name = _composed(parts[-1])
            for key in {name, name.rpartition(".")[0] or name}:
                found[key].append(parts)
        return found

    def matches(self, name: str, start: Path) -> Sequence[Path]:
        """The file at `name` from `start`; or else the images whose paths end so, with or without an extension.

        Of those, any below `start` win.
        """
        if os.path.isfile(start / name):  # noqa: PTH113 (false, where Path's raises, for a name that is too long)
            return [start / name]
        *folders, base = _composed(name).removeprefix("./").split("/")
        found = [
            self.root.joinpath(*parts)
            for parts in self._by_name.get(base, ())
            if list(map(_composed, parts[-1 - len(folders) : -1])) == folders
        ]
        return [path for path in found if path.is_relative_to(start)] or found


def _composed(name: str) -> str:
    """macOS stores accents decomposed."""
    return unicodedata.normalize("NFC", name)


def _walk(folder: str, parts: Parts, ancestors: frozenset[str]) -> Iterator[tuple[Parts, bool]]:
    real = os.path.realpath(folder)
    if real in ancestors:  # a link back up the tree
        return
    with os.scandir(folder) as scan:
        children = sorted(scan, key=lambda child: _composed(child.name))
    for child in children:
        if is_clutter(child.name):
            continue
        if child.is_dir():
            yield from _walk(child.path, (*parts, child.name), ancestors | {real})
        elif child.name.lower().endswith(IMAGE_SUFFIXES) or _may_be_image(Path(child)):
            yield (*parts, child.name), True
        elif child.name.lower().endswith(TABLE_SUFFIXES):
            yield (*parts, child.name), False


def _may_be_image(path: Path) -> bool:
    """A broken link counts, so that it is reported: it may stand for a whole class."""
    return has_image_header(path) if path.is_file() else not path.exists()
