"""Passes over evaluation images: a task's training images for the classifier, and the test set for accuracy."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from data_shards.index import ShardSet
from engine.data.budget import Budget
from engine.data.images import Images, padded
from engine.data.preprocess import Preprocess
from engine.data.tasks import Task, select
from engine.errors import NacreError
from engine.methods.base import Method


def require_finite(total: Tensor | float) -> None:
    if not math.isfinite(total):
        raise NacreError("the backbone's features are not finite; try --precision bf16 or fp32")


def training_features(method: Method, task: Task, preprocess: Preprocess) -> Iterator[tuple[Tensor, Tensor]]:
    """Each of the task's images once, in order. The ranks share the work, and every rank gets all the features."""
    runtime, world, count = method.vit.runtime, method.vit.runtime.world, len(task.labels)
    chunks = np.split(np.arange(count), range(0, count, runtime.eval_batch_size * world.size)[1:])
    sizes = [runtime.eval_batch_size if runtime.compiled else math.ceil(len(chunk) / world.size) for chunk in chunks]
    mine = (padded(world.share(chunk, size), size) for chunk, size in zip(chunks, sizes, strict=True))
    labels, total = runtime.upload(torch.from_numpy(task.labels)), torch.zeros(())
    for chunk, images in zip(chunks, task.images.centred(mine, preprocess), strict=True):
        features = world.gather(method.features(images))[: len(chunk)]
        total = total + features.sum()
        yield features, labels[chunk[0] : chunk[-1] + 1]
    require_finite(total)


def tested_classes(shards: ShardSet) -> set[str]:
    return {shards.classes[label] for label in np.unique(shards.test["label"])}


@dataclass
class _Part:
    """This rank's test images of some classes, and each frozen branch's outputs for them, batch by batch."""

    images: Images
    labels: np.ndarray
    frozen: dict[int, list[Tensor]] = field(default_factory=dict)


class TestSet:
    __test__ = False

    def __init__(self, method: Method, preprocess: Preprocess, once: bool = False) -> None:
        """With `once`, no image or feature is kept for a later pass."""
        self.method, self.preprocess, self.runtime = method, preprocess, method.vit.runtime
        self.budget = None if once else Budget(self.runtime)
        self.parts: list[_Part] = []
        self.tasks = 0  # how many `cover` has seen

    def cover(self, sources: Sequence[ShardSet], tasks: Sequence[Sequence[str]]) -> None:
        """Adds the tasks that are new since the last call. Each class takes the first source that tests it."""
        for n in range(self.tasks, len(tasks)):
            missing = set(tasks[n])
            for shards in sources:
                found = missing & tested_classes(shards)
                self._add(shards, tasks[n], sum(map(len, tasks[:n])), found)
                missing -= found
        self.tasks = len(tasks)

    def _add(self, shards: ShardSet, classes: Sequence[str], first_label: int, only: set[str]) -> None:
        """Adds the test images of those `classes` that are in `only`. Labels count up from `first_label`."""
        world = self.runtime.world
        chosen = [n for n, name in enumerate(classes) if name in only]
        selected = select(shards, shards.test, [classes[n] for n in chosen])
        samples, positions = (array[world.rank :: world.size] for array in selected)
        if len(samples):
            reread = self.method.adds_branches or any(branch.frozen is None for branch in self.method.branches())
            images = Images(shards, samples, self.runtime, self.budget if reread else None)
            self.parts.append(_Part(images, first_label + np.array(chosen)[positions]))

    @torch.no_grad()
    def confusion(self) -> Counter[tuple[int, int]]:
        """How many images of each true label got each predicted label, over all ranks."""
        predictions, total = [], torch.zeros(())
        for part in self.parts:
            scores = (self.method.scores(features).max(1) for features in self._features(part))
            best, labels = map(torch.cat, zip(*scores, strict=True))
            predictions.append(labels[: len(part.labels)])
            total = total + best.sum()
        require_finite(total)
        counts: Counter[tuple[int, int]] = Counter()
        for part, predicted in zip(self.parts, predictions, strict=True):
            counts.update(zip(part.labels.tolist(), predicted.tolist(), strict=True))
        return sum(self.runtime.world.collect(counts), Counter())

    def _features(self, part: _Part) -> Iterator[Tensor]:
        branches, size, count = self.method.branches(), self.runtime.eval_batch_size, len(part.labels)
        chunks = np.split(np.arange(count), range(0, count, size)[1:])
        source = None
        if len(part.frozen) < len(branches):
            part.images.wait()
            source = part.images.centred(
                (padded(rows, size * self.runtime.compiled) for rows in chunks), self.preprocess
            )
        kept: dict[int, list[Tensor]] = {}
        for batch in range(len(chunks)):
            images = None if source is None else next(source)
            pieces = []
            for n, (frozen, head) in enumerate(branches):
                piece = part.frozen[n][batch] if n in part.frozen else images
                assert piece is not None
                if frozen and n not in part.frozen:
                    piece = frozen(piece)
                    if batch == 0 and self.budget and self.budget.take(piece.nbytes * len(chunks), piece.device):
                        kept[n] = []
                    kept.get(n, []).append(piece)
                pieces.append(head(piece) if head else piece)
            yield torch.cat(pieces, dim=1)
        part.frozen |= kept
