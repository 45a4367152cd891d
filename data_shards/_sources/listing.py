"""What a source of images yields before any image is opened, and how its splits are settled."""

import hashlib
import logging
import os
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from data_shards._sources.names import TEST_NAMES, TRAIN_NAMES
from data_shards.errors import ShardError
from data_shards.text import counted, visible

log = logging.getLogger(__name__)

HOLDOUT = 0.2
EXAMPLES = 3


class Entry(NamedTuple):
    """One image file of a source."""

    path: str
    name: str  # the path within the source, which is the same wherever the source is moved
    label: str | None  # None outside any class folder
    split: str | None  # in the source's words; once settled, "train", "test", or None until the hold-out decides


def settle_splits(entries: Sequence[Entry], where: object, hold_out_if_untested: bool = False) -> list[Entry]:
    """Keeps the training split, and the best test split that has labels. If none of them has, a hold-out is left."""
    offered = {entry.split for entry in entries}.intersection(TEST_NAMES)
    labelled = {entry.split for entry in entries if entry.label}
    test = next((name for name in TEST_NAMES if name in labelled), None)
    for name in sorted(offered - {test}, key=str):
        reason = f"the test split is {test!r}" if name in labelled else "it has no labels"
        log.warning("%s: the split %r is left out: %s", visible(where), name, reason)
    training = "train" if test or not (offered or hold_out_if_untested) else None
    splits = dict.fromkeys(TRAIN_NAMES, training) | {test: "test"} | {None: "train" if test else None}
    return [entry._replace(split=splits[entry.split]) for entry in entries if entry.split in splits]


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


def warn_of_look_alikes(entries: Sequence[Entry]) -> None:
    """They may be slips, or classes such as the letters A and a."""
    spellings = defaultdict(list)
    for name in sorted({entry.label for entry in entries if entry.label}):
        plain = unicodedata.normalize("NFKC", name).casefold().replace("_", " ").rstrip(".")
        spellings[tuple(plain.split())].append(name)
    if alike := [" and ".join(map(repr, names)) for names in spellings.values() if len(names) > 1]:
        log.warning("these are separate classes, though spelt nearly alike: %s", "; ".join(alike[:EXAMPLES]))


def check_holdout(fraction: float) -> None:
    if not 0 <= fraction < 1:
        raise ShardError(f"--holdout must be at least 0 and below 1, not {fraction}")


def split_up(entries: Sequence[Entry], contents: Sequence[object], fraction: float, seed: int) -> list[Entry]:
    """The entries, in order, each with a split: the source's own, or else by a hold-out of `fraction` of each class.

    Identical files have equal `contents`, and count as one image. A class keeps at least one training image, and
    gives at least one test image if it has two. An image that is in several classes is never held out.
    """
    copies: defaultdict[object, list[Entry]] = defaultdict(list)
    for entry, content in zip(entries, contents, strict=True):
        copies[content].append(entry)
    repeated = [group for group in copies.values() if len(group) > 1]
    _report(repeated, "label", "under different labels")
    if entries[0].split is not None:
        _report(repeated, "split", "in both splits, which makes the accuracy too high")
        return list(entries)

    def rank(content: object) -> bytes:
        """Ranking by a hash, unlike a shuffle, gives the same split with every version of Python and NumPy."""
        return hashlib.sha256(os.fsencode(f"{seed}/{unicodedata.normalize('NFC', copies[content][0].name)}")).digest()

    by_class = defaultdict(list)
    for content, (first, *others) in copies.items():
        if all(other.label == first.label for other in others):
            by_class[first.label].append(content)
    held: set[object] = set()
    for images in by_class.values() if fraction else ():
        held.update(sorted(images, key=rank)[: min(len(images) - 1, max(1, round(fraction * len(images))))])
    splits = ("test" if content in held else "train" for content in contents)
    return [entry._replace(split=split) for entry, split in zip(entries, splits, strict=True)]


def _report(repeated: Sequence[Sequence[Entry]], field: str, problem: str) -> None:
    differing = [list({getattr(entry, field): entry.name for entry in group}.values()) for group in repeated]
    if examples := [" = ".join(map(visible, names[:2])) for names in differing if len(names) > 1]:
        log.warning(
            "identical files %s (%s): %s", problem, counted(len(examples), "image"), "; ".join(examples[:EXAMPLES])
        )
