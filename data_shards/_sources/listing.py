"""What a source of images yields before any image is opened, and the hold-out for sources with no split."""

import hashlib
import os
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from data_shards.errors import ShardError

HOLDOUT = 0.2

# The names people give to splits, in any case. Where a source has several of the second kind, the first listed wins.
TRAIN_NAMES = ("train", "training")
TEST_NAMES = ("test", "testing", "val", "valid", "validation")
_CLUTTER = {"__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found"}


class Entry(NamedTuple):
    """One image file of a source."""

    path: str
    name: str  # the path within the source, which is the same wherever the source is moved
    label: str | None  # None outside any class folder
    split: str | None  # "train", "test", or None until the hold-out decides


def class_name(text: str) -> str:
    """One spelling for a name whose accents macOS stores decomposed and other systems composed."""
    return unicodedata.normalize("NFC", text)


def is_clutter(name: str) -> bool:
    """Whether a file or folder is hidden, or is one that systems leave behind."""
    return name.startswith(".") or name in _CLUTTER


def check_classes(entries: Sequence[Entry]) -> None:
    trained = {entry.label for entry in entries if entry.label and entry.split != "test"}
    if orphans := sorted({entry.label for entry in entries if entry.label} - trained):
        raise ShardError(
            f"classes with test images but no usable training image: {', '.join(map(repr, orphans))}; "
            "spell each the same in both splits, add training images, or remove it"
        )
    for name in trained:
        if any("\ud800" <= character <= "\udfff" for character in name):  # how Python holds undecodable bytes
            raise ShardError(f"the class name {name!r} is not valid UTF-8; rename its folder")


def check_holdout(fraction: float) -> None:
    if not 0 <= fraction < 1:
        raise ShardError(f"--holdout must be at least 0 and below 1, not {fraction}")


def hold_out(entries: Sequence[Entry], fraction: float, seed: int) -> list[Entry]:
    """The entries, in the same order, with `fraction` of each class moved to the test split.

    A class keeps at least one training image, and gives at least one test image if it has two.
    """
    by_class = defaultdict(list)
    for entry in entries:
        by_class[entry.label].append(entry.name)
    held: set[str] = set()
    for names in by_class.values():
        count = min(len(names) - 1, max(1, round(fraction * len(names)))) if fraction else 0
        # Ranking by a hash, unlike a shuffle, gives the same split with every version of Python and NumPy.
        names.sort(key=lambda name: hashlib.sha256(os.fsencode(f"{seed}/{class_name(name)}")).digest())
        held.update(names[:count])
    return [entry._replace(split="test" if entry.name in held else "train") for entry in entries]
