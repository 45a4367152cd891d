"""The rows of a table that lists images: separated values with or without a header, or JSON lines."""

import csv
import io
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from data_shards._sources.names import TEST_NAMES, TRAIN_NAMES, class_name
from data_shards._sources.walk import IMAGE_SUFFIXES
from data_shards.errors import ShardError
from data_shards.limits import read_text

# The headings of each column, best first, as they read in lower case with only their letters and digits.
HEADINGS = {
    "path": (
        *("path", "filepath", "imagepath", "file", "filename", "image", "paths", "filepaths", "imagepaths", "files"),
        *("filenames", "images", "imagename", "img", "imgpath", "imageid", "idcode", "id"),
    ),
    "label": (
        *("label", "class", "classname", "category", "labels", "classes", "labelname", "finelabel", "species"),
        *("target", "classid", "labelid", "categoryid"),
    ),
    "split": ("split", "set", "subset", "partition"),
}
DELIMITERS = ",;\t|"
TITLE_LINES = 100

type Cells = list[tuple[int, list[str]]]  # each row's line number and cells


class Row(NamedTuple):
    line: int
    path: str
    label: str | None
    split: str | None


class Table(NamedTuple):
    file: Path
    header: list[str]
    cells: Cells

    def rows(self, guess_label: bool) -> list[Row]:
        """With `guess_label`, unknown headings may give the label: a column of 0 and 1 per class, or the only one."""
        places, rows = columns(self.header), []
        others = [n for n, heading in enumerate(self.header) if heading and n not in places.values()]
        values = {n: [cells[n] for _, cells in self.cells] for n in others}
        if splits := [n for n in others if _are_splits({value.lower() for value in values[n]})]:
            places, others = {"split": splits[0]} | places, [n for n in others if n not in splits]
        guess_label &= "label" not in places
        one_hot = guess_label and len(others) > 1 and all(set(values[n]) <= {"0", "1"} for n in others)
        if guess_label and len(others) == 1 and 2 * len(set(values[others[0]])) <= len(self.cells):
            places["label"] = others[0]
        for line, cells in self.cells:
            where, row = f"{self.file}, line {line}", {column: cells[n] for column, n in places.items()}
            if one_hot:
                marked = [self.header[n] for n in others if cells[n] == "1"]
                if len(marked) != 1:
                    raise ShardError(f"{where}: {len(marked)} classes are marked, but an image has exactly one")
                row["label"] = marked[0]
            for column, value in row.items():
                if not value or any(character in value for character in "\0\r\n"):
                    raise ShardError(f"{where}: the {column} is empty or not one line of text; fix or delete the row")
            split = row["split"].lower() if "split" in row else None
            if split is not None and split not in TRAIN_NAMES + TEST_NAMES:
                raise ShardError(f"{where}: unknown split {row['split']!r}; use train, test, val or validation")
            rows.append(Row(line, row["path"].replace("\\", "/"), class_name(row.get("label", "")) or None, split))
        return rows


def _are_splits(values: set[str]) -> bool:
    return values <= {*TRAIN_NAMES, *TEST_NAMES} and not (
        values.isdisjoint(TRAIN_NAMES) or values.isdisjoint(TEST_NAMES)
    )


def columns(header: Sequence[str]) -> dict[str, int]:
    cells = ["".join(filter(str.isalnum, cell.lower())) for cell in header]
    found = {column: [cells.index(name) for name in names if name in cells] for column, names in HEADINGS.items()}
    return {column: positions[0] for column, positions in found.items() if positions}


def read_table(file: Path, names_image: Callable[[str], bool]) -> Table | None:
    """None if it has no column of paths."""
    lines = io.StringIO(read_text(file), newline=None).readlines()
    if file.suffix.lower() == ".jsonl":
        return _from_json(file, lines)
    start = [(n, line) for n, line in enumerate(lines[:TITLE_LINES], 1) if line.strip(f" \n{DELIMITERS}")]
    for needed in ({"path", "label"}, {"path"}):
        for number, line in start:
            for delimiter in sorted(DELIMITERS, key=lambda delimiter: delimiter not in line):
                if needed <= columns(line.split(delimiter)).keys():
                    (_, header), *cells = _separated(file, lines, number - 1, delimiter)
                    return Table(file, header, _fitted(file, cells, len(header), delimiter))
    if not start:
        return None
    # With no header, a row is a path and perhaps a label. Further cells, such as a box's corners, are ignored.
    number, line = start[0]

    def is_path(cell: str) -> bool:
        return names_image(cell := cell.strip(' \n"').replace("\\", "/")) or cell.lower().endswith(IMAGE_SUFFIXES)

    for delimiter in DELIMITERS:
        if delimiter in line and is_path(line.split(delimiter)[0]):
            rows = [(n, [*cells, ""][:2]) for n, cells in _separated(file, lines, number - 1, delimiter)]
            return Table(file, ["path", "label"], rows)
    rows = [(n, [line.strip()]) for n, line in enumerate(lines, 1) if line.strip()]
    if is_path(line):
        return Table(file, ["path"], rows)
    rows = [(n, [*cells[0].rsplit(None, 1), ""][:2]) for n, cells in rows]
    return Table(file, ["path", "label"], rows) if is_path(rows[0][1][0]) else None


def _separated(file: Path, lines: Sequence[str], start: int, delimiter: str) -> Cells:
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        rows = [(start + reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    except csv.Error as error:
        raise ShardError(f"{file}, line {start + reader.line_num}: {error}; check its quotes") from None
    return [(line, cells) for line, cells in rows if any(cells)]


def _fitted(file: Path, rows: Cells, width: int, delimiter: str) -> Cells:
    for line, cells in rows:
        if any(cells[width:]):
            raise ShardError(f"{file}, line {line}: more cells than headings; quote values with {delimiter!r}")
    return [(line, cells + [""] * (width - len(cells))) for line, cells in rows]


def _from_json(file: Path, lines: Sequence[str]) -> Table | None:
    records = {}
    for number, line in enumerate(lines, 1):
        if line.strip():
            try:
                records[number] = dict(json.loads(line))
            except (ValueError, TypeError):
                raise ShardError(f"{file}, line {number}: not a JSON object") from None
    header = list(dict.fromkeys(key for record in records.values() for key in record))

    def text(value: object) -> str:
        value = value[0] if isinstance(value, list) and len(value) == 1 else value
        return str(value).strip() if isinstance(value, str | int | float) else ""

    cells = [(number, [text(record.get(key)) for key in header]) for number, record in records.items()]
    return Table(file, header, cells) if "path" in columns(header) else None
