"""Each image's class and split: from the folders' names, and from the tables that list the images."""

import logging
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from data_shards._sources.folders import entry_at, read_folders, unwrapped
from data_shards._sources.listing import Entry, settle_splits
from data_shards._sources.names import CONTAINERS, TRAIN_NAMES, is_labelling, plain_split
from data_shards._sources.tables import Row, read_table
from data_shards._sources.walk import Tree
from data_shards.errors import ShardError
from data_shards.limits import read_text
from data_shards.text import counted, visible

log = logging.getLogger(__name__)

ID_LIST, ID_SPLITS = "images.txt", "train_test_split.txt"  # as CUB-200 and NABirds have them
PROBED_BYTES = 4096


def list_table(file: Path) -> list[Entry]:
    """The images that `file` lists. A relative path starts at its own folder."""
    tree = Tree(file.parent)
    table = read_table(file, lambda name: bool(tree.matches(name, file.parent)))
    if table is None:
        raise ShardError(f"{file} has no header; start it with the line path,label or path,label,split")
    if not (rows := table.rows(guess_label=True)):
        raise ShardError(f"{file} lists no images; add a row for each")
    if rows[0].label is None:
        raise ShardError(f"{file} has no column of labels; call one of them label")
    entries = [Entry(path, row.path, row.label, row.split) for path, row in _located(tree, file, rows).items()]
    return sorted(settle_splits(entries, file), key=lambda entry: entry.name)


def list_folder(tree: Tree, archived: bool) -> list[Entry]:
    root, files = unwrapped(tree.root, tree.images, archived)
    fault = None
    try:
        entries = read_folders(root, files)
    except ShardError as error:  # which does not matter if a table has the labels
        entries, fault = [entry_at(root, parts, None, plain_split(parts[0])) for parts in files], error
    classes = {entry.label for entry in entries if entry.label and entry.label.lower() not in CONTAINERS}
    lone_split = len(classes) == 1 and all(map(plain_split, classes))
    listed = _merged(tree, _tables(tree, has_classes=bool(classes) and not lone_split))
    if not any(row.label for row in listed.values()):
        if fault:
            raise fault
        if not classes and all(entry.label for entry in entries):
            raise ShardError(
                f"{root} has its images in {entries[0].label}/, and no table of their labels; "
                "if that is a class, give it another name or use a CSV"
            )
    return _with_tables(root, entries, classes, listed) if listed else settle_splits(entries, root)


def _with_tables(root: Path, entries: Sequence[Entry], folders: set[str], listed: Mapping[str, Row]) -> list[Entry]:
    """An image with no label there has its folder's, if that is a class. One that a list of splits lacks is dropped."""
    keys = [_key(entry.path) for entry in entries]
    rows = list(map(listed.get, keys))
    pairs = {(row.label, entry.label): entry for entry, row in zip(entries, rows, strict=True) if row and row.label}
    names = _class_names(root, {(a, b): entry for (a, b), entry in pairs.items() if b in folders}, listed)
    classes = folders - {folder for label, folder in pairs if names[label] != folder}
    classes = classes if not names or not classes.isdisjoint(names.values()) else set()
    covered = {_kind(row.split) for row in listed.values() if row.split}
    found: list[Entry] = []
    left: list[Entry] = []
    for entry, row in zip(entries, rows, strict=True):
        if row:
            label = names[row.label] if row.label else entry.label if entry.label in classes else None
            found.append(entry._replace(label=label, split=row.split or entry.split))
        else:
            (found if entry.label in classes and _kind(entry.split) not in covered else left).append(entry)
    if left:
        log.warning("left out %s that no table lists, such as %s", counted(len(left), "image"), visible(left[0].name))
    if not classes:  # beside class folders, a photo that was deleted is not wanted
        elsewhere = {path: listed[path] for path in listed.keys() - keys}
        found += [Entry(path, row.path, row.label and names[row.label], row.split) for path, row in elsewhere.items()]
    return settle_splits(
        sorted(found, key=lambda entry: entry.name), root, hold_out_if_untested=bool(covered or not classes)
    )


def _kind(split: str | None) -> str:
    return "train" if split in (None, *TRAIN_NAMES) else "test" if split in ("test", "testing") else "val"


