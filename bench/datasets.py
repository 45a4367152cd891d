"""Image folders for the benchmarks and the accuracy tests."""

import io
import itertools
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image


def noise_pngs(count: int = 100) -> list[bytes]:
    """32-pixel images that compress about as well as CIFAR's."""
    random, encoded = np.random.default_rng(0), []
    for _ in range(count):
        coarse = Image.fromarray(random.integers(256, size=(12, 12, 3), dtype=np.uint8))
        coarse.resize((32, 32), Image.Resampling.BICUBIC).save(buffer := io.BytesIO(), "PNG")
        encoded.append(buffer.getvalue())
    return encoded


def real_jpegs(data: Path) -> list[bytes]:
    return [
        path.read_bytes() for path in sorted((data / "photos").rglob("*")) if path.suffix.lower() in (".jpg", ".jpeg")
    ]


def write_folder(folder: Path, images: Sequence[bytes], classes: int, train: int, test: int) -> Path:
    """Deals `images` out to the classes again and again, as hard links."""
    suffix = ".png" if images[0].startswith(b"\x89PNG") else ".jpg"
    originals = [folder / f".{n}{suffix}" for n in range(len(images))]
    folder.mkdir(parents=True)
    for path, data in zip(originals, images, strict=True):
        path.write_bytes(data)
    deal = itertools.cycle(originals)
    for (split, count), label in itertools.product((("train", train), ("test", test)), range(classes)):
        for n in range(count):
            path = folder / split / f"{label:03}" / f"{n:05}{suffix}"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.hardlink_to(next(deal))
    return folder


def write_cifar100(data: Path, folder: Path, classes: int = 100, train: int = 500, test: int = 100) -> Path:
    """The first classes and images of `data`/cifar100, which holds one strip of images per split and class."""
    for split, count in (("train", train), ("test", test)):
        for strip in sorted((data / "cifar100" / split).glob("*.webp"))[:classes]:
            (folder / split / strip.stem).mkdir(parents=True)
            for n, image in enumerate(np.asarray(Image.open(strip).convert("RGB")).reshape(-1, 32, 32, 3)[:count]):
                Image.fromarray(image).save(folder / split / strip.stem / f"{n:03}.png", compress_level=1)
    return folder
