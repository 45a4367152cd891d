"""Classes and splits as folder names give them: split folders of class folders, or class folders alone."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from data_shards._sources.listing import Entry
from data_shards._sources.names import (
    CONTAINERS,
    TEST_NAMES,
    TRAIN_NAMES,
    class_name,
    is_clutter,
    plain_split,
    split_name,
)
from data_shards._sources.walk import Parts
from data_shards.errors import ShardError
from data_shards.text import visible

log = logging.getLogger(__name__)

_LAYOUT = "expected FOLDER/train/CLASS/IMAGE, FOLDER/CLASS/IMAGE or a table of paths and labels"


def unwrapped(root: Path, files: Sequence[Parts], archived: bool) -> tuple[Path, Sequence[Parts]]:
    """Steps into folders that only wrap the rest. In an archive, any lone folder with subfolders does."""
    while len(tops := _by_top(files)) == 1 and max(map(len, files)) > 2 and min(map(len, files)) > 1:
        ((top, inside),) = tops.items()
        below = {parts[0] for parts in inside}
        if top.lower() in TRAIN_NAMES + TEST_NAMES and not _wraps(top, root.name):
            break
        nested = min(map(len, inside)) > 1
        if not (archived or (nested and (_wraps(top, root.name) or below == {top} or _holds_splits(below)))):
            break
        root, files = root / top, inside
    return root, files


def _wraps(name: str, parent: str) -> bool:
    return name.lower() in (*CONTAINERS, parent.lower())


def _holds_splits(names: set[str]) -> bool:
    found = [name for name in map(split_name, names) if name]
    alike = {name.decoration for name in found if name.split in TRAIN_NAMES}
    return all(map(plain_split, names)) or any(name.decoration in alike for name in found if name.split in TEST_NAMES)


def _by_top(files: Sequence[Parts]) -> dict[str, list[Parts]]:
    tops = defaultdict(list)
    for parts in files:
        if len(parts) > 1:
            tops[parts[0]].append(parts[1:])
    return tops


def entry_at(root: Path, parts: Parts, label: str | None, split: str | None) -> Entry:
    name = "/".join(parts)
    return Entry(f"{root}/{name}", name, label, split)


def read_folders(root: Path, files: Sequence[Parts]) -> list[Entry]:
    """Raises a ShardError where the names have no reading, or two."""
    tops = _by_top(files)
    if not tops:
        raise ShardError(f"{root} has no class folders with images; {_LAYOUT}")
    splits = _split_folders(root, tops)
    (top, inside), *others = tops.items()
    if not (splits or others) and min(map(len, inside)) > 1:
        raise ShardError(
            f"{root} has images only in subfolders of {top}/: if those are the classes, give {root / top}; "
            f"if {top} is one class, move it into a new train/ folder or use a CSV"
        )
    entries = [entry_at(root, parts, None, "train" if splits else None) for parts in files if len(parts) == 1]
    if not splits:
        return entries + _classes(root, (), [parts for parts in files if len(parts) > 1], None)
    for top, split in splits.items():
        prefix: Parts = (top,)
        inside = tops[top]
        while len(names := {parts[0] for parts in inside}) == 1 and (depth := min(map(len, inside))) > 1:
            name = names.pop()
            again = _wraps(name, prefix[-1]) or plain_split(name) == split
            # Only train/train/IMAGE is read as a class.
            if not (again and (depth > 2 or name.lower() not in TRAIN_NAMES)):
                break
            prefix, inside = (*prefix, name), [parts[1:] for parts in inside]
        entries += _classes(root, prefix, inside, split)
    return entries


def _classes(root: Path, prefix: Parts, files: Sequence[Parts], split: str | None) -> list[Entry]:
    labels = {name: class_name(name) for name in _by_top(files)}
    for child in sorted(root.joinpath(*prefix).iterdir()):
        if child.name not in labels and not is_clutter(child.name) and child.is_dir() and not any(child.glob("*.*")):
            log.warning("%s holds no images and is left out", visible(child))
    return [entry_at(root, prefix + parts, labels[parts[0]] if len(parts) > 1 else None, split) for parts in files]


def _split_folders(root: Path, tops: Mapping[str, Sequence[Parts]]) -> dict[str, str]:
    """The top folders that are splits; none if they are classes.

    A folder `train` with no subfolders is a class, as in car/, plane/, train/. So is `bullet_train`, unless there is
    a `bullet_test`.
    """
    named = {top: name for top in tops if (name := split_name(top))}
    tested = {name.decoration for name in named.values() if name.split in TEST_NAMES}
    trains = [
        top
        for top, name in named.items()
        if name.split in TRAIN_NAMES
        and (top.lower() in TRAIN_NAMES or name.decoration in tested or (len(tops) == 1 and not name.decoration))
    ]
    nested = {top for top, inside in tops.items() if max(map(len, inside)) > 1}
    train = next((top for top in trains if top in nested), None)
    if train is None:
        paired = any(all(map(str.isdecimal, each)) for each in tested) or any(
            named[top].decoration in tested for top in trains
        )
        if tested and len(named) == len(tops) and (paired or len(nested) == len(tops)):
            raise ShardError(
                f"{root} has {', '.join(f'{top}/' for top in tops)} but no train/ with class folders; "
                f"if they are classes, move them into a new train/ folder. Otherwise, {_LAYOUT}"
            )
        for top in sorted(nested):
            below = {parts[0] for parts in tops[top] if len(parts) > 1}
            if all(map(plain_split, below)) and any(plain_split(name) in TRAIN_NAMES for name in below):
                raise ShardError(f"{root / top} holds split folders, so it is no class; pack it itself, or use a CSV")
        return {}
    tests = {
        top: name.split
        for top, name in named.items()
        if name.split in TEST_NAMES and name.decoration in ((), named[train].decoration)
    }
    for top in sorted(tops.keys() - tests.keys() - {train}):
        if not tests:
            raise ShardError(
                f"{root} has both {train}/ and {top}/: if {top}/ is the test split, rename it to test/; "
                "if both are classes, move all classes into a new train/ folder or use a CSV"
            )
        log.warning("%s is left out: it is no split like %s/", visible(root / top), visible(train))
    return {train: "train"} | tests
