"""Small image folders, and ways to look at a packed set, for the shard tests."""

import io
import subprocess
import sys
import zlib
from pathlib import Path

import numpy as np
from PIL import Image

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


def contents(shards: ShardSet, split: str) -> list[tuple[str, bytes]]:
    """The class and bytes of each image of a split, sorted."""
    rows = getattr(shards, split)
    return sorted(zip((shards.classes[label] for label in rows["label"]), read_images(shards, rows), strict=True))


def command(name: str, *args: object) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        [sys.executable, "-m", f"data_shards.{name}", *map(str, args)], capture_output=True, text=True
    )
