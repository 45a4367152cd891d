"""What the names of folders, files and classes mean."""

import re
import unicodedata
from typing import NamedTuple

# The names people give to splits, in any case. Where a source has several of the second kind, the first listed wins.
TRAIN_NAMES = ("train", "training")
TEST_NAMES = ("test", "testing", "val", "valid", "validation")
CONTAINERS = ("images", "imgs", "img", "jpegimages", "data", "dataset")  # folders that hold images, and are no class
LABELLING = ("metadata", "labels", "annotations", "classes")  # tables that are meant to label a folder
_FILLERS = (*CONTAINERS, *LABELLING, "image", "set", "split", "list", "files")
_CLUTTER = {"__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found"}
_JOINERS = "\u200c\u200d"  # invisible, but part of the spelling in some scripts


class SplitName(NamedTuple):
    """Such as "seg_train" or "Test Set"."""

    split: str  # one of TRAIN_NAMES and TEST_NAMES
    decoration: tuple[str, ...]  # its other words that say something


def words(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z]|set$)(?<!data)", " ", name).lower())


def split_name(name: str) -> SplitName | None:
    telling = [word for word in words(name) if word not in _FILLERS]
    splits = [word for word in telling if word in TRAIN_NAMES + TEST_NAMES]
    return SplitName(splits[0], tuple(word for word in telling if word not in splits)) if len(splits) == 1 else None


def plain_split(name: str) -> str | None:
    """The split, if the name says nothing else."""
    found = split_name(name)
    return found.split if found and not found.decoration else None


def is_labelling(stem: str) -> bool:
    """Whether a table's name says that it belongs to the images around it."""
    return bool(plain_split(stem)) or not set(words(stem)).isdisjoint(LABELLING)


def class_name(text: str) -> str:
    """One spelling for names that look the same: accents are composed, spaces plain, and invisible marks gone."""
    if text.isascii():
        return text.strip(" ") or text
    kinds = ((character, unicodedata.category(character)) for character in text)
    seen = "".join(" " if kind == "Zs" else each for each, kind in kinds if kind != "Cf" or each in _JOINERS)
    return unicodedata.normalize("NFC", seen).strip(" " + _JOINERS) or text


def is_clutter(name: str) -> bool:
    """Whether a file or folder is hidden, or is one that systems leave behind."""
    return name.startswith(".") or name in _CLUTTER
