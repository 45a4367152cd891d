"""Packing, and the loader from shards to augmented batches on the device."""

import io
import itertools
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pytest
import torch
import webdataset
from PIL import Image
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

from bench.conftest import Measure
from bench.datasets import noise_pngs, real_jpegs, write_folder
from bench.machine import DEVICE, GPU, KERNELS
from data_shards.index import ShardSet
from data_shards.pack import pack
from data_shards.read import read_images
from data_shards.threads import thread_pool
from engine.data.preprocess import Preprocess
from engine.data.tasks import Task
from engine.methods.schedule import Schedule
from engine.model.batches import batches
from engine.runtime.device import Runtime
from engine.settings import Hardware
from nacre_kernels.measure import error

EPOCHS = 3
pytestmark = pytest.mark.parametrize("contender", ["nacre", "eager"])


@pytest.fixture(scope="module", params=["32-pixel PNGs", "100 KB JPEGs"])
def photos(request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory) -> tuple[str, Path, ShardSet]:
    tiny = "PNG" in request.param
    images = noise_pngs() if tiny else real_jpegs(request.getfixturevalue("real_data"))
    root = tmp_path_factory.mktemp("photos")
    folder = write_folder(root / "folder", images, classes=5, train=500 if GPU or tiny else 100, test=0)
    return request.param, folder, pack(folder, root / "shards", progress=False)


def test_pack(photos: tuple[str, Path, ShardSet], contender: str, measure: Measure, tmp_path: Path) -> None:
    """The baseline decodes each file on as many threads, to know that it is sound, and writes it with webdataset."""
    name, folder, shards = photos
    files, outs = datasets.ImageFolder(folder / "train").samples, (tmp_path / str(n) for n in itertools.count())

    def ours() -> ShardSet:
        return pack(folder, next(outs), progress=False)

    def checked(chunk: Sequence[tuple[str, int]]) -> list[tuple[bytes, int]]:
        samples = [(Path(path).read_bytes(), label) for path, label in chunk]
        for data, _ in samples:
            Image.open(io.BytesIO(data)).convert("RGB")
        return samples

    def plain() -> Path:
        with (out := next(outs)).open("wb") as file, webdataset.TarWriter(file) as writer, thread_pool() as pool:
            for n, (data, label) in enumerate(
                itertools.chain.from_iterable(pool.map(checked, itertools.batched(files, 32)))
            ):
                writer.write({"__key__": f"{n:08}", "img": data, "cls": label})
        return out

    if contender == "nacre":
        packed = ours()
        stored = read_images(packed, packed.train)
    else:
        stored = [sample["img"] for sample in webdataset.WebDataset(str(plain()), shardshuffle=False)]
    assert sorted(stored) == sorted(Path(path).read_bytes() for path, _ in files)
    count = len(shards.train)
    measure(f"Pack: {count:,} {name}", contender, ours if contender == "nacre" else plain, images=count, once=True)


def test_loader(photos: tuple[str, Path, ShardSet], contender: str, measure: Measure) -> None:
    """One task, decoding included. The baseline is ImageFolder in a DataLoader with a worker on every core."""
    name, folder, shards = photos
    runtime, count = Runtime.choose(Hardware(kernels=KERNELS), "fp16"), len(shards.train)
    preprocess = Preprocess.named("pilot", 224, [], [])

    def ours() -> int:
        task = Task.start(shards, shards.classes, runtime)
        task.images.wait()
        feed = task.images.feed(batches(task, Schedule(EPOCHS, 50, 0), preprocess, (0, 0), 0), preprocess, True)
        return sum(len(images) for images, _ in feed)

    def plain() -> int:
        augment = [
            transforms.RandomResizedCrop(224, (0.05, 1)),
            transforms.RandomHorizontalFlip(),
            transforms.ToTensor(),
        ]
        loader = DataLoader(
            datasets.ImageFolder(folder / "train", transforms.Compose(augment)), 50, shuffle=True,
            num_workers=len(os.sched_getaffinity(0)), persistent_workers=True, pin_memory=GPU,
        )  # fmt: skip
        return sum(len(images.to(DEVICE, non_blocking=True)) for _ in range(EPOCHS) for images, _ in loader)

    # The augmentation is random, so the pixels are checked on the centre crops.
    task = Task.start(shards, shards.classes, runtime)
    task.images.wait()
    centre = [
        transforms.Resize(256, transforms.InterpolationMode.BICUBIC),
        transforms.CenterCrop(224),
        transforms.ToTensor(),
    ]
    encoded = read_images(shards, task.images.samples[:8])
    expected = torch.stack(
        [transforms.Compose(centre)(Image.open(io.BytesIO(data)).convert("RGB")) for data in encoded]
    )
    assert error(next(task.images.centred([np.arange(8)], preprocess)), expected) < 0.01
    if contender == "nacre":
        assert ours() == EPOCHS * count
    row = f"Loader: {EPOCHS} epochs of {count:,} {name}"
    measure(row, contender, ours if contender == "nacre" else plain, images=EPOCHS * count, once=True)
