"""Which tars make up a WebDataset that was written elsewhere, and their splits."""

import json
import logging
import re
from collections import Counter
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from data_shards._sources.names import TEST_NAMES, TRAIN_NAMES, class_name, is_clutter
from data_shards.errors import ShardError
from data_shards.files import leaves_folder
from data_shards.limits import read_text

log = logging.getLogger(__name__)

INFO_FILE = "_info.json"  # timm
NAMES_FILE = "classnames.txt"  # clip-benchmark
COUNT_FILE = "nshards.txt"  # clip-benchmark, in each split's folder
METADATA = (INFO_FILE, NAMES_FILE, *(f"{split}/{COUNT_FILE}" for split in TRAIN_NAMES + TEST_NAMES))
PATTERNS = ("*", "*/*")  # where tars are looked for

_TAR = re.compile(r"\.(tar(\.(gz|bz2|xz|zst|lz4))?|tgz)$")


class Tar(NamedTuple):
    """One tar, as its dataset describes it."""

    name: str  # relative to the dataset's folder
    split: str  # in the dataset's own words; empty if it gives none
    samples: int | None = None
    label: str | None = None


def tar_names(folder: Path) -> list[str]:
    return only_tars([str(path.relative_to(folder)) for pattern in PATTERNS for path in folder.glob(pattern)])


def only_tars(names: Sequence[str]) -> list[str]:
    return sorted(name for name in names if _TAR.search(name) and not any(map(is_clutter, name.split("/"))))


def list_tars(folder: Path, present: Sequence[str]) -> list[Tar]:
    """The tars that the metadata in `folder` calls for, there or not; with no metadata, those `present`."""
    if (folder / INFO_FILE).exists():
        return _from_info(folder / INFO_FILE)
    names = set(present)
    for path in folder.glob(f"*/{COUNT_FILE}"):
        if not re.fullmatch(rb"\d{1,6}", count := path.read_bytes().strip()):
            raise ShardError(f"{path} must hold the number of tars in its folder")
        names.update(f"{path.parent.name}/{number}.tar" for number in range(int(count)))
    return [Tar(name, _split_of(name)) for name in sorted(names)]


def _from_info(path: Path) -> list[Tar]:
    try:
        tars = [
            Tar(name, split, int(samples), f"json.{info['alt_label']}" if info.get("alt_label") else None)
            for split, info in json.loads(path.read_bytes())["splits"].items()
            for name, samples in zip(info["filenames"], info["shard_lengths"], strict=True)
        ]
        for tar in tars:
            if leaves_folder(tar.name):
                raise ValueError(f"the shard name {tar.name!r} leaves the folder")
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ShardError(f"{path} is not in timm's format ({type(error).__name__}: {error})") from error
    return tars


def _split_of(name: str) -> str:
    """The first split name among the words of the tar's folder or, failing that, the last in its file name."""
    folder, _, file = name.lower().rpartition("/")
    words = re.findall("[a-z]+", folder) + re.findall("[a-z]+", file)[::-1]
    return next((word for word in words if word in TRAIN_NAMES + TEST_NAMES), "")


def choose(tars: Sequence[Tar], train: str | None, test: str | None, where: str) -> dict[Tar, str | None]:
    """The tars to use, each with "train", "test", or None where a hold-out decides.

    `train` and `test` are split names or patterns of tar names. `where` names the dataset in messages.
    """
    splits = sorted({tar.split for tar in tars})
    listed = f"its splits are {', '.join(split or '(unnamed)' for split in splits)}"

    def matching(flag: str, choice: str) -> list[Tar]:
        if found := [tar for tar in tars if tar.split == choice or fnmatchcase(tar.name, choice)]:
            return found
        raise ShardError(f"{flag} {choice} matches no split or tar of {where}; {listed}")

    def first(names: Sequence[str], taken: Sequence[Tar]) -> list[Tar]:
        free = [tar for tar in tars if tar not in taken]
        return next(filter(None, ([tar for tar in free if tar.split.lower() == name] for name in names)), [])

    testing = matching("--test", test) if test else []
    training = matching("--train", train) if train else first((*TRAIN_NAMES, ""), testing)
    testing = testing or first(TEST_NAMES, training)
    unused = [tar for tar in tars if tar not in training + testing]
    if not training or (not train and any(not tar.split for tar in unused)):
        raise ShardError(
            f"{where}: cannot tell which tars to train on ({listed}); "
            f"choose with: python -m data_shards.adopt {where} --train SPLIT_OR_PATTERN"
        )
    for name, count in Counter(tar.name for tar in training + testing).items():
        if count > 1:
            raise ShardError(f"{where}: {name} is chosen twice; give --train and --test different tars")
    if unused:
        log.warning("%s: left out: %s", where, ", ".join(sorted({tar.split or tar.name for tar in unused})))
    held_out = not testing and bool(train or not training[0].split)
    return {tar: None if held_out else "test" if tar in testing else "train" for tar in training + testing}


def class_names(folder: Path) -> list[str]:
    """The name of each numeric label, if the dataset has them. A name that is used twice gets its number too."""
    path = folder / NAMES_FILE
    if not path.exists():
        return []
    names = [class_name(line.strip()) for line in re.split("\r\n?|\n", read_text(path).rstrip())]
    uses = Counter(names)
    return [name if name and uses[name] == 1 else f"{name} ({number})".strip() for number, name in enumerate(names)]
