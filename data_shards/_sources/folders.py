"""List the images of a folder: split folders of class folders, or class folders alone."""

import logging
import os
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from data_shards._sources.listing import TEST_NAMES, TRAIN_NAMES, Entry, class_name, is_clutter
from data_shards.decode import EXTENSIONS, has_image_header
from data_shards.errors import ShardError

log = logging.getLogger(__name__)

# A file with one of these names is meant as a picture: if it does not decode, it is reported, not passed over.
_UNSUPPORTED = ("arw", "cr2", "cr3", "dng", "nef", "orf", "raf", "rw2", "jxl", "psd", "svg", "eps", "tga", "exr", "dcm")
_OTHER_SPELLINGS = ("jpeg", "jpe", "jfif", "tiff", "heif", "pgm", "pbm", "pnm")
UNSUPPORTED_SUFFIXES = tuple(f".{extension}" for extension in _UNSUPPORTED)
IMAGE_SUFFIXES = tuple(f".{extension}" for extension in (*EXTENSIONS.values(), *_OTHER_SPELLINGS, *_UNSUPPORTED))
_LAYOUT = "expected FOLDER/train/CLASS/IMAGE, FOLDER/CLASS/IMAGE or a CSV file"

Parts = tuple[str, ...]


def find_images(folder: Path) -> list[Path]:
    """Every image file at any depth under `folder`, sorted, without hidden files and system clutter."""
    return [folder.joinpath(*parts) for parts in _walk(str(folder), (), frozenset())]


def list_folder(root: Path) -> list[Entry]:
    """The images under `root`, with their classes and, if it has split folders, their splits."""
    files = list(_walk(str(root), (), frozenset()))
    inside: defaultdict[str, set[str]] = defaultdict(set)  # each top folder's subfolders that hold images
    for parts in files:
        if len(parts) > 1:
            inside[parts[0]].update(parts[1:-1][:1])
    if not inside:
        raise ShardError(f"{root} has no class folders with images; {_LAYOUT}")
    splits = _split_folders(root, inside)
    (top, subfolders), *others = inside.items()
    if not (splits or others) and subfolders and all(len(parts) != 2 for parts in files):
        raise ShardError(
            f"{root} has images only in subfolders of {top}/: if those are the classes, give {root / top}; "
            f"if {top} is one class, move it into a new train/ folder or use a CSV"
        )

    entries, prefix = [], str(root)
    for parts in files:
        if splits and len(parts) > 1 and parts[0] not in splits:
            continue
        folders = parts[1:-1] if splits else parts[:-1]
        name = "/".join(parts)
        entries.append(
            Entry(f"{prefix}/{name}", name, class_name(folders[0]) if folders else None, splits.get(parts[0]))
        )
    for parent in [root / name for name in splits] or [root]:
        full = inside[parent.name] if splits else inside
        for child in sorted(parent.iterdir()):
            if child.name not in full and not is_clutter(child.name) and child.is_dir():
                log.warning("%s holds no images and is left out", child)
    return entries


def _split_folders(root: Path, inside: dict[str, set[str]]) -> dict[str, str]:
    """The top folders to pack, each with its split; empty if the top folders are classes."""
    # A folder `train` with no subfolders is a class, as in car/, plane/, train/.
    train = [top for top in inside if top.lower() in TRAIN_NAMES and inside[top]]
    test = [top for name in TEST_NAMES for top in inside if top.lower() == name]
    test.sort(key=lambda top: not inside[top])  # competitions ship an unlabelled test/ beside a labelled val/
    if not train:
        if test and all(top.lower() in TRAIN_NAMES + TEST_NAMES for top in inside):
            raise ShardError(f"{root} has {test[0]}/ but no train/ with class folders; {_LAYOUT}")
        for top, subfolders in inside.items():
            names = {name.lower() for name in subfolders}
            if names.intersection(TRAIN_NAMES) and names.issubset(TRAIN_NAMES + TEST_NAMES):
                raise ShardError(f"{root / top} holds split folders, so it is no class; pack it itself, or use a CSV")
        return {}
    splits = {train[0]: "train"} | dict.fromkeys(test[:1], "test")
    for top in sorted(inside.keys() - splits.keys()):
        if not test:
            raise ShardError(
                f"{root} has both {train[0]}/ and {top}/: if {top}/ is the test split, rename it to test/; "
                "if both are classes, move all classes into a new train/ folder or use a CSV"
            )
        log.warning("%s is left out: the splits are %s/ and %s/", root / top, train[0], test[0])
    return splits


def _walk(folder: str, parts: Parts, ancestors: frozenset[str]) -> Iterator[Parts]:
    real = os.path.realpath(folder)
    if real in ancestors:  # a link back up the tree
        return
    with os.scandir(folder) as scan:
        children = sorted(scan, key=lambda child: class_name(child.name))
    for child in children:
        if is_clutter(child.name):
            continue
        if child.is_dir():
            yield from _walk(child.path, (*parts, child.name), ancestors | {real})
        elif child.name.lower().endswith(IMAGE_SUFFIXES) or _may_be_image(Path(child)):
            yield (*parts, child.name)


def _may_be_image(path: Path) -> bool:
    """A broken link counts, so that it is reported: it may stand for a whole class."""
    return has_image_header(path) if path.is_file() else not path.exists()


def read_image_file(path: Path) -> bytes:
    """Raises a ShardError that gives the reason; the caller knows the file's name."""
    try:
        if not path.is_file():
            raise ShardError("no such file")
        if path.name.lower().endswith(UNSUPPORTED_SUFFIXES):  # a raw photo would open as a TIFF of its thumbnail
            raise ShardError("unsupported format; convert it to JPEG or PNG")
        return path.read_bytes()
    except OSError as error:
        raise ShardError(str(error.strerror)) from error
