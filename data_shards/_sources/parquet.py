"""Image sets in Parquet files, as Hugging Face publishes them. Their images are written out as files."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from data_shards._sources.listing import Entry, settle_splits
from data_shards._sources.names import TEST_NAMES, TRAIN_NAMES, class_name, plain_split, words
from data_shards._sources.tables import columns
from data_shards._sources.walk import Tree
from data_shards.errors import ShardError
from data_shards.limits import Expansion

SUFFIX = ".parquet"
BATCH = 64
ILLUSTRATIONS = 20  # the most image files that a Parquet set has beside it


def image_sets(tree: Tree) -> list[Path]:
    """The Parquet files that hold images, unless they only accompany image files."""
    files = [file for file in tree.tables if file.suffix.lower() == SUFFIX]
    if not files or len(tree.images) > ILLUSTRATIONS:
        return []
    if not tree.images:
        return files
    _require_pyarrow()
    from pyarrow import ArrowException
    from pyarrow.parquet import read_schema

    with suppress(ArrowException):  # which reading them reports
        return [file for file in files if _image_columns(read_schema(file))]
    return files


def _require_pyarrow() -> None:
    if not find_spec("pyarrow"):
        raise ShardError("Parquet needs the parquet extra: pip install 'nacre-cil[parquet]'")


def _image_columns(schema: Any) -> list[str]:
    return [field.name for field in schema if re.search(r"^(large_)?binary$|\bbytes: ", str(field.type))]


def list_parquet(root: Path, files: Sequence[Path], folder: Path) -> list[Entry]:
    """`files` lie in or below `root`. Each image goes into `folder`, under its file's name and its row's number."""
    _require_pyarrow()
    from pyarrow import ArrowException

    splits = {file: _split(file.relative_to(root)) for file in files}
    firsts: dict[str | None, Path] = {}
    for file, split in splits.items():
        if _series(first := firsts.setdefault(split, file)) != _series(file):
            raise ShardError(f"{root} has several sets, such as {first} and {file}; give a folder that has only one")
    if any(splits.values()) and (odd := [file for file in files if not splits[file]]):
        raise ShardError(f"{odd[0]} is of no split that is known; put train or test into its name, or move it away")
    entries, expansion = [], Expansion(root, sum(file.stat().st_size for file in files), folder)
    for file in files:
        name = file.relative_to(root).as_posix()
        (folder / name).mkdir(parents=True)
        try:
            for row, (image, label, split) in enumerate(_rows(file, expansion)):
                (path := folder / name / f"{row:07}").write_bytes(image)
                entries.append(
                    Entry(str(path), f"{name}/{path.name}", label, split or (splits[file] if len(files) > 1 else None))
                )
        except ArrowException as error:
            raise ShardError(f"{file} cannot be read as Parquet ({error})") from error
    if not (entries := settle_splits(entries, root, hold_out_if_untested=True)):
        raise ShardError(f"{root} has no training images")
    return entries


def _series(file: Path) -> str:
    """Its path without its number among its split's files."""
    return re.sub(r"[-_]?\d+(-of-\d+.*)?$", "", file.with_suffix("").as_posix())


def _split(name: Path) -> str | None:
    return next((word for word in reversed(words(_series(name))) if word in TRAIN_NAMES + TEST_NAMES), None)


def _rows(file: Path, expansion: Expansion) -> Iterator[tuple[bytes, str | None, str | None]]:
    from pyarrow.parquet import ParquetFile

    with ParquetFile(file) as table:
        schema = table.schema_arrow
        features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
        named: dict[str, Any] = {key: kind["names"] for key, kind in features.items() if "names" in kind}
        images = _image_columns(schema)
        found = {column: schema.names[place] for column, place in columns(schema.names).items()}
        labels = [found["label"]] if "label" in found else list(named)
        if len(images) != 1 or len(labels) > 1 or not (labels or _split(Path(file.name)) in TEST_NAMES):
            raise ShardError(f"{file} must have one column of images and one of labels; it has {schema.names}")
        if not labels:
            yield b"", None, None  # so that the split is reported as one without labels
            return
        split = found.get("split", "")
        for batch in table.iter_batches(BATCH, columns=[*images, *labels, *filter(None, [split])]):
            for row in batch.to_pylist():
                data = (image["bytes"] if isinstance(image := row[images[0]], dict) else image) or b""
                expansion.add(len(data))
                yield data, _label(file, row[labels[0]], named.get(labels[0])), plain_split(str(row.get(split)))


def _label(file: Path, value: object, names: Sequence[str] | None) -> str | None:
    if value in (None, -1):  # as in a test split whose labels are withheld
        return None
    if not isinstance(value, str | int) or (names and isinstance(value, int) and not 0 <= value < len(names)):
        raise ShardError(f"{file} has the label {value!r}, which names no single class")
    if not (names and isinstance(value, int)):
        return class_name(str(value))
    return class_name(names[value]) + f" ({value})" * (names.count(names[value]) > 1)
