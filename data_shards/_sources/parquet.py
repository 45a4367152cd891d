"""Image sets in Parquet files, as Hugging Face publishes them. Their images are written out as files."""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from data_shards._sources.listing import Entry, settle_splits
from data_shards._sources.names import TEST_NAMES, TRAIN_NAMES, class_name, words
from data_shards._sources.tables import columns
from data_shards.errors import ShardError
from data_shards.limits import Expansion

SUFFIX = ".parquet"
BATCH = 64


def list_parquet(root: Path, files: Sequence[Path], folder: Path) -> list[Entry]:
    """`files` lie in or below `root`. Each image goes into `folder`, under its file's name and its row's number."""
    try:
        import pyarrow
    except ImportError:
        raise ShardError("Parquet needs the parquet extra: pip install 'nacre-cil[parquet]'") from None
    splits = {file: _split(file.relative_to(root)) for file in files}
    if len(homes := sorted({file.parent for file in files if splits[file] in (None, *TRAIN_NAMES)})) > 1:
        raise ShardError(f"{root} has several sets, such as {homes[0]} and {homes[1]}; give one of those folders")
    if any(splits.values()) and (odd := [file for file in files if not splits[file]]):
        raise ShardError(f"{odd[0]} is of no split that is known; put train or test into its name, or move it away")
    entries, expansion = [], Expansion(root, sum(file.stat().st_size for file in files), folder)
    for file in files:
        name = file.relative_to(root).as_posix()
        (folder / name).mkdir(parents=True)
        try:
            for row, (image, label) in enumerate(_rows(file, expansion)):
                (path := folder / name / f"{row:07}").write_bytes(image)
                entries.append(Entry(str(path), f"{name}/{path.name}", label, splits[file] if len(files) > 1 else None))
        except pyarrow.ArrowException as error:
            raise ShardError(f"{file} cannot be read as Parquet ({error})") from error
    if not (entries := settle_splits(entries, root, hold_out_if_untested=True)):
        raise ShardError(f"{root} has no training images")
    return entries


def _split(name: Path) -> str | None:
    said = words(re.sub(r"-\d+-of-\d+.*", "", name.as_posix()))
    return next((word for word in reversed(said) if word in TRAIN_NAMES + TEST_NAMES), None)


def _rows(file: Path, expansion: Expansion) -> Iterator[tuple[bytes, str | None]]:
    from pyarrow.parquet import ParquetFile

    with ParquetFile(file) as table:
        schema = table.schema_arrow
        features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
        named: dict[str, Any] = {key: kind["names"] for key, kind in features.items() if "names" in kind}
        images = [field.name for field in schema if re.search(r"^(large_)?binary$|\bbytes: ", str(field.type))]
        place = columns(schema.names).get("label")
        labels = list(named) if place is None else [schema.names[place]]
        if len(images) != 1 or len(labels) != 1:
            raise ShardError(f"{file} must have one column of images and one of labels; it has {schema.names}")
        for batch in table.iter_batches(BATCH, columns=[*images, *labels]):
            for image, label in zip(*(batch[column].to_pylist() for column in (*images, *labels)), strict=True):
                data = (image["bytes"] if isinstance(image, dict) else image) or b""
                expansion.add(len(data))
                yield data, _label(file, label, named.get(labels[0]))


def _label(file: Path, value: object, names: Sequence[str] | None) -> str | None:
    if value in (None, -1):  # as in a test split whose labels are withheld
        return None
    if not isinstance(value, str | int) or (names and isinstance(value, int) and not 0 <= value < len(names)):
        raise ShardError(f"{file} has the label {value!r}, which names no single class")
    if not (names and isinstance(value, int)):
        return class_name(str(value))
    return class_name(names[value]) + f" ({value})" * (names.count(names[value]) > 1)