def _tables(tree: Tree, has_classes: bool) -> list[tuple[Path, list[Row]]]:
    """Those whose names say that they label or split the images. If nothing else gives labels, any other."""
    files = [file for file in tree.tables if file.suffix.lower() != ".parquet"]
    found = [
        (file, _splits_by_id(file)) for file in files if file.name == ID_SPLITS and file.with_name(ID_LIST).exists()
    ]
    named = [(file, _rows(tree, file, has_classes)) for file in files if is_labelling(file.stem)]
    found += [(file, rows) for file, rows in named if rows and (rows[0].label or rows[0].split)]
    if any(rows[0].label for _, rows in found):
        return found
    for file, rows in named:
        if rows and not rows[0].split and not has_classes:
            raise ShardError(f"{file} has no column of labels; call one of them label")
        if rows and not rows[0].split:
            log.warning("%s has no column called label, so the folders are the classes", visible(file))
    others = [(file, _rows(tree, file, False)) for file in files if not (has_classes or is_labelling(file.stem))]
    return found + [(file, rows) for file, rows in others if rows and rows[0].label]


def _rows(tree: Tree, file: Path, has_classes: bool) -> list[Row]:
    """No rows unless its start names one of the images. Beside class folders, a bare number names none."""

    def names_image(name: str) -> bool:
        return bool(tree.matches(name, file.parent)) and not (has_classes and name.isdecimal())

    with file.open("rb") as stream:
        start = stream.read(PROBED_BYTES).replace(b"\0", b"").replace(b"\\", b"/")
    cells = re.findall(rb'[^\r\n\t,;|"]+', start) + start.split()
    if b"known_score" in cells or not any(names_image(os.fsdecode(cell.strip())) for cell in cells):
        return []  # the first is a table of predictions
    table, split = read_table(file, names_image), plain_split(file.stem)
    return [row._replace(split=row.split or split) for row in table.rows(not has_classes)] if table else []


def _splits_by_id(file: Path) -> list[Row]:
    try:
        paths, flags = (
            dict(line.split(None, 1) for line in map(str.strip, read_text(each).splitlines()) if line)
            for each in (file.with_name(ID_LIST), file)
        )
        splits = {"1": "train", "0": "test"}
        return [Row(line, paths[key], None, splits[flag]) for line, (key, flag) in enumerate(flags.items(), 1)]
    except (KeyError, ValueError):
        raise ShardError(f"each line of {file} must have an id from {ID_LIST}, and 1 to train or 0 to test") from None


def _key(path: str | Path) -> str:
    return os.path.abspath(path)  # noqa: PTH100 (links are not resolved)


def _located(tree: Tree, file: Path, rows: Sequence[Row]) -> dict[str, Row]:
    """The rows by their files. One that is missing is reported later, with the other bad files."""
    located: dict[str, Row] = {}
    for row in rows:
        where, paths = f"{file}, line {row.line}", tree.matches(row.path, file.parent) or [file.parent / row.path]
        if len(paths) > 1:
            split = row.split or plain_split(file.stem)
            paths = [
                p
                for p in paths
                if split and _kind(split) in map(_kind, filter(None, map(plain_split, p.relative_to(tree.root).parts)))
            ] or paths
        if len(paths) > 1:
            raise ShardError(f"{where}: {row.path} could be {paths[0]} or {paths[1]}; give the whole path")
        if (earlier := located.setdefault(_key(paths[0]), row))[2:] != row[2:]:
            raise ShardError(f"{where}: {row.path} is already on line {earlier.line}, with another label or split")
    return located


def _merged(tree: Tree, tables: Sequence[tuple[Path, list[Row]]]) -> dict[str, Row]:
    """One table may have an image's label, and another its split."""
    merged: dict[str, Row] = {}
    origins: dict[str, Path] = {}
    for file, rows in tables:
        for path, row in _located(tree, file, rows).items():
            earlier, origin = merged.get(path, row), origins.setdefault(path, file)
            for one, other in ((earlier.label, row.label), (earlier.split, row.split)):
                if one and other and one != other:
                    raise ShardError(
                        f"{row.path} is {one!r} in {origin}, but {other!r} in {file}; "
                        "give the table to follow instead of the folder, or move the other away"
                    )
            merged[path] = row._replace(label=row.label or earlier.label, split=row.split or earlier.split)
    return merged


def _class_names(root: Path, pairs: Mapping[tuple[str, Any], Entry], listed: Mapping[str, Row]) -> dict[str, str]:
    """What each of the tables' labels is called: itself or, if it is a folder's number, that folder.

    `pairs` has an image for each label and folder that go together.
    """
    names = {row.label: row.label for row in listed.values() if row.label}
    by_label, folders = dict(pairs.keys()), {folder for _, folder in pairs}
    if 1 < len(pairs) == len(by_label) == len(folders) and all(map(str.isdecimal, names)):
        return names | by_label
    for (label, folder), entry in pairs.items():
        if label != folder and (folder in names or 1 < len(folders) == len(pairs)):
            raise ShardError(
                f"{entry.name} is in the class folder {folder!r}, but a table in {root} calls it {label!r}; "
                "give that table instead of the folder to follow it, or move it away to follow the folders"
            )
    return names
