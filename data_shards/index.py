"""The index of a packed set: `index.json` lists the classes and shards, `samples.npy` says where each sample lies."""

import hashlib
import io
import json
import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Protocol

import numpy as np

from data_shards.errors import ShardError
from data_shards.files import leaves_folder, write_whole
from data_shards.limits import MAX_LONG_SIDE, shortened
from data_shards.text import counted, some_of, visible

FORMAT_VERSION = 1
INDEX_FILE = "index.json"
TABLE_FILE = "samples.npy"
INDEX_FOLDER = "nacre-index"  # holds those two, beside tars from elsewhere
SPLITS = ("train", "test")
CLASSES_SHOWN = 8
REPAIR = "copy or pack the set again"

SAMPLE = np.dtype(
    [
        ("offset", "<i8"),  # of the sample's first tar header
        ("size", "<i8"),  # of all its tar records, padding included
        ("shard", "<i4"),  # position in ShardSet.shards
        ("crc32", "<u4"),  # of that byte range
        ("split", "<i4"),  # position in SPLITS
        ("label", "<i4"),  # position in ShardSet.classes
        ("height", "<i4"),  # as decoded
        ("width", "<i4"),
    ]
)


@dataclass(frozen=True)
class Shard:
    """One tar file. `name` is relative to the set's folder."""

    name: str
    bytes: int
    samples: int
    sha256: str


class Streamed(Protocol):
    """The server of a set whose tars need not be in its folder."""

    def records(self, samples: np.ndarray) -> list[bytes]:
        """Each sample's checked byte range."""

    def prefetch(self, samples: np.ndarray) -> None:
        """Says that these will soon be read, in this order."""

    def download(self) -> None:
        """Puts all the tars into the set's folder."""


@dataclass(frozen=True, eq=False)
class ShardSet:
    """An indexed dataset. `train` and `test` have one `SAMPLE` row per image; `digest` identifies the data."""

    folder: Path
    classes: tuple[str, ...]
    shards: tuple[Shard, ...]
    train: np.ndarray
    test: np.ndarray
    digest: str
    layout: str | None  # for tars from elsewhere, a digest of their list and class names when they were indexed
    files: tuple[str, ...] = ()  # in place of shards, if nothing was packed: a sample's offset is a place in this list
    remote: Streamed | None = None
    fingerprints: dict[tuple[int, int], int] = field(default_factory=dict)  # those found so far, by shard and offset

    @property
    def name(self) -> str:
        """A short name, fit for a folder."""
        return short_name(self.folder.resolve().name)

    @classmethod
    def open(cls, folder: Path, home: Path | None = None) -> "ShardSet":
        """Load the index in `home`, by default `folder`, and check that every shard is there at its full size."""
        home = home or folder
        if not (home / INDEX_FILE).is_file():
            state = f"has no {INDEX_FILE}" if folder.exists() else "does not exist"
            command = ("IMAGE_FOLDER", str(folder))
            if folder.exists() and (folder.is_file() or any(folder.iterdir())):  # the images themselves, most likely
                command = (str(folder), "SHARD_FOLDER")
            raise ShardError(f"{folder} {state}; make shards with: python -m data_shards.pack {shlex.join(command)}")
        shards = read_index(folder, home)
        for shard in shards.shards:
            tar = folder / shard.name
            if not tar.is_file():
                raise ShardError(f"{tar} is missing; {REPAIR}")
            if (size := tar.stat().st_size) != shard.bytes:
                raise ShardError(f"{tar} has {size:,} bytes, but the index says {shard.bytes:,}; {REPAIR}")
        return shards

    def summary(self) -> str:
        """With its first classes, so that a misreading shows."""
        return f"{visible(self)}\nclasses: {some_of(self.classes, CLASSES_SHOWN)}"

    def __str__(self) -> str:
        size = sum(shard.bytes for shard in self.shards)
        return (
            f"{self.folder}: {counted(len(self.classes), 'class', 'classes')}, {len(self.train):,} train and "
            f"{len(self.test):,} test images"
        ) + f" in {counted(len(self.shards), 'shard')} ({size / 1e6:,.1f} MB)" * bool(self.shards)


def is_index(data: bytes) -> bool:
    """Whether an `INDEX_FILE` is ours: other tools use the same name."""
    return b'"samples_sha256"' in data


