"""What a source of images yields before any image is opened, and the hold-out for sources with no split."""

import hashlib
import os
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

# The names people give to splits, in any case. Where a source has several of the second kind, the first listed wins.
TRAIN_NAMES = ("train", "training")
TEST_NAMES = ("test", "testing", "val", "valid", "validation")


class Entry(NamedTuple):
    """One image file of a source."""

    path: str
    name: str  # the path within the source, which is the same wherever the source is moved
    label: str | None  # None outside any class folder
    split: str | None  # "train", "test", or None until the hold-out decides


def class_name(text: str) -> str:
    """One spelling for a name whose accents macOS stores decomposed and other systems composed."""
    return unicodedata.normalize("NFC", text)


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
