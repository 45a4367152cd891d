"""List the images of a CSV file with the columns path, label and, optionally, split."""

import csv
import io
import logging
import os
from collections.abc import Iterator
from pathlib import Path

from data_shards._sources.listing import TEST_NAMES, TRAIN_NAMES, Entry, class_name
from data_shards.errors import ShardError

log = logging.getLogger(__name__)

# The headings of each column, best first, as they read in lower case with only their letters and digits.
_HEADINGS = {
    "path": ("path", "filepath", "imagepath", "file", "filename", "image"),
    "label": ("label", "class", "classname", "category"),
    "split": ("split", "set", "subset", "partition"),
}


def list_csv(file: Path) -> list[Entry]:
    """The images that `file` lists. A relative path starts at the file's own folder."""
    entries = []
    first_line: dict[str, int] = {}
    for line, row in _rows(file):
        where = f"{file}, line {line}"
        for column, value in row.items():
            if not value or any(character in value for character in "\0\r\n"):
                raise ShardError(f"{where}: the {column} is empty or not one line of text; fix or delete the row")
        name = row["path"].replace("\\", "/")
        path = str(file.parent / name)
        if (earlier := first_line.setdefault(os.path.normpath(file.absolute().parent / name), line)) != line:
            raise ShardError(f"{where}: {name} is already on line {earlier}; list each image once")
        split = row["split"].lower() if "split" in row else None
        if split is not None and split not in TRAIN_NAMES + TEST_NAMES:
            raise ShardError(f"{where}: unknown split {row['split']!r}; use train, test, val or validation")
        entries.append(Entry(path, name, class_name(row["label"]), split))
    if not entries:
        raise ShardError(f"{file} lists no images; add a row for each")

    present = {entry.split for entry in entries}
    test = [name for name in TEST_NAMES if name in present]
    for name in test[1:]:
        log.warning("%s: the rows of split %r are left out: the test split is %r", file, name, test[0])
    kept = [
        entry._replace(split=entry.split and ("test" if entry.split in test else "train"))
        for entry in entries
        if entry.split not in test[1:]
    ]
    return sorted(kept, key=lambda entry: entry.name)


def _rows(file: Path) -> Iterator[tuple[int, dict[str, str]]]:
    """The line number and the cells, by column, of each row below the header that is not blank."""
    try:
        lines = io.StringIO(file.read_text(encoding="utf-8-sig")).readlines()
    except UnicodeDecodeError:
        raise ShardError(f'{file} is not UTF-8 text; save it as "CSV UTF-8", or give a folder') from None
    start, delimiter, header = _header(file, lines)
    columns = _columns(header)
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for cells in reader:
            line, cells = start + reader.line_num, [cell.strip() for cell in cells]
            if any(cells[len(header) :]):
                raise ShardError(f"{file}, line {line}: more cells than headings; quote values with {delimiter!r}")
            if any(cells):
                cells += [""] * len(header)
                yield line, {column: cells[position] for column, position in columns.items()}
    except csv.Error as error:
        raise ShardError(f"{file}, line {start + reader.line_num}: {error}; check its quotes") from None


def _header(file: Path, lines: list[str]) -> tuple[int, str, list[str]]:
    """The header's line number, delimiter and cells. Titles and blank rows may come before it."""
    for number, line in enumerate(lines, 1):
        for delimiter in ",;\t|":
            cells = line.split(delimiter)
            if {"path", "label"} <= _columns(cells).keys():
                return number, delimiter, next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    raise ShardError(f"{file} has no header; start it with the line path,label or path,label,split")


def _columns(header: list[str]) -> dict[str, int]:
    cells = ["".join(filter(str.isalnum, cell.lower())) for cell in header]
    found = {column: [cells.index(name) for name in names if name in cells] for column, names in _HEADINGS.items()}
    return {column: positions[0] for column, positions in found.items() if positions}
