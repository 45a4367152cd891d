"""Each image's class and split: from the folders' names, and from the tables that list the images."""

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from data_shards._sources.folders import entry_at, read_folders, unwrapped
from data_shards._sources.listing import Entry, settle_splits
from data_shards._sources.names import CONTAINERS, TRAIN_NAMES, is_labelling, plain_split
from data_shards._sources.tables import Row, Table, read_table
from data_shards._sources.walk import Tree
from data_shards.errors import ShardError
from data_shards.limits import read_text
from data_shards.text import counted, visible

log = logging.getLogger(__name__)

ID_LIST, ID_SPLITS = "images.txt", "train_test_split.txt"  # as CUB-200 and NABirds have them
PROBED_ROWS = 20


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
    listed = _merged(tree, list(_tables(tree, len(classes))))
    if fault and not any(row.label for row in listed.values()):
        raise fault
    if not listed:
        return settle_splits(entries, root)
    # Where the tables have labels, an image that they give none is unlabelled, unless its folder is a class.
    names = _class_names(root, entries, listed)
    labels = {names[row.label] for row in listed.values() if row.label} or classes
    found, covered, rest = [], set(), []
    for entry in entries:
        if row := listed.pop(_key(entry.path), None):
            label = names[row.label] if row.label else entry.label if entry.label in labels else None
            found.append(entry._replace(label=label, split=row.split or entry.split))
            covered.add(found[-1].split or "train")
        else:
            rest.append(entry)
    found += [Entry(path, row.path, row.label and names[row.label], row.split) for path, row in listed.items()]
    covered |= {"train"} if covered.intersection(TRAIN_NAMES) else set()
    kept = [entry for entry in rest if entry.label in classes and (entry.split or "train") not in covered]
    if left := len(rest) - len(kept):
        example = visible(min(entry.name for entry in set(rest).difference(kept)))
        log.warning("left out %s that no table lists, such as %s", counted(left, "image"), example)
    return settle_splits(sorted(found + kept, key=lambda entry: entry.name), root, hold_out_if_untested=True)


def _tables(tree: Tree, classes: int) -> Iterator[tuple[Path, list[Row]]]:
    """Those that give some images a label or a split. Beside class folders, a table's name must say that it does."""
    for file in tree.tables:
        if file.name == ID_SPLITS and file.with_name(ID_LIST).exists():
            yield file, _splits_by_id(file)
        elif is_labelling(file.stem) or not (classes or file.suffix.lower() == ".parquet"):
            table = _about_images(tree, file)
            split = plain_split(file.stem)
            rows = [row._replace(split=row.split or split) for row in table.rows(classes < 2)] if table else []
            if rows and (rows[0].label or rows[0].split):
                yield file, rows
            elif rows and not classes and is_labelling(file.stem):
                raise ShardError(f"{file} has no column of labels; call one of them label")


def _about_images(tree: Tree, file: Path) -> Table | None:
    def names_image(name: str) -> bool:
        return bool(tree.matches(name, file.parent))

    table = read_table(file, names_image)
    return table if table and any(map(names_image, table.paths()[:PROBED_ROWS])) else None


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
            paths = [p for p in paths if split and split in map(plain_split, p.relative_to(tree.root).parts)] or paths
        if len(paths) > 1:
            raise ShardError(f"{where}: {row.path} could be {paths[0]} or {paths[1]}; give the whole path")
        if (earlier := located.setdefault(_key(paths[0]), row)) is not row:
            raise ShardError(f"{where}: {row.path} is already on line {earlier.line}; list each image once")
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


def _class_names(root: Path, entries: Sequence[Entry], listed: Mapping[str, Row]) -> dict[str, str]:
    """What each of the tables' labels is called: itself or, if it is a folder's number, that folder."""
    names = {row.label: row.label for row in listed.values() if row.label}
    pairs = {
        (row.label, entry.label): entry
        for entry in entries
        if entry.label and (row := listed.get(_key(entry.path))) and row.label
    }
    by_label, folders = dict(pairs.keys()), {folder for _, folder in pairs}
    if 1 < len(pairs) == len(by_label) == len(folders) and all(map(str.isdecimal, names)):
        return names | by_label
    for (label, folder), entry in pairs.items():
        if folder in names and label != folder:
            raise ShardError(
                f"{entry.name} is in the class folder {folder!r}, but a table in {root} calls it {label!r}; "
                "give that table instead of the folder to follow it, or move it away to follow the folders"
            )
    if len(folders) > 1 and folders.isdisjoint(names):
        log.warning("the classes in %s are those of its tables, not its folders", visible(root))
    return names
