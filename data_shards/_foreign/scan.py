"""Find and check the samples of one WebDataset tar that was written elsewhere."""

import json
import re
import tarfile
import zlib
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from data_shards._sources.check import content_key
from data_shards._sources.names import class_name, is_clutter
from data_shards._sources.walk import IMAGE_SUFFIXES
from data_shards.decode import probe
from data_shards.errors import ShardError
from data_shards.files import read_at
from data_shards.tars import members

_LABEL_FIELDS = ("label", "cls", "class", "class_name", "category")
_COMPRESSED = (b"\x1f\x8b", b"BZh", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd", b"\x04\x22\x4d\x18")  # also xz, zstd and LZ4

Parts = dict[str, tuple[tarfile.TarInfo, int]]  # a sample's members by extension, each with the offset of its end


class Sample(NamedTuple):
    """A labelled image. The byte range is that of the image's own tar records: its label may lie anywhere."""

    key: str
    label: str
    offset: int
    size: int
    crc32: int
    height: int
    width: int
    content: bytes


def guess_label(path: Path) -> str | None:
    """Where the tar's first image has its label: "cls", "json.FIELD" or "txt". None if that is not clear."""
    samples = _group(path)
    parts = next((parts for parts in samples.values() if _images(parts)), None)
    if parts is None or "cls" in parts:
        return "cls"
    if "json" in parts:
        with tarfile.open(path, "r:") as tar:
            try:
                record = json.loads(_content(tar, parts["json"][0]))
            except ValueError:
                return None
        if fields := [field for field in _LABEL_FIELDS if isinstance(record, dict) and field in record]:
            return f"json.{fields[0]}" if len(fields) == 1 else None
    return "txt" if "txt" in parts else None


def scan(path: Path, label: str, names: Sequence[str]) -> tuple[list[Sample], list[str]]:
    """The tar's good samples, and a line for each bad one. Numeric labels are looked up in `names`, if any."""
    good, bad = [], []
    samples = _group(path)
    with path.open("rb") as file, tarfile.open(fileobj=file, mode="r:") as tar:
        for key, parts in samples.items():
            images = _images(parts)
            if not images and _label_part(label) not in parts:  # a README or the like
                continue
            try:
                if len(images) != 1:
                    raise ShardError(f"{len(images)} images, where one is needed")
                name = _class_of(_label(tar, parts, label), names)
                member, end = parts[images[0]]
                _, height, width = probe(data := _content(tar, member))
                records = read_at(file, member.offset, end - member.offset)
                place = member.offset, len(records), zlib.crc32(records)
                good.append(Sample(key, name, *place, height, width, content_key(data)))
            except ShardError as error:
                bad.append(f"{path}, sample {key!r}: {error}")
    return good, bad


def _group(path: Path) -> dict[str, Parts]:
    """The members by key, which ends at the first dot of the base name."""
    samples: defaultdict[str, Parts] = defaultdict(dict)
    with path.open("rb") as file:
        try:
            with tarfile.open(fileobj=file, mode="r:") as tar:
                listed = list(members(tar))
        except tarfile.TarError as error:
            if read_at(file, 0, 8).startswith(_COMPRESSED):
                raise ShardError(f"{path} is compressed; replace it with the plain tar that it holds") from None
            raise ShardError(f"{path} is cut or damaged ({error}); copy it again") from error
    for member, end in listed:
        base = member.name.rpartition("/")[2]
        if member.isdir() or is_clutter(base):
            continue
        extension = base.partition(".")[2]
        parts = samples[member.name.removesuffix(f".{extension}")]
        if extension.lower() in parts:
            raise ShardError(f"{path} holds {member.name!r} twice; each sample needs a key of its own")
        parts[extension.lower()] = member, end
    return samples


def _images(parts: Parts) -> list[str]:
    """The extensions of a sample's images. `KEY.jpg` wins over side pictures such as `KEY.mask.png`."""
    found = [extension for extension in parts if f".{extension}".endswith(IMAGE_SUFFIXES)]
    return [extension for extension in found if "." not in extension] or found


def _content(tar: tarfile.TarFile, member: tarfile.TarInfo) -> bytes:
    file = tar.extractfile(member) if member.isreg() else None
    if file is None:
        raise ShardError(f"{member.name!r} is a link or a device, not a file")
    return file.read()


def _label_part(label: str) -> str:
    return "json" if label.startswith("json.") else label


def _label(tar: tarfile.TarFile, parts: Parts, label: str) -> object:
    part = _label_part(label)
    if part not in parts:
        raise ShardError(f"no .{part} label among its members ({', '.join(parts)})")
    try:
        text = _content(tar, parts[part][0]).decode("utf-8-sig")
        if part == label:
            return text
        value = json.loads(text)
    except ValueError:
        raise ShardError(f"its .{part} is not valid UTF-8 {'text' if part == label else 'JSON'}") from None
    for field in label.split(".")[1:]:
        if not isinstance(value, dict) or field not in value:
            raise ShardError(f"its .json has no field {field!r}")
        value = value[field]
    return value


def _class_of(value: object, names: Sequence[str]) -> str:
    text = str(value).strip()
    if not isinstance(value, str | int) or len(text.splitlines()) != 1:
        raise ShardError(f"the label {value!r:.60} is not one name or whole number")
    if re.fullmatch(r"-?\d{1,18}", text):
        if int(text) < 0:
            raise ShardError(f"the label is {text}, which marks an unlabelled image")
        if names:
            if int(text) >= len(names):
                raise ShardError(f"the label is {text}, but only {len(names)} classes are named")
            return names[int(text)]
    return class_name(text)
