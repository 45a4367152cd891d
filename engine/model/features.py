"""Passes over evaluation images: a task's training images for the classifier, and the test set for accuracy."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from data_shards.index import ShardSet
from engine.data.budget import Budget
from engine.data.images import Images, padded
from engine.data.preprocess import Preprocess
from engine.data.tasks import Task, select
from engine.errors import NacreError
from engine.methods.base import Branch, Method


def require_finite(total: Tensor | float) -> None:
    if not math.isfinite(total):
        raise NacreError("the backbone's features are not finite; try --precision bf16 or fp32")


def training_features(
    method: Method, task: Task, preprocess: Preprocess, progress: bool = False
) -> Iterator[tuple[Tensor, Tensor]]:
    """Each of the task's images once, in order. The ranks share the work, and every rank gets all the features."""
    runtime, world, count = method.vit.runtime, method.vit.runtime.world, len(task.labels)
    chunks = np.split(np.arange(count), range(0, count, runtime.eval_batch_size * world.size)[1:])
    sizes = [runtime.eval_batch_size if runtime.compiled else math.ceil(len(chunk) / world.size) for chunk in chunks]
    mine = (padded(world.share(chunk, size), size) for chunk, size in zip(chunks, sizes, strict=True))
    labels, total = runtime.upload(torch.from_numpy(task.labels)), torch.zeros(())
    with tqdm(total=count, desc="learning", unit="image", leave=False, disable=None if progress else True) as bar:
        for chunk, images in zip(chunks, task.images.centred(mine, preprocess), strict=True):
            features = world.gather(method.features(images))[: len(chunk)]
            total = total + features.sum()
            yield features, labels[chunk[0] : chunk[-1] + 1]
            bar.update(len(chunk))
    require_finite(total)


def joined(batches: Iterable[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    features, labels = map(torch.cat, zip(*batches, strict=True))
    return features, labels


def tested_classes(shards: ShardSet) -> set[str]:
    return {shards.classes[label] for label in np.unique(shards.test["label"])}


class _Part:
    """This rank's test images of some classes.

    Every task scores them again, so what a branch's frozen function makes of them is kept while the budget lasts. Once
    that holds for every branch, the images themselves are not read any more.
    """

    def __init__(self, images: Images, labels: np.ndarray, preprocess: Preprocess, budget: Budget | None) -> None:
        self.images, self.labels, self.preprocess, self.budget = images, labels, preprocess, budget
        count, size = len(labels), images.runtime.eval_batch_size
        chunks = np.split(np.arange(count), range(0, count, size)[1:])
        self.batches = [padded(rows, size * images.runtime.compiled) for rows in chunks]
        self.kept: dict[int, list[Tensor]] = {}  # by branch, then by batch

    def features(self, branches: Sequence[Branch]) -> Iterator[Tensor]:
        pixels: Iterable[Tensor | None] = [None] * len(self.batches)
        if len(self.kept) < len(branches):
            self.images.wait()
            pixels = self.images.centred(self.batches, self.preprocess)
        for batch, images in enumerate(pixels):
            inputs = [self._frozen(n, branch, batch, images) for n, branch in enumerate(branches)]
            yield torch.cat([head(x) if head else x for (_, head), x in zip(branches, inputs, strict=True)], dim=1)

    def _frozen(self, n: int, branch: Branch, batch: int, images: Tensor | None) -> Tensor:
        """The input of branch `n`'s head."""
        if batch < len(self.kept.get(n, ())):
            return self.kept[n][batch]
        assert images is not None
        if branch.frozen is None:
            return images
        output = branch.frozen(images)
        if batch == 0 and self.budget and self.budget.take(output.nbytes * len(self.batches), output.device):
            self.kept[n] = []
        if n in self.kept:
            self.kept[n].append(output)
        return output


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
            self.parts.append(_Part(images, first_label + np.array(chosen)[positions], self.preprocess, self.budget))

    @torch.no_grad()
    def confusion(self) -> Counter[tuple[int, int]]:
        """How many images of each true label got each predicted label, over all ranks."""
        predictions, total = [], torch.zeros(())
        for part in self.parts:
            scores = (self.method.scores(features).max(1) for features in part.features(self.method.branches()))
            best, labels = map(torch.cat, zip(*scores, strict=True))
            predictions.append(labels[: len(part.labels)])
            total = total + best.sum()
        require_finite(total)
        counts: Counter[tuple[int, int]] = Counter()
        for part, predicted in zip(self.parts, predictions, strict=True):
            counts.update(zip(part.labels.tolist(), predicted.tolist(), strict=True))
        return sum(self.runtime.world.collect(counts), Counter())
