"""Small image folders, and ways to look at a packed set, for the shard tests."""

import io
import json
import subprocess
import sys
import tarfile
import zlib
from pathlib import Path

import numpy as np
from fsspec.implementations.memory import MemoryFileSystem
from PIL import Image
from webdataset import TarWriter

from data_shards.index import ShardSet
from data_shards.read import read_images


def encode(image: Image.Image, format: str = "PNG", **options: object) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


def noise(height: int, width: int, seed: int = 0) -> Image.Image:
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8))


def put(root: Path, name: str, data: bytes | None = None) -> bytes:
    """Write a file: by default a PNG that no other name gives."""
    if data is None:
        seed = zlib.crc32(name.encode())
        data = encode(noise(4 + seed % 17, 4 + seed % 13, seed))
    (root / name).parent.mkdir(parents=True, exist_ok=True)
    (root / name).write_bytes(data)
    return data


def write_tar(path: Path, members: dict[str, bytes], mode: str = "w", **options: object) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, mode, **options) as tar:
        for name, data in members.items():
            member = tarfile.TarInfo(name)
            member.size, member.mtime = len(data), 1.5e9 + 0.5  # the fraction needs a PAX header
            tar.addfile(member, io.BytesIO(data))


def write_samples(path: Path, labels: list[object], part: str = "cls") -> list[bytes]:
    """Write a tar with stock webdataset, and give its images."""
    path.parent.mkdir(parents=True, exist_ok=True)
    seed = zlib.crc32("/".join(path.parts[-2:]).encode())
    images = [encode(noise(9 + n, 12, seed + n), "JPEG") for n in range(len(labels))]
    with path.open("wb") as file, TarWriter(file) as tar:
        for n, (image, label) in enumerate(zip(images, labels, strict=True)):
            tar.write({"__key__": f"s{n:04}", "jpg": image, part: label})
    return images


def write_timm(folder: Path) -> dict[str, list[tuple[str, bytes]]]:
    """A set in timm's layout. Gives what `contents` should find in each split."""
    splits, expected = {}, {}
    for name, split, count in (("train", "train", 2), ("validation", "test", 1)):
        files, labels = [f"pets-{name}-{n:04}.tar" for n in range(count)], [10, 2, 0, 2]
        splits[name] = {"name": name, "filenames": files, "shard_lengths": [4] * count, "num_samples": 4 * count}
        images = [image for file in files for image in write_samples(folder / file, labels)]
        expected[split] = sorted(zip(map(str, labels * count), images, strict=True))
    (folder / "_info.json").write_text(json.dumps({"name": "pets", "splits": splits}))
    return expected


def in_memory(monkeypatch, scheme: str) -> MemoryFileSystem:
    """An empty stand-in for the backend of `scheme`://."""

    class StandIn(MemoryFileSystem):
        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(path.removeprefix(f"{scheme}://"))

    monkeypatch.setattr(MemoryFileSystem, "store", {})
    monkeypatch.setattr("fsspec.filesystem", {scheme: StandIn()}.__getitem__)
    return StandIn()


def both_splits(shards: ShardSet) -> dict[str, list[tuple[str, bytes]]]:
    return {split: contents(shards, split) for split in ("train", "test")}


def at_once(location: object, processes: int = 3) -> list[str]:
    """What each of several processes prints, which open a set at the same moment: "indexed" if it did, and a digest."""
    code = (
        "import sys; from data_shards import locate; from data_shards._foreign import indexing as foreign;"
        "write = foreign.write_index;"
        "foreign.write_index = lambda *args: (print('indexed'), write(*args));"
        "print(flush=True); input(); print(locate.open_shards(sys.argv[1]).digest)"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    started = [subprocess.Popen([sys.executable, "-c", code, str(location)], **pipes) for _ in range(processes)]
    for process in started:
        process.stdout.readline()
    for process in started:
        print(file=process.stdin, flush=True)
    return sorted((process.communicate(timeout=120)[0].strip() for process in started), key=len)


def contents(shards: ShardSet, split: str) -> list[tuple[str, bytes]]:
    """The class and bytes of each image of a split, sorted."""
    rows = getattr(shards, split)
    return sorted(zip((shards.classes[label] for label in rows["label"]), read_images(shards, rows), strict=True))


def command(name: str, *args: object) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        [sys.executable, "-m", f"data_shards.{name}", *map(str, args)], capture_output=True, text=True
    )
