"""Index WebDataset tars that were written elsewhere, where they lie."""

import hashlib
import json
import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from tqdm import tqdm
from tyro.conf import FlagCreatePairsOff

from data_shards._foreign.layout import Tar, choose, class_names, list_tars, tar_names
from data_shards._foreign.scan import Sample, guess_label, scan
from data_shards._sources.listing import HOLDOUT, Entry, check_classes, check_holdout, split_up
from data_shards.errors import ShardError
from data_shards.files import cache_folder, locked, sha256
from data_shards.index import INDEX_FILE, INDEX_FOLDER, SAMPLE, SPLITS, Shard, ShardSet, write_index
from data_shards.threads import thread_pool

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Choices:
    """How to read a dataset, where its own files do not settle it."""

    label: str | None = None
    """Where each sample has its label: cls, txt or json.FIELD."""
    train: str | None = None
    """The tars to train on: a split's name, or a pattern such as 'part-0*.tar'."""
    test: str | None = None
    """The tars to test on, likewise."""
    holdout: float = HOLDOUT
    """Share of each class kept for testing, if there are no test tars."""
    seed: int = 0
    """Seed of that hold-out."""
    skip_bad: FlagCreatePairsOff[bool] = False
    """List the samples with no usable image or label, and go on without them. A damaged tar is still an error."""

    def __post_init__(self) -> None:
        check_holdout(self.holdout)


def open_foreign(folder: Path, choices: Choices | None, where: str) -> ShardSet:
    """The tars in `folder`, indexed if they have no index yet, or anew with `choices`. `where` names them."""
    home = index_home(folder, writing=choices is not None)
    if choices or not (home / INDEX_FILE).exists():
        with locked(home):
            if choices or not (home / INDEX_FILE).exists():  # another process may have done it meanwhile
                _index(folder, home, choices or Choices(), where)
    shards = ShardSet.open(folder, home)
    if shards.layout != _fingerprint(folder):
        raise ShardError(
            f"the list of tars or class names in {where} has changed since it was indexed; "
            f"index it again with: python -m data_shards.adopt {where}"
        )
    return shards


def index_home(folder: Path, writing: bool = False) -> Path:
    """Beside the tars, or in the user's cache if their folder is read-only. An index in the cache wins."""
    inside, cached = folder / INDEX_FOLDER, cache_folder("indexes", os.fsencode(folder.resolve()))
    writable = os.access(inside if inside.exists() else folder, os.W_OK)
    usable = writable or (not writing and (inside / INDEX_FILE).exists())
    return inside if usable and not (cached / INDEX_FILE).exists() else cached


def _fingerprint(folder: Path) -> str:
    described = [list_tars(folder, tar_names(folder)), class_names(folder)]
    return hashlib.sha256(json.dumps(described).encode()).hexdigest()


def _index(folder: Path, home: Path, choices: Choices, where: str) -> None:
    layout = _fingerprint(folder)
    tars = choose(list_tars(folder, tar_names(folder)), choices.train, choices.test, where)
    for tar in tars:
        if not (folder / tar.name).is_file():
            raise ShardError(f"{folder / tar.name} is missing; copy it again")
    advice = f"python -m data_shards.adopt {where}"
    first = next(iter(tars))
    label = choices.label or first.label or guess_label(folder / first.name)
    if label is None:
        raise ShardError(
            f"cannot tell where {folder / first.name} has its labels; choose with: {advice} --label cls|txt|json.FIELD "
            "(an archive of class folders goes to data_shards.pack instead)"
        )
    names = class_names(folder)

    def read(tar: Tar) -> tuple[Shard, list[Sample], list[str]]:
        path = folder / tar.name
        good, bad = scan(path, choices.label or tar.label or label, names)
        if tar.samples not in (None, found := len(good) + len(bad)):
            raise ShardError(f"{path} holds {found:,} samples, but its dataset lists {tar.samples:,}; copy it again")
        return Shard(tar.name, path.stat().st_size, len(good), sha256(path)), good, bad

    with thread_pool() as pool:
        bar = tqdm(pool.map(read, tars), desc="indexing", total=len(tars), unit="tar", disable=None)
        shards, samples, faults = zip(*bar, strict=True)
    bad, total = [line for lines in faults for line in lines], sum(map(len, samples))
    if bad and not (choices.skip_bad and total):
        remedy = "leave them out with: {} --skip-bad" if total else "choose the label with: {} --label"
        raise ShardError(f"{bad[0]} ({len(bad):,} of {total + len(bad):,} samples are bad); {remedy.format(advice)}")
    if not total:
        raise ShardError(f"the tars of {where} hold no images")
    for line in bad:
        log.warning("skipped %s", line)
    classes = sorted({sample.label for found in samples for sample in found})
    if label == "txt" and not choices.label and len(classes) > total / 2:
        raise ShardError(f"the .txt members of {where} look like captions; if they are labels: {advice} --label txt")
    write_index(home, classes, shards, _table(tars, samples, classes, choices), layout)


def _table(
    tars: Mapping[Tar, str | None], samples: Sequence[list[Sample]], classes: Sequence[str], choices: Choices
) -> np.ndarray:
    entries = [
        Entry(tar.name, f"{tar.name}/{sample.key}", sample.label, split)
        for (tar, split), found in zip(tars.items(), samples, strict=True)
        for sample in found
    ]
    check_classes(entries)
    entries = split_up(entries, [each.content for found in samples for each in found], choices.holdout, choices.seed)
    labels = {name: label for label, name in enumerate(classes)}
    placed = ((shard, sample) for shard, found in enumerate(samples) for sample in found)
    rows = [
        (s.offset, s.size, shard, s.crc32, SPLITS.index(entry.split), labels[s.label], s.height, s.width)
        for (shard, s), entry in zip(placed, entries, strict=True)
    ]
    return np.array(rows, dtype=SAMPLE)