def short_name(text: str) -> str:
    return re.sub(r"[^\w.-]+", "-", text)[:40].strip(".-") or "shards"


def write_index(
    home: Path, classes: Sequence[str], shards: Sequence[Shard], table: np.ndarray, layout: str | None = None
) -> None:
    """Write an index into `home`, its `INDEX_FILE` last; `table` has the dtype `SAMPLE`."""
    np.save(buffer := io.BytesIO(), table, allow_pickle=False)
    index = {
        "format_version": FORMAT_VERSION,
        "classes": list(classes),
        "counts": _class_counts(table, len(classes)),
        "shards": [asdict(shard) for shard in shards],
        "samples_sha256": hashlib.sha256(buffer.getvalue()).hexdigest(),
    } | ({"layout_sha256": layout} if layout else {})
    write_whole(home / TABLE_FILE, buffer.getvalue())
    write_whole(home / INDEX_FILE, f"{json.dumps(index, indent=1, ensure_ascii=False)}\n".encode())


def read_index(folder: Path, home: Path) -> ShardSet:
    """Load and check the index in `home` of the shards in `folder`, which need not be there yet."""
    with _reading(home):
        return _load(folder, home)


def table_bytes(home: Path) -> int:
    """The most that the `TABLE_FILE` can have, by the `INDEX_FILE` in `home`."""
    with _reading(home):
        samples = sum(shard["samples"] for shard in json.loads((home / INDEX_FILE).read_bytes())["shards"])
        return 4096 + samples * SAMPLE.itemsize


@contextmanager
def _reading(home: Path) -> Iterator[None]:
    try:
        yield
    except (ValueError, KeyError, TypeError, EOFError) as error:
        raise ShardError(f"{home / INDEX_FILE} is damaged ({type(error).__name__}: {error}); {REPAIR}") from error


def _load(folder: Path, home: Path) -> ShardSet:
    index = json.loads((home / INDEX_FILE).read_bytes())
    if index["format_version"] > FORMAT_VERSION:
        raise ShardError(
            f"{home / INDEX_FILE} has format version {index['format_version']}, "
            f"but this Nacre reads up to {FORMAT_VERSION}; upgrade nacre-cil"
        )
    classes = tuple(index["classes"])
    if not all(isinstance(name, str) for name in classes) or len(set(classes)) < len(classes):
        raise ValueError("class names must be distinct strings")
    if list(classes) != sorted(classes):
        raise ValueError("its classes are out of order, which would relabel the images")
    shards = tuple(Shard(**entry) for entry in index["shards"])
    for shard in shards:
        if leaves_folder(shard.name):
            raise ValueError(f"the shard name {shard.name!r} leaves the folder")

    path = home / TABLE_FILE
    if not path.is_file() or hashlib.sha256(data := path.read_bytes()).hexdigest() != index["samples_sha256"]:
        raise ShardError(f"{path} is missing or does not match its checksum; {REPAIR}")
    table = np.load(io.BytesIO(data), allow_pickle=False)
    if (
        table.dtype != SAMPLE
        or _class_counts(table, len(classes)) != index["counts"]
        or table["label"].max() >= len(classes)
        or np.bincount(table["shard"], minlength=len(shards)).tolist() != [shard.samples for shard in shards]
        or (table["offset"] + table["size"] > np.array([shard.bytes for shard in shards])[table["shard"]]).any()
    ):
        raise ValueError(f"its classes or shards disagree with {TABLE_FILE}")
    for row in np.flatnonzero(np.maximum(table["height"], table["width"]) > MAX_LONG_SIDE):  # as older sets list them
        table["height"][row], table["width"][row] = shortened(*table[["height", "width"]][row].tolist())
    train, test = (table[table["split"] == split] for split in range(len(SPLITS)))
    digest = hashlib.sha256(json.dumps(index, sort_keys=True).encode()).hexdigest()
    return ShardSet(folder, classes, shards, train, test, digest, index.get("layout_sha256"))


def _class_counts(table: np.ndarray, classes: int) -> dict[str, list[int]]:
    return {
        name: np.bincount(table["label"][table["split"] == split], minlength=classes).tolist()
        for split, name in enumerate(SPLITS)
    }
