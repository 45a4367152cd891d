"""CIFAR-100 (Krizhevsky, 2009) as image folders, read through torchvision."""

from pathlib import Path

from data_shards.errors import ShardError
from data_shards.files import cache_folder, locked, replacing
from data_shards.index import SPLITS

NAME = "cifar100"
MOST_BYTES = 200_000_000


def write_cifar100(folder: Path) -> None:
    """Write `folder`/{train,test}/CLASS/*.png. The download stays in the user's cache."""
    from torchvision.datasets import CIFAR100
    from torchvision.datasets.utils import check_integrity

    from data_shards._remote.remote import Remote

    def intact(path: Path) -> bool:
        return bool(check_integrity(path, CIFAR100.tgz_md5))

    cache, (url, _, file) = cache_folder("downloads", NAME.encode()), CIFAR100.url.rpartition("/")
    with locked(cache):
        if not intact(cache / CIFAR100.filename):  # torchvision's own download has no time-out
            try:
                with replacing(cache / CIFAR100.filename) as path:
                    Remote(url, url).download(file, path, intact, MOST_BYTES)
            except ShardError as error:
                raise ShardError(f"{error}; try again, or put that file in {cache}") from error
        datasets = {split: CIFAR100(cache, train=split == "train", download=True) for split in SPLITS}
    for split, dataset in datasets.items():
        for name in dataset.classes:
            (folder / split / name).mkdir(parents=True)
        for number, (image, label) in enumerate(dataset):
            image.save(folder / split / dataset.classes[label] / f"{number:05}.png")
