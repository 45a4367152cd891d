"""CIFAR-100 (Krizhevsky, 2009) as image folders, downloaded through torchvision."""

from http.client import HTTPException
from pathlib import Path

from data_shards.errors import ShardError
from data_shards.files import cache_folder, locked
from data_shards.index import SPLITS

NAME = "cifar100"


def write_cifar100(folder: Path) -> None:
    """Write `folder`/{train,test}/CLASS/*.png. The download stays in the user's cache."""
    from torchvision.datasets import CIFAR100

    cache = cache_folder("downloads", NAME.encode())
    for split in SPLITS:
        try:
            with locked(cache):
                dataset = CIFAR100(cache, train=split == "train", download=True)
        except (OSError, RuntimeError, HTTPException) as error:
            raise ShardError(
                f"cannot download {CIFAR100.url} ({error}); try again, or put that file in {cache}"
            ) from error
        for name in dataset.classes:
            (folder / split / name).mkdir(parents=True)
        for number, (image, label) in enumerate(dataset):
            image.save(folder / split / dataset.classes[label] / f"{number:05}.png")
